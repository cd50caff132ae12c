"""Progress bars, and guards for long work: against the garbage collector, and against Ctrl-C."""

import gc
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

Advance = Callable[[int], None]


def ignore_progress(amount: int) -> None:
    """An `Advance` that shows nothing."""


@contextmanager
def progress_bar(
    description: str, total: int | None, *, done: int | None = None, show: bool = True
) -> Iterator[Advance]:
    """With the time left. Given `done`, it starts from there and shows the count too."""
    if show and "ipykernel" in sys.modules:  # a notebook, which cannot move the cursor
        from tqdm import tqdm

        with tqdm(desc=description, total=total, initial=done or 0, unit_scale=True) as line:
            yield line.update
        return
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


@contextmanager
def collector_paused() -> Iterator[None]:
    """Work that makes many lasting objects, such as importing PyTorch, is quicker without it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def interrupt_deferred() -> Iterator[None]:
    """The first Ctrl-C takes effect at the end. A second does at once, for work that is stuck."""
    usual = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        yield
        return
    frames: list[FrameType | None] = []

    def defer(number: int, frame: FrameType | None) -> None:
        frames.append(frame)
        if len(frames) > 1:
            usual(number, frame)

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        if len(frames) == 1:
            usual(signal.SIGINT, frames[0])
