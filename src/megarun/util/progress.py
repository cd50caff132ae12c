"""Progress bars, on stderr and only when it is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Advance = Callable[[int], None]


def ignore_progress(amount: int) -> None:
    """An `Advance` that shows nothing."""


@contextmanager
def progress_bar(
    description: str, total: int | None, *, done: int | None = None, show: bool = True
) -> Iterator[Advance]:
    """With the time left. Given `done`, it starts from there and shows the count too."""
    if not (show and sys.stderr.isatty()):
        yield ignore_progress
        return

    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = [*Progress.get_default_columns(), *([] if done is None else [MofNCompleteColumn()])]
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=total, completed=done or 0)
        yield lambda amount: bar.advance(task, amount)
