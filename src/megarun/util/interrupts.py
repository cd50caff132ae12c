"""Keeps Ctrl-C out of work that others share."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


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
