"""Gates, recurrent layers and attention's variants, against their reference."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from megarun.ops.reference import ReferenceOps
from megarun.ops.types import (
    STATE_PANEL,
    Activation,
    AttentionMetadata,
    AttentionSpec,
    LayerCache,
    Runs,
    Scan,
)
from support import backends
from support.backends import assert_close, randn

HEADS, GROUPS, KEY_SIZE, VALUE_SIZE = 4, 2, 12, 40
CHANNELS = 2 * GROUPS * KEY_SIZE + HEADS * VALUE_SIZE
# From zeros, in place, padding, from one block to another, and leaving nothing.
RUNS = [[0, 9, -1, 3], [9, 1, 1, 1], [0, 0, 0, 0], [10, 2, 2, 4], [12, 2, 2, -1]]
SPEC = AttentionSpec(num_heads=4, num_kv_heads=2, key_size=24, value_size=24, scale=0.2)
IN_FLOAT32 = ["cpu", backends.INTERPRETED[0], backends.ON_GPU[0]]


def with_reference(backend):
    ops = backends.make_ops(backend)
    reference = ReferenceOps(ops.device, ops.dtype)
    reference.block_size = ops.block_size
    return ops, reference


def recur(ops, is_delta, steps):
    """The outputs of some steps' runs over the same 14 tokens, and the blocks that they leave."""
    torch.manual_seed(0)
    floats = partial(randn, ops, dtype=torch.float32)
    x, taps = floats(14, CHANNELS + 2 * HEADS), floats(4, CHANNELS) / 3
    recent, states = floats(5, 3, CHANNELS), floats(5, HEADS, 2, KEY_SIZE, STATE_PANEL)
    states[:, :, 1, :, VALUE_SIZE - STATE_PANEL :] = 0
    bias, skip = (None, None) if is_delta else (floats(CHANNELS), floats(HEADS))
    scan = Scan(GROUPS, VALUE_SIZE, 0.02, floats(HEADS), floats(HEADS) - 2, skip)
    sizes, rates = x[:, CHANNELS:].chunk(2, dim=1)
    outputs = x.new_zeros(14, HEADS * VALUE_SIZE)
    for table in steps:
        runs = Runs(torch.tensor(table, dtype=torch.int32, device=ops.device))
        qkv = ops.convolve(x, taps, bias, recent, runs)
        y = ops.scan(qkv, sizes, rates if is_delta else None, scan, states, runs)
        for first, count, *_ in table:
            outputs[first : first + count] = y[first : first + count]
    return outputs, recent, states


@pytest.mark.parametrize("backend", IN_FLOAT32)
@pytest.mark.parametrize("is_delta", [False, True])
def test_recurrent_runs(backend, is_delta):
    ops, reference = with_reference(backend)
    assert_close(ops, recur(ops, is_delta, [RUNS]), recur(reference, is_delta, [RUNS]))


@pytest.mark.parametrize("backend", IN_FLOAT32[::2])
@pytest.mark.parametrize("is_delta", [False, True])
def test_a_scan_has_the_same_bits_in_any_chunks(backend, is_delta):
    ops = backends.make_ops(backend)
    chunks = [[[0, 1, -1, 0]], [[1, 1, 0, 0]], [[2, 10, 0, 0]], [[12, 2, 0, 0]]]
    whole = recur(ops, is_delta, [[[0, 14, -1, 0]]])
    torch.testing.assert_close(recur(ops, is_delta, chunks), whole, atol=0, rtol=0)


@pytest.mark.parametrize("backend", backends.ALL)
def test_gates(backend):
    def results(ops):
        torch.manual_seed(0)
        x, wide = randn(ops, 3, 1100), 4 * randn(ops, 3, 2200, dtype=torch.float32)
        ops.gate(x, wide[:, 7:1107], Activation.SILU)
        ops.gate(x[:, :60], wide[:, :5], Activation.SIGMOID, wide[0, -5:].contiguous())
        positions = torch.tensor([0, 6, 7, 900], dtype=torch.int32, device=ops.device)
        clamped, free = (ops.glu(wide, Activation.QUICK_GELU, limit, 1.0) for limit in (3.0, 0))
        return x, clamped, free, ops.position_gains(positions, 0.1, 8, 1)

    ops, reference = with_reference(backend)
    assert_close(ops, results(ops), results(reference))


def attend(ops, spec, ends, cache_dtype=None, slopes=None):
    torch.manual_seed(0)
    ints = partial(torch.tensor, dtype=torch.int32, device=ops.device)
    qkv, results = randn(ops, ends[-1], 8 * 24), []
    qkv[5, -1] = 1000  # beyond E4M3
    stores = (torch.zeros(3, *shape, device=ops.device) for shape in ops.cache_shapes(spec))
    cache = LayerCache(*(store.to(cache_dtype or ops.dtype) for store in stores))
    for start, end in zip([0, *ends], ends, strict=False):
        step, positions = ops.tile_tokens(spec), ints(range(start, end))
        tiles = [(at - start, min(step, end - at), at, 0) for at in range(start, end, step)]
        metadata = AttentionMetadata(positions, positions, ints(tiles), ints([[0, 1, 2]]))
        results.append(ops.attend(qkv[start:end].clone(), None, cache, metadata, spec, slopes)[0])
    return torch.cat(results)


VARIANTS = {
    "chunks": {"spec": replace(SPEC, window=13, chunked=True)},
    "alibi": {"spec": SPEC, "slopes": torch.tensor([0.5, 0.25, 0.1, 0.01])},
    "bfloat16": {"spec": SPEC, "cache_dtype": torch.bfloat16},
    "half": {"spec": SPEC, "cache_dtype": torch.float16},
    "e4m3": {"spec": SPEC, "cache_dtype": torch.float8_e4m3fn},
}


@pytest.mark.parametrize("backend", IN_FLOAT32)
@pytest.mark.parametrize("name", VARIANTS)
def test_variants_of_attention(backend, name):
    (ops, reference), variant = with_reference(backend), dict(VARIANTS[name])
    if backend.startswith("interpreter") and name == "bfloat16":
        pytest.skip("the interpreter rounds to bfloat16 otherwise than a GPU")
    if "slopes" in variant:
        variant["slopes"] = variant["slopes"].to(ops.device)
    actual = attend(ops, ends=[30, 70], **variant)
    torch.testing.assert_close(
        actual, attend(reference, ends=[70], **variant), atol=1e-4, rtol=1e-4
    )
    if not backend.startswith("interpreter"):
        assert torch.equal(actual, attend(ops, ends=range(1, 71), **variant))
