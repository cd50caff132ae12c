"""The kernels of sparse and compressed attention, streams and n-grams, against the reference."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from megarun.ops.reference import ReferenceOps
from megarun.ops.types import (
    AttentionMetadata,
    AttentionSpec,
    Ngrams,
    Pooling,
    Rotation,
    Routing,
    Runs,
    Scan,
    Sinkhorn,
)
from support import backends

INDEX = AttentionSpec(35, 1, 24, 0, 1.0, top_k=9)
LATENT = AttentionSpec(35, 1, 48, 40, 0.2, latent=True)
SPECS = {
    "latent": LATENT,
    "blocks": AttentionSpec(6, 2, 24, 40, 0.2, run=4),
    "pools": replace(LATENT, key_size=40, ratio=4),
}
BLOCKS = [3, 9, 1, 7, 5, 0]


def both(backend, run, **options):
    """What the backend gives, having required that the reference gives the same."""
    ops, results = backends.make_ops(backend), []
    reference = ReferenceOps(ops.device, ops.dtype)
    reference.block_size = ops.block_size
    for each in ops, reference:
        torch.manual_seed(0)
        results.append(run(each, **options))
    backends.assert_close(ops, *results)
    return results[0]


def integers(ops, values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=ops.device)


def floats(ops, *shape):
    return backends.randn(ops, *shape, dtype=torch.float32)


def three_tokens(ops, start):
    """From `start` on, and one of padding."""
    ints, size, positions = partial(integers, ops), ops.block_size, [start, start + 1, start + 2]
    slots = [BLOCKS[at // size] * size + at % size for at in positions]
    tiles = ints([(0, 2, start, 0), (2, 1, start + 2, 0), (0, 0, 0, 0)])
    return AttentionMetadata(ints([*positions, 0]), ints([*slots, -1]), tiles, ints([BLOCKS]))


def select_and_attend(ops, spec, start, cache_dtype=None):
    def whole_numbers(*shape):
        """Their sums are exact in any order, and often tie."""
        return torch.randint(-1, 2, shape).float().to(ops.device)

    def cache(width, ratio):
        return whole_numbers(10, ops.block_size // ratio, width).to(cache_dtype or ops.dtype)

    metadata, index = three_tokens(ops, start), replace(INDEX, ratio=spec.ratio * spec.run)
    queries, weights = whole_numbers(4, 36 * index.key_size).to(ops.dtype), whole_numbers(4, 35)
    weights[1] = 0
    keys = cache(index.key_size, index.ratio)
    selected = ops.select_keys(queries, weights if spec.latent else None, keys, metadata, index)

    qkv = backends.randn(ops, 4, spec.num_heads * spec.key_size + spec.values_per_token)
    rows, window = cache(spec.values_per_token, spec.ratio), cache(spec.values_per_token, 1)
    ops.store_rows(qkv, rows, metadata.slots, spec.ratio)
    near = ops.attend_selected(qkv, window, metadata, replace(spec, window=7, ratio=1))
    results = [
        *ops.attend_selected(qkv, rows, metadata, spec, selected, near),
        *ops.attend_selected(qkv, rows, metadata, spec),
    ]
    return selected, rows.float(), *(each[:3] for each in results)


@pytest.mark.parametrize("backend", backends.ALL)
@pytest.mark.parametrize("start", [0, 34, 150])
@pytest.mark.parametrize("kind", SPECS)
def test_selection_and_attention(backend, kind, start):
    spec = SPECS[kind]
    selected, *_ = both(backend, select_and_attend, spec=spec, start=start)
    counts = [min((start + it) // (spec.ratio * spec.run), INDEX.top_k) for it in (1, 2, 3)]
    assert (selected >= 0).sum(1).tolist() == [*counts, 0]


@pytest.mark.parametrize("backend", ["cpu", backends.INTERPRETED[0]])
def test_an_fp8_cache(backend):
    both(backend, select_and_attend, spec=LATENT, start=150, cache_dtype=torch.float8_e4m3fn)


@pytest.mark.parametrize("backend", backends.ALL)
@pytest.mark.parametrize(
    ("ratio", "num_groups", "start"), [(4, 2, 2), (3, 2, 64), (40, 1, 78), (4, 0, 66)]
)
def test_pools(backend, ratio, num_groups, start):
    def run(ops):
        bias = floats(ops, ratio, num_groups * 130) if num_groups else None
        rows = floats(ops, 10, ops.block_size, (2 * num_groups or 1) * 130)
        return ops.pool(rows, three_tokens(ops, start), Pooling(130, ratio, bias))

    assert both(backend, run).any(dim=1).tolist() == [False, True, False, False]


@pytest.mark.parametrize("backend", backends.ALL)
@pytest.mark.parametrize("how", [(False, False), (True, False), (True, True)])
def test_rotation(backend, how):
    def run(ops):
        x, frequencies = backends.randn(ops, 3, 400), torch.linspace(1, 0.01, 5, device=ops.device)
        turns = ops.rotations(integers(ops, [0, 9, 70]), frequencies, 1.1, lag=3)
        ops.rotate(x, turns, Rotation(18, 20, *how))
        return x

    both(backend, run)


@pytest.mark.parametrize("backend", backends.ALL)
@pytest.mark.parametrize("is_inside_root", [False, True])
def test_streams(backend, is_inside_root):
    def run(ops):
        streams, update = floats(ops, 5, 3 * 1100), backends.randn(ops, 5, 1100)
        sinkhorn = Sinkhorn(3, floats(ops, 3), floats(ops, 15), 5, 1e-3, 0.1, is_inside_root)
        weights = ops.stream_weights(streams, floats(ops, 5, 15), sinkhorn)
        last = ops.stream_weights(
            streams, floats(ops, 5, 3), sinkhorn._replace(bias=floats(ops, 3))
        )
        read = ops.read_streams(streams, weights[:, :3])
        ops.write_streams(streams, update, weights[:, 3:])
        ops.write_streams(streams, update, last)
        return weights, read, streams, ops.match_streams(streams, floats(ops, 5, 3300), 3)

    both(backend, run)


@pytest.mark.parametrize("backend", backends.ALL)
def test_experts_that_a_table_chose(backend):
    def run(ops):
        logits, routing = 3 * floats(ops, 2, 9), Routing(3, scale=1.5, sqrt_softplus=True)
        chosen = integers(ops, [[8, 0, 3], [2, 2, 5]])
        return ops.weigh_experts(logits, chosen, routing), *ops.route(logits, None, routing)

    both(backend, run)


@pytest.mark.parametrize("backend", backends.ALL)
def test_ngrams_start_again_after_an_end(backend):
    def run(ops):
        wide = partial(integers, ops, dtype=torch.int64)
        multipliers = wide([2**44 + 1, 3**28, 5**19, 7**15])
        ngrams = Ngrams(multipliers, wide([53, 59, 61, 67, 71, 73]), wide([0, 53, 112] * 2), 7)
        ids = integers(ops, [250_000, 7, 3, 9, 4, 7, 5, 8, 1])
        recent = integers(ops, [[5, 7, 7], [1, 2, 3], [0, 0, 0]]).float()
        runs = Runs(integers(ops, [[0, 7, 0, 0], [7, 1, -1, 2], [0, 0, 0, 0]]))
        return ops.hash_ngrams(ids, ngrams, recent, runs), recent

    hashes, recent = both(backend, run)
    assert hashes[3, 4] == (9 * (2**44 + 1) ^ 3 * 3**28 ^ 7 * 5**19 ^ 7 * 7**15) % 71 + 53
    assert recent.tolist() == [[5, 7, 7], [1, 2, 3], [8, 7, 7]]


@pytest.mark.parametrize("backend", backends.ALL)
def test_a_scan_with_a_decay_for_each_key_dim(backend):
    ops, results = backends.make_ops(backend), []
    for each in ops, ReferenceOps(ops.device, ops.dtype):
        torch.manual_seed(0)
        randn = partial(backends.randn, ops, dtype=torch.float32)
        qkv, gates, states = 0.3 * randn(7, 3 * (24 + 36)), randn(7, 39), randn(3, 3, 2, 12, 32)
        states[:, :, 1, :, 4:] = 0
        scan = Scan(3, 36, 0.0, randn(3), randn(36), None, decays_by_key=True)
        runs = Runs(
            torch.tensor([[0, 4, 0, 1], [4, 3, -1, 2]], dtype=torch.int32, device=ops.device)
        )
        results.append((each.scan(qkv, gates[:, :36], gates[:, 36:], scan, states, runs), states))
    backends.assert_close(ops, *results)


@pytest.mark.parametrize("backend", backends.ALL)
def test_xielu(backend):
    ops = backends.make_ops(backend)
    actual, constants = (
        backends.randn(ops, 5, 70),
        torch.tensor([0.2, -1, 0.5, -1e-6]).to(ops.device),
    )
    expected = actual.clone()
    ops.xielu(actual, constants)
    ReferenceOps(ops.device, ops.dtype).xielu(expected, constants)
    backends.assert_close(ops, actual, expected)
