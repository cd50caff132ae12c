"""Runs the `megarun` command in this process, as if its output went to a terminal."""

import io
import os
from unittest import mock

from support import commands


class _Terminal(io.StringIO):
    def isatty(self):
        return True


def run_in_terminal(*args, stdin=""):
    streams = mock.Mock(wraps=io, StringIO=_Terminal)
    with (
        mock.patch.object(commands, "io", streams),
        mock.patch.dict(os.environ, TERM="xterm", COLORTERM="truecolor", NO_COLOR=""),
    ):
        return commands.run_megarun(*args, stdin=stdin)
