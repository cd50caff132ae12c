"""Walks a pickle's opcodes without running them, to check the sizes that it claims.

The unpickler takes memory for whatever length or memo index it meets, so one changed byte can ask
for tens of gigabytes. `pickletools.genops` is too slow for the metadata of a large save.
"""

import pickle
import pickletools
import re
from collections import defaultdict
from functools import cache

_LENGTH_WIDTHS = {
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
# The opcodes that give a long run of bytes after its length, and the width of that length.
_LONG_RUNS = {
    opcode.code.encode("latin-1"): _LENGTH_WIDTHS[opcode.arg.n]
    for opcode in pickletools.opcodes
    if opcode.arg and opcode.arg.n in _LENGTH_WIDTHS
}


def find_end(data: bytes, position: int = 0) -> int:
    """Of the pickle that starts at `position`. Raises EOFError if the data ends first."""
    while position < len(data):
        harmless = _harmless_opcodes().match(data, position)
        assert harmless
        code, position = data[harmless.end() : harmless.end() + 1], harmless.end() + 1
        if code == pickle.STOP:
            return position
        width = _LONG_RUNS.get(code, 4)
        number = int.from_bytes(data[position : position + width], "little")
        if code in _LONG_RUNS:
            position += width + number
        elif code == pickle.LONG_BINPUT and number < len(data):
            position += width
        elif len(data) - position > 256:  # nearer the end, it may be an opcode that was cut
            raise pickle.UnpicklingError(f"impossible opcode {code!r} at byte {position - 1}")
        else:
            break
    raise EOFError


@cache
def _harmless_opcodes() -> re.Pattern[bytes]:
    short_run = b"(?:%b)" % b"|".join(rb"\x%02x.{%d}" % (size, size) for size in range(256))
    line = rb"[^\n]*+\n"
    special = {
        "PUT": rb"\d{1,6}\n",
        "LONG_BINPUT": rb"..[\x00-\x0f]\x00",
        "GLOBAL": line * 2,
        "INST": line * 2,
    }
    codes = defaultdict(list)  # by the pattern of their argument
    for opcode in pickletools.opcodes:
        size = opcode.arg.n if opcode.arg else 0
        usual = {pickletools.UP_TO_NEWLINE: line, pickletools.TAKEN_FROM_ARGUMENT1: short_run}
        if opcode.name != "STOP" and size not in _LENGTH_WIDTHS:
            argument = special.get(opcode.name) or usual.get(size) or b"." * size
            codes[argument].append(rb"\x%02x" % ord(opcode.code))
    choices = [b"[%b]%b" % (b"".join(codes[key]), key) for key in sorted(codes, key=len)]
    return re.compile(b"(?:%b)*+" % b"|".join(choices), re.DOTALL)
