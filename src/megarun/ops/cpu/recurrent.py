"""Convolutions, scans and n-gram hashes. Token follows token, so chunks change no bits."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from numpy import float32 as f32

from megarun.ops.cpu.elementwise import activate, exp, sigmoid, softplus
from megarun.ops.cpu.jit import (
    Array,
    address,
    advance,
    kernel,
    share_of,
    stack_floats,
)
from megarun.ops.cpu.simd import fma, multiply_tile
from megarun.ops.cpu.target import PANEL
from megarun.ops.types import STATE_PANEL, Activation

_SILU = Activation.SILU.value


@kernel
def convolve(
    out: Array,  # [tokens, channels]
    x: Array,  # [tokens, at least channels]
    taps: Array,  # [width, channels]
    bias: Array,  # [channels], or empty
    recent: Array,  # [blocks, width - 1, channels]
    runs: Array,
    part: int,
    num_parts: int,
) -> None:
    """A part is a share of the channels."""
    width, channels = taps.shape
    start = channels * part // num_parts
    size, reach = channels * (part + 1) // num_parts - start, width - 1
    biases = advance(address(bias), start)
    for run in range(len(runs)):
        first, count, source, target = runs[run, 0], runs[run, 1], runs[run, 2], runs[run, 3]
        inputs = advance(address(x), first * x.shape[1] + start)
        before = advance(address(recent), (source + 1) * reach * channels + start)
        for token in range(count):
            sums = advance(address(out), (first + token) * channels + start)
            for i in range(size):
                sums[i] = biases[i] if bias.size else f32(0)
            for tap in range(0 if source >= 0 else max(reach - token, 0), width):
                at = token + tap - reach
                row = (
                    advance(inputs, at * x.shape[1]) if at >= 0 else advance(before, at * channels)
                )
                weights = advance(address(taps), tap * channels + start)
                for i in range(size):
                    sums[i] = fma(weights[i], row[i], sums[i])
            activate(sums, size, _SILU)
        for place in range(reach if count > 0 and target >= 0 else 0):
            at = count + place - reach
            kept = advance(address(recent), (target * reach + place) * channels + start)
            row = advance(inputs, at * x.shape[1]) if at >= 0 else advance(before, at * channels)
            for i in range(size):
                kept[i] = row[i] if at >= 0 or source >= 0 else f32(0)


@intrinsic
def _update_panel(
    typing_context: Any, out: Any, state: Any, new: Any, key: Any, query: Any, decay: Any, size: Any
) -> Any:
    """`state = decay * state + outer(key, new)`, and `out = query @ state`."""
    floats, vector = types.CPointer(types.float32), ir.VectorType(ir.FloatType(), STATE_PANEL)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        out, state, new = (builder.bitcast(pointer, vector.as_pointer()) for pointer in args[:3])
        fused = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(vector, [vector] * 3), f"llvm.fma.v{STATE_PANEL}f32"
        )

        def splat(value: Any) -> Any:
            single = builder.insert_element(vector(ir.Undefined), value, ir.IntType(32)(0))
            return builder.shuffle_vector(
                single, single, ir.VectorType(ir.IntType(32), STATE_PANEL)(None)
            )

        added, decay = builder.load(new, align=4), splat(args[5])
        total = cgutils.alloca_once_value(builder, vector(None))
        with cgutils.for_range(builder, args[6]) as loop:
            key, query = (splat(builder.load(builder.gep(it, [loop.index]))) for it in args[3:5])
            at = builder.gep(state, [loop.index])
            row = builder.call(fused, [key, added, builder.fmul(builder.load(at, align=4), decay)])
            builder.store(row, at, align=4)
            builder.store(builder.call(fused, [query, row, builder.load(total)]), total)
        builder.store(builder.load(total), out, align=4)
        return context.get_dummy_value()

    return types.void(*[floats] * 5, types.float32, types.int64), generate


@kernel
def scan(
    out: Array,  # [tokens, heads * value_size]
    qkv: Array,
    steps: Array,  # the first of [tokens, heads]
    rates: Array,  # likewise, or empty
    stride: int,  # of their rows
    a_log: Array,
    dt_bias: Array,
    skip: Array,  # or empty
    states: Array,  # [blocks, heads, panels, key_size, STATE_PANEL]
    runs: Array,
    scratch: Array,  # [parts, key_size * (STATE_PANEL + 1)]
    num_groups: int,
    min_dt: float,
    decays_by_key: bool,
    part: int,
    num_parts: int,
) -> None:
    """A part is a share of each run's (head, panel) pairs."""
    _, heads, panels, key_size, _ = states.shape
    value_size, length = out.shape[1] // heads, key_size * STATE_PANEL
    new, result = stack_floats(STATE_PANEL), stack_floats(STATE_PANEL)
    room = advance(address(scratch), part * scratch.shape[1])
    for run in range(len(runs)):
        first, count, source, target = runs[run, 0], runs[run, 1], runs[run, 2], runs[run, 3]
        for pair in share_of(heads * panels if count > 0 else 0, part, num_parts):
            head, panel = divmod(pair, panels)
            state = advance(address(states), (target * heads * panels + pair) * length)
            if target < 0:
                state = room
            if source < 0:
                for i in range(length):
                    state[i] = 0
            elif source != target:
                earlier = advance(address(states), (source * heads * panels + pair) * length)
                for i in range(length):
                    state[i] = earlier[i]
            column = head * value_size + panel * STATE_PANEL
            width = min(STATE_PANEL, value_size - panel * STATE_PANEL)
            speed = exp(a_log[head])
            for token in range(first, first + count):
                row = advance(address(qkv), token * qkv.shape[1])
                query = advance(row, head // (heads // num_groups) * key_size)
                key = advance(query, num_groups * key_size)
                value = advance(row, 2 * num_groups * key_size + column)
                step = decay = f32(1)
                if decays_by_key:
                    own = advance(address(steps), token * stride + head * key_size)
                    bias, decays = advance(address(dt_bias), head * key_size), advance(room, length)
                    for i in range(key_size):
                        decays[i] = exp(-speed * softplus(own[i] + bias[i]))
                    for i in range(key_size):
                        factor, line = decays[i], advance(state, i * STATE_PANEL)
                        for at in range(STATE_PANEL):
                            line[at] *= factor
                else:
                    step = softplus(address(steps)[token * stride + head] + dt_bias[head])
                    step = max(step, f32(min_dt))
                    decay = exp(-speed * step)
                if rates.size:
                    for at in range(0, STATE_PANEL, PANEL):
                        known, part_of_state = advance(result, at), advance(state, at)
                        multiply_tile(
                            known, 0, key, 0, part_of_state, STATE_PANEL,
                            1, key_size, False, advance(state, length), 4 * STATE_PANEL,
                        )  # fmt: skip
                    rate = sigmoid(address(rates)[token * stride + head])
                    for i in range(width):
                        new[i] = rate * (value[i] - decay * result[i])
                else:
                    for i in range(width):
                        new[i] = step * value[i]
                for i in range(width, STATE_PANEL):
                    new[i] = 0
                _update_panel(result, state, new, key, query, decay, key_size)
                outputs = advance(address(out), token * out.shape[1] + column)
                passing = skip[head] if skip.size else f32(0)
                for i in range(width):
                    outputs[i] = fma(passing, value[i], result[i])


@kernel
def hash_ngrams(
    out: Array,  # [tokens, heads]
    token_ids: Array,
    multipliers: Array,
    moduli: Array,
    offsets: Array,
    recent: Array,  # [blocks, n - 1]
    runs: Array,
    before: Array,  # scratch, int64 [n - 1]
    end_id: int,
    part: int,
    num_parts: int,
) -> None:
    """In one part."""
    reach = len(before)
    heads_per_length = len(moduli) // reach
    for i in range(out.size):
        address(out)[i] = 0
    for run in range(len(runs)):
        first, count, source, target = runs[run, 0], runs[run, 1], runs[run, 2], runs[run, 3]
        for back in range(reach):
            before[back] = int(recent[source, back]) if source >= 0 else end_id
        for token in range(first, first + count):
            token_id = token_ids[token]
            mixed = token_id * multipliers[0]
            for back in range(reach):
                mixed ^= before[back] * multipliers[back + 1]
                for head in range(back * heads_per_length, (back + 1) * heads_per_length):
                    out[token, head] = mixed % moduli[head] + offsets[head]
            for back in range(reach - 1, 0, -1):
                before[back] = end_id if token_id == end_id else before[back - 1]
            before[0] = token_id
        for back in range(reach if count > 0 and target >= 0 else 0):
            recent[target, back] = before[back]
