"""Kimi's delta attention (KDA): the delta rule, with a decay for each row of a head's state."""

import triton
import triton.language as tl
from torch import Tensor

from megarun.ops.cuda.elementwise import Pointer, sigmoid, softplus, take_turn
from megarun.ops.cuda.launcher import CudaLauncher
from megarun.ops.cuda.recurrent import _PANEL
from megarun.ops.types import Runs, Scan


@triton.jit
def scan_by_key(
    out: Pointer,  # [tokens, heads * value_size]
    qkv: Pointer,  # a query, a key and a value for each head
    steps: Pointer,  # [tokens, stride]
    rates: Pointer,  # likewise
    a_log: Pointer,
    dt_bias: Pointer,
    states: Pointer,  # [blocks, heads, panels, key_size, _PANEL]
    runs: Pointer,
    stride: tl.constexpr,
    heads: tl.constexpr,
    key_size: tl.constexpr,
    value_size: tl.constexpr,
) -> None:
    """Program (run, head, panel) keeps its part of the state in registers."""
    take_turn()
    run, head, panel = runs + 4 * tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first, count = tl.load(run).to(tl.int64), tl.load(run + 1)
    if count == 0:
        return
    source, target = tl.load(run + 2).to(tl.int64), tl.load(run + 3).to(tl.int64)
    panels: tl.constexpr = (value_size + _PANEL - 1) // _PANEL
    dims, lanes = tl.arange(0, triton.next_power_of_2(key_size))[:, None], tl.arange(0, _PANEL)
    is_dim, is_lane = dims < key_size, panel * _PANEL + lanes < value_size
    place = states + ((head * panels + panel) * key_size + dims) * _PANEL + lanes[None, :]
    block_size: tl.constexpr = heads * panels * key_size * _PANEL
    state = tl.load(place + source * block_size, dims < tl.where(source >= 0, key_size, 0), 0.0)
    own, columns = head * key_size + dims, head * value_size + panel * _PANEL + lanes
    speed, bias = tl.exp(tl.load(a_log + head)), tl.load(dt_bias + own, is_dim, 0.0)
    for index in range(count):
        token = first + index
        row = qkv + token * heads * (2 * key_size + value_size)
        query = tl.load(row + own, is_dim, 0.0)
        key = tl.load(row + heads * key_size + own, is_dim, 0.0)
        value = tl.load(row + 2 * heads * key_size + columns, is_lane, 0.0)
        state *= tl.exp(
            -speed * softplus(tl.load(steps + token * stride + own, is_dim, 0.0) + bias)
        )
        new = sigmoid(tl.load(rates + token * stride + head)) * (value - tl.sum(state * key, 0))
        state += key * new[None, :]
        tl.store(out + token * heads * value_size + columns, tl.sum(state * query, 0), is_lane)
    tl.store(place + target * block_size, state, dims < tl.where(target >= 0, key_size, 0))


def launch_scan(
    ops: CudaLauncher,
    qkv: Tensor,
    steps: Tensor,
    rates: Tensor,
    scan: Scan,
    states: Tensor,
    runs: Runs,
) -> Tensor:
    _, heads, panels, key_size, _ = states.shape
    out = qkv.new_empty(len(qkv), heads * scan.value_size)
    ops.launch(
        scan_by_key,
        (len(runs.table), heads, panels),
        *(out, qkv, steps[:1, :1], rates[:1, :1], scan.a_log, scan.dt_bias, states, runs.table),
        *(steps.stride(0), heads, key_size, scan.value_size),
    )
    return out
