"""Runs the `megarun` command in this process."""

import io
import logging
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest import mock

from megarun.cli import main


class Run(NamedTuple):
    status: int
    stdout: str
    stderr: str


def run_megarun(*args, stdin=""):
    stdout, stderr = io.StringIO(), io.StringIO()
    data = io.BytesIO(stdin.encode() if isinstance(stdin, str) else stdin)
    with (
        mock.patch.multiple(sys, argv=["megarun", *map(str, args)], stdin=io.TextIOWrapper(data)),
        mock.patch.object(logging.getLogger("megarun"), "handlers", []),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
    ):
        try:
            main()
            status = 0
        except SystemExit as stop:
            status = stop.code or 0
    return Run(status, stdout.getvalue(), stderr.getvalue())
