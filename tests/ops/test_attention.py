"""The tuned attention kernels against their reference."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from megarun.engine.runner.kv_cache import KVCache
from megarun.ops.reference import ReferenceOps
from megarun.ops.types import AttentionMetadata, AttentionSpec, Norm
from support import backends
from support.backends import assert_close, randn

SPEC = AttentionSpec(num_heads=6, num_kv_heads=2, key_size=24, value_size=24, scale=0.2)
# Each has a count of dims that rotate.
CASES = {
    "grouped": (SPEC, 24),
    "partial rotary": (replace(SPEC, num_heads=2, key_size=80, value_size=80, scale=0.1), 20),
    "window and cap": (replace(SPEC, num_heads=2, window=37, softcap=2.0), 0),
    "latent": (AttentionSpec(5, 1, 40, 32, 0.2, latent=True), 8),
}
# Real models' heads take other tiles.
REAL_CASES = {
    "llama": (AttentionSpec(32, 8, 128, 128, 0.09), 128),
    "gemma": (AttentionSpec(8, 4, 256, 256, 0.06, softcap=50.0, window=100), 256),
    "deepseek": (AttentionSpec(32, 1, 576, 512, 0.04, latent=True), 64),
}
ALL_CASES = CASES | REAL_CASES


def random_qkv(ops, spec, num_tokens):
    num_values = 0 if spec.latent else spec.num_kv_heads * spec.value_size
    return randn(ops, num_tokens, (spec.num_heads + spec.num_kv_heads) * spec.key_size + num_values)


def attend(ops, spec, qkv, num_turning, cache, start, blocks, norm=None):
    ints = partial(torch.tensor, dtype=torch.int32, device=ops.device)
    size, step, count = ops.block_size, ops.tile_tokens(spec), len(qkv)
    positions = range(start, start + count)
    slots = [blocks[at // size] * size + at % size for at in positions]
    tiles = [(at, min(step, count - at), start + at, 0) for at in range(0, count, step)]
    metadata = AttentionMetadata(ints(positions), ints(slots), ints(tiles), ints([blocks]))
    frequencies = torch.linspace(1, 0.01, num_turning // 2, device=ops.device)
    turns = ops.rotations(metadata.positions, frequencies, 1.1) if num_turning else None
    if norm:
        return ops.norm_and_attend(qkv.clone(), norm, turns, cache, metadata, spec)
    return ops.attend(qkv.clone(), turns, cache, metadata, spec)


def attend_in_chunks(ops, spec, qkv, num_turning, ends):
    cache = KVCache(ops, {"": spec}, 16, 1, 1).layers[""]
    for stored in cache:
        stored.fill_(torch.nan)
    results = [
        attend(ops, spec, qkv[start:end], num_turning, cache, start, [3, 9, 1, 12, 5, 0, 7, 2])
        for start, end in zip([0, *ends], ends, strict=False)
    ]
    return [torch.cat(parts) for parts in zip(*results, strict=True)]


def continue_a_random_cache(ops, case, position, num_tokens):
    """The results of `ops`, then the twin's. Blocks repeat, so a long context costs no memory."""
    (spec, num_turning), reference = case, ReferenceOps(ops.device, ops.dtype)
    reference.block_size = ops.block_size
    torch.manual_seed(0)
    cache, qkv = KVCache(ops, {"": spec}, 8, 1, 1).layers[""], random_qkv(ops, spec, num_tokens)
    for stored in cache:
        stored.normal_()
        stored[6, :, position % ops.block_size :] = stored[7] = torch.nan
    blocks = [*torch.randint(6, (position // ops.block_size,)).tolist(), 6, 7]
    return [attend(o, spec, qkv, num_turning, cache, position, blocks) for o in (ops, reference)]


@pytest.mark.parametrize("backend", backends.INTERPRETED[:1])
def test_a_prompt_of_two_tiles(backend):
    ops = backends.make_ops(backend)
    ops.num_attention_programs = 1
    assert_close(ops, *continue_a_random_cache(ops, (SPEC, 24), 0, 23))


@pytest.mark.parametrize("backend", backends.INTERPRETED)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("num_splits", [1, 2])
def test_tokens_on_both_sides_of_a_segments_start(backend, case, num_splits):
    ops = backends.make_ops(backend)
    ops.num_attention_programs = num_splits * 2 * CASES[case][0].num_kv_heads
    assert_close(ops, *continue_a_random_cache(ops, CASES[case], 191, num_tokens=2))


@pytest.mark.parametrize("backend", backends.INTERPRETED[1:])
@pytest.mark.parametrize("case", REAL_CASES)
def test_real_models_heads(backend, case):
    ops = backends.make_ops(backend)
    ops.num_attention_programs = 1
    assert_close(ops, *continue_a_random_cache(ops, REAL_CASES[case], 70, num_tokens=1))


@pytest.mark.parametrize("backend", backends.ON_GPU)
@pytest.mark.parametrize("case", ALL_CASES)
@pytest.mark.parametrize("position", [700, 140_000])
def test_any_split_of_the_keys_gives_the_same_bits(backend, case, position):
    ops, (spec, num_turning) = backends.make_ops(backend), ALL_CASES[case]
    if position > 700:  # the twin copies the keys for every head
        spec = replace(spec, num_heads=spec.num_kv_heads)
    split, expected = continue_a_random_cache(ops, (spec, num_turning), position, 1)
    assert_close(ops, split, expected)
    for num_programs in (1, 24):
        ops.num_attention_programs = num_programs
        actual, _ = continue_a_random_cache(ops, (spec, num_turning), position, 1)
        torch.testing.assert_close(actual, split, atol=0, rtol=0)


@pytest.mark.parametrize("backend", backends.BIT_EXACT)
@pytest.mark.parametrize("case", ALL_CASES)
def test_the_same_bits_in_any_chunks(backend, case):
    ops, (spec, num_turning) = backends.make_ops(backend), ALL_CASES[case]
    qkv = random_qkv(ops, spec, 230)
    whole = attend_in_chunks(ops, spec, qkv, num_turning, [230])
    singly = attend_in_chunks(ops, spec, qkv, num_turning, range(1, 231))
    torch.testing.assert_close(singly, whole, atol=0, rtol=0)
    reference = ReferenceOps(ops.device, ops.dtype)
    assert_close(ops, whole, attend_in_chunks(reference, spec, qkv, num_turning, [230]))


@pytest.mark.parametrize("unit", backends.BFLOAT16_UNITS)
@pytest.mark.parametrize("case", ALL_CASES)
def test_in_bfloat16_arithmetic(unit, case):
    ops, (spec, num_turning) = backends.make_ops("cpu"), ALL_CASES[case]
    ops.rounds_inputs, ops.bfloat16_unit = True, unit
    ops.cache_dtype = torch.float16 if case == "latent" else torch.bfloat16
    qkv = random_qkv(ops, spec, 230).bfloat16().float()
    whole = attend_in_chunks(ops, spec, qkv, num_turning, [230])
    for ends in range(1, 231), [17, 50, 131, 230]:
        torch.testing.assert_close(
            attend_in_chunks(ops, spec, qkv, num_turning, ends), whole, atol=0, rtol=0
        )
    # With inputs that are already bf16s, only the softmax's weights are rounded.
    reference = ReferenceOps(ops.device, ops.dtype)
    (out, totals), expected = (attend_in_chunks(o, spec, qkv, 0, [230]) for o in (ops, reference))
    assert_close(ops, totals, expected[1])
    assert 1e-5 < (out - expected[0]).abs().max() < 2**-8 * qkv.abs().max()


@pytest.mark.parametrize("backend", backends.ALL)
@pytest.mark.parametrize("num_turning", [0, 8, 24])
def test_heads_are_normed_on_the_way(backend, num_turning):
    ops, results = backends.make_ops(backend), []
    qkv, norm = (
        random_qkv(ops, SPEC, 3),
        Norm(randn(ops, 8, 24, dtype=torch.float32), None, 1e-3, False),
    )
    for each in ops, ReferenceOps(ops.device, ops.dtype):
        cache = KVCache(each, {"": SPEC}, 1, 1, 1).layers[""]
        results.append(attend(each, SPEC, qkv, num_turning, cache, 0, [0], norm))
    assert_close(ops, *results)


@pytest.mark.parametrize("backend", [*backends.INTERPRETED[:1], *backends.ON_GPU])
@pytest.mark.parametrize("long_context", [100, 250])
def test_the_longest_request_of_a_crowd_is_split_and_keeps_its_bits(backend, long_context):
    ops, results = backends.make_ops(backend), []
    ints = partial(torch.tensor, dtype=torch.int32, device=ops.device)
    positions, qkv = ints([5, 199, 200, 130, 199]), random_qkv(ops, SPEC, 5)
    tiles = ints([(0, 1, 5, 0), (1, 2, 199, 0), (3, 1, 130, 0), (4, 1, 199, 0), (0, 0, 0, 0)])
    metadata = AttentionMetadata(positions, ints([-1] * 5), tiles, ints([[3, 0, 2, 1]]))
    cache = KVCache(ops, {"": SPEC}, 4, 1, 1).layers[""]
    for stored in cache:
        stored.normal_()
    ops.num_attention_programs = 4
    for ops.long_context in long_context, 1 << 20:
        results.append(ops.attend(qkv.clone(), None, cache, metadata, SPEC))
    torch.testing.assert_close(*results, atol=0, rtol=0)
    expected = ReferenceOps(ops.device, ops.dtype)
    expected.block_size = ops.block_size
    assert_close(ops, results[0], expected.attend(qkv, None, cache, metadata, SPEC))
