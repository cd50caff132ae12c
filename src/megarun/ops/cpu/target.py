"""The CPU that kernels are compiled for, and the sizes that follow from it."""

import ctypes
import os
import sys
from functools import cache

from llvmlite import binding

# Numba's own variables choose another CPU than this machine's.
CPU_NAME = os.environ.get("NUMBA_CPU_NAME") or binding.get_host_cpu_name()
FEATURES = os.environ.get("NUMBA_CPU_FEATURES", binding.get_host_cpu_features().flatten())

LANES = 16 if "+avx512f" in FEATURES else 8
PANEL = 2 * LANES  # the outputs that a tile holds in registers, for each of its rows
TILE_ROWS = 12 if "+avx512f" in FEATURES else 6
PAIRED_ROWS = 4 * TILE_ROWS  # the queries that share a block of the cache, once it is in pairs
HAS_BFLOAT16 = "+avx512bf16" in FEATURES
HAS_VNNI = ("+avx512vnni" if LANES == 16 else "+avxvnni") in FEATURES.split(",")
BLOCK_WORDS = 10  # of 32 inputs in int8, with their scale and their sum
PEAK_SUMS = 2 * TILE_ROWS  # enough to hide the latency of any multiply-add
AMX_ROWS = 16
CHUNK = 32  # the inputs that AMX takes at once
BLOCK_SIZE = 32  # tokens in a block of the cache
E4M3_SHRINKAGE = 256  # codes are read as this many times too small
RARE = -1  # the first word of a step of 12-bit weights that is stored elsewhere


@cache
def bfloat16_unit() -> str | None:
    """The best instructions for matmuls of bf16s, as the kernels' names have them."""
    if not HAS_BFLOAT16:
        return None
    if "+amx-bf16" in FEATURES and sys.platform == "linux":
        arch_prctl, request_permission, tile_data = 158, 0x1023, 18
        if ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0:
            return "amx"
    return "pairs"
