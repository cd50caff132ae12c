"""The program that a rank runs: `python -m megarun.engine.launch.worker SOCKET PARENT`."""

import logging
import socket
import sys
import time
import traceback

from megarun.engine.launch.supervisor import Parent
from megarun.errors import EngineError, MegarunError
from megarun.util import collector_paused


def main() -> None:
    logging.getLogger("megarun").addHandler(logging.NullHandler())
    descriptor, pid = map(int, sys.argv[1:])
    parent = Parent(socket.socket(fileno=descriptor), pid)
    try:
        with collector_paused():  # after the heartbeat has started: torch is slow to import
            from megarun.engine.launch.worker_loop import work
        work(parent)
    except MegarunError as error:
        parent.fail(error)
    except Exception as error:
        # If another rank died, this is only a symptom, and should not be the first news.
        time.sleep(1)
        failure = EngineError(f"rank {parent.assignment.rank} raised {error!r}")
        failure.add_note(traceback.format_exc())
        parent.fail(failure)


if __name__ == "__main__":
    main()
