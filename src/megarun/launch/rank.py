"""The program that a rank runs: `python -m megarun.launch.rank SOCKET PARENT`."""

import logging
import socket
import sys
import time
import traceback

from megarun.collector import collector_paused
from megarun.errors import EngineError, MegarunError
from megarun.launch.parent import Parent


def main() -> None:
    logging.getLogger("megarun").addHandler(logging.NullHandler())
    descriptor, pid = map(int, sys.argv[1:])
    parent = Parent(socket.socket(fileno=descriptor), pid)
    try:
        with collector_paused():  # after the heartbeat has started: torch is slow to import
            from megarun.launch.work import work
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
