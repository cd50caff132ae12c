"""How every command starts and ends."""

import sys
from collections.abc import Callable

from megarun.cli.terminal import log_to_stderr, report_error
from megarun.errors import EngineError, MegarunError
from megarun.launch.cluster.roles import on_rank_0


def run_program(program: Callable[[], object]) -> None:
    """Exits 2 if the input was at fault, and 1 if the engine was. In a job, only rank 0 runs it."""
    log_to_stderr()
    try:
        on_rank_0(program)
    except (MegarunError, EngineError) as error:
        report_error(error)
        sys.exit(2 if isinstance(error, MegarunError) else 1)
