"""How every command starts and ends."""

import errno
import os
import sys
from collections.abc import Callable
from contextlib import suppress

from megarun.cli.terminal import log_to_stderr, report_error
from megarun.errors import EngineError, MegarunError
from megarun.launch.cluster.roles import on_rank_0


def run_program(program: Callable[[], object]) -> None:
    """Exits 2 if the input was at fault, and 1 if the engine was. In a job, only rank 0 runs it."""
    log_to_stderr()
    try:
        try:
            on_rank_0(program)
        finally:
            with suppress(BrokenPipeError):
                sys.stdout.flush()  # at exit, its failure would be a traceback
    except (MegarunError, EngineError) as error:
        report_error(error)
        sys.exit(2 if isinstance(error, MegarunError) else 1)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        # Python flushes again as it exits.
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        where = error.filename or "the output"
        report_error(MegarunError(f"cannot write {where}: {error.strerror}"))
        sys.exit(2)
