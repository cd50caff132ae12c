"""Progress bars, on stderr and only when it is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Advance = Callable[[int], None]


def ignore_progress(amount: int) -> None:
    """An `Advance` that shows nothing."""


@contextmanager
def progress_bar(description: str, total: int | None, *, show: bool = True) -> Iterator[Advance]:
    if not (show and sys.stderr.isatty()):
        yield ignore_progress
        return

    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=total)
        yield lambda amount: bar.advance(task, amount)
