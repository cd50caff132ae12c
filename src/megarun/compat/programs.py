"""What the replacement scripts share."""

import sys
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Callable
from typing import Any

from megarun.cli.terminal import log_to_stderr, report_error
from megarun.errors import EngineError, MegarunError
from megarun.launch.leading import on_rank_0


def new_parser(module: str, description: str | None, **settings: Any) -> ArgumentParser:
    parser = ArgumentParser(f"python -m megarun.compat.{module}", None, description, **settings)
    parser.add_argument("--local-rank", "--local_rank", type=int, help=SUPPRESS)  # from launchers
    return parser


def run_program(program: Callable[[], object]) -> None:
    """As the `megarun` command runs: on rank 0 alone, and with the same exit statuses."""
    log_to_stderr()
    try:
        on_rank_0(program)
    except (MegarunError, EngineError) as error:
        report_error(error)
        sys.exit(2 if isinstance(error, MegarunError) else 1)
