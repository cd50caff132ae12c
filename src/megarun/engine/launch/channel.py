"""Messages between two processes, each of which learns when the other has gone."""

import math
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from megarun.engine.codec import encode
from megarun.engine.launch.messages import CODEC

HEARTBEAT_SECONDS = 0.5
_LENGTH_BYTES = 8
_GOODBYE_SECONDS = 5


class Channel:
    """`on_message` and `on_loss` are called from a thread of its own."""

    def __init__(
        self,
        connection: socket.socket,
        on_message: Callable[[Any], None],
        on_loss: Callable[[str], None],  # told what the other end did
        timeout_seconds: float = math.inf,
    ) -> None:
        self.timeout_seconds = timeout_seconds
        self._connection = connection
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._reader = threading.Thread(target=self._read, args=(on_message, on_loss), daemon=True)

    def start(self) -> None:
        self._connection.settimeout(HEARTBEAT_SECONDS)
        threading.Thread(target=self._write, daemon=True).start()
        self._reader.start()

    def send(self, message: object) -> None:
        """Never waits. A loss goes to `on_loss`."""
        self._outbox.put(encode(message))

    def close(self) -> None:
        """Waits briefly for the other end to take what has been sent, and to hang up too."""
        self._outbox.put(None)
        if threading.current_thread() is not self._reader:
            self._reader.join(_GOODBYE_SECONDS)

    def _write(self) -> None:
        with suppress(OSError):  # The reader finds out why.
            while (data := self._next_to_write()) is not None:
                unsent = memoryview(len(data).to_bytes(_LENGTH_BYTES) + data)
                while unsent:
                    with suppress(TimeoutError):
                        unsent = unsent[self._connection.send(unsent) :]
            self._connection.shutdown(socket.SHUT_WR)

    def _next_to_write(self) -> bytes | None:
        try:
            return self._outbox.get(timeout=HEARTBEAT_SECONDS)
        except Empty:
            return b""

    def _read(self, on_message: Callable[[Any], None], on_loss: Callable[[str], None]) -> None:
        try:
            while True:
                if data := self._read_exactly(int.from_bytes(self._read_exactly(_LENGTH_BYTES))):
                    on_message(CODEC.decode(data))
        except TimeoutError:
            what = f"has not responded for {self.timeout_seconds:g} s"
        except (OSError, EOFError):
            what = "has gone"
        except Exception as error:
            what = f"sent a message that could not be handled: {error!r}"
        self._outbox.put(None)
        self._connection.close()
        on_loss(what)

    def _read_exactly(self, count: int) -> bytearray:
        data = bytearray(count)
        # Counted in waits, not read off a clock, so that a job can be suspended and resumed.
        unread, silent_seconds = memoryview(data), 0.0
        while unread:
            try:
                num_read = self._connection.recv_into(unread)
            except TimeoutError:
                silent_seconds += HEARTBEAT_SECONDS
                if silent_seconds >= self.timeout_seconds:
                    raise
                continue
            if not num_read:
                raise EOFError
            unread, silent_seconds = unread[num_read:], 0.0
        return data
