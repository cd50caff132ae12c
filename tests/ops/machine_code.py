"""Reads a compiled kernel's machine code, with the tools that come with Triton."""

import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import triton

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+\s+)?([A-Z0-9_]+)([^;]*);")


class Instruction(NamedTuple):
    address: int
    name: str
    target: int | None  # of a branch


def _dump(compiled, flag):
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        environment = os.environ | {"PATH": str(tool.parent)}  # for its disassembler
        return subprocess.check_output([tool, flag, cubin.name], text=True, env=environment)


def registers_and_spills(compiled):
    report = _dump(compiled, "--dump-resource-usage")
    return map(int, re.search(r"REG:(\d+) STACK:(\d+)", report).groups())


def inner_loop(compiled, *names):
    """The instructions of the shortest loop that has one of `names`."""
    code = []
    for address, name, operands in _INSTRUCTION.findall(_dump(compiled, "--dump-sass")):
        target = int(operands.rpartition("0x")[2], 16) if name == "BRA" else None
        code.append(Instruction(int(address, 16), name, target))
    loops = [
        [each for each in code if branch.target <= each.address <= branch.address]
        for branch in code
        if branch.name == "BRA" and branch.target < branch.address
    ]
    return min((loop for loop in loops if count(loop, *names)), key=len)


def shortest_way(loop):
    """What is left of a loop if every branch that skips part of it is taken."""
    way, resume = [], 0
    for instruction in loop:
        if instruction.address >= resume:
            way.append(instruction)
            if instruction.target and instruction.target <= loop[-1].address:
                resume = instruction.target
    return way


def count(instructions, *names):
    return sum(instruction.name in names for instruction in instructions)
