"""The kernels of sparse attention, delta attention and xIELU, against the reference."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from megarun.ops.reference import ReferenceOps
from megarun.ops.types import AttentionMetadata, AttentionSpec, LayerCache, Runs, Scan
from support import backends

INDEX = AttentionSpec(35, 1, 24, 0, 1.0, latent=True, top_k=40)
LATENT = AttentionSpec(35, 1, 48, 40, 0.2, latent=True, top_k=40)
BLOCKS = [3, 9, 1, 7, 5, 0]


def run(ops, start, cache_dtype):
    """Three tokens from `start` on, and one of padding, after keys that are already cached."""
    ints = partial(torch.tensor, dtype=torch.int32, device=ops.device)
    size, positions = ops.block_size, [start, start + 1, start + 2]
    slots = [BLOCKS[at // size] * size + at % size for at in positions]
    tiles = ints([(0, 2, start, 0), (2, 1, start + 2, 0), (0, 0, 0, 0)])
    metadata = AttentionMetadata(ints([*positions, 0]), ints([*slots, -1]), tiles, ints([BLOCKS]))
    torch.manual_seed(0)

    def whole_numbers(*shape):
        """Their sums are exact in any order, and often tie."""
        return torch.randint(-1, 2, shape).float().to(ops.device)

    def cache_of(spec):
        keys = whole_numbers(10, *ops.cache_shapes(spec)[0]).to(cache_dtype or ops.dtype)
        return LayerCache(keys, keys)

    qk, weights = whole_numbers(4, 36 * INDEX.key_size).to(ops.dtype), whole_numbers(4, 35)
    weights[1] = 0
    selected = ops.select_keys(qk, weights, None, cache_of(INDEX), metadata, INDEX)
    turns = ops.rotations(metadata.positions, torch.linspace(1, 0.01, 4, device=ops.device), 1.1)
    qkv = backends.randn(ops, 4, 36 * LATENT.key_size)
    return selected, ops.attend_selected(qkv, turns, cache_of(LATENT), metadata, LATENT, selected)


def assert_like_reference(ops, start, cache_dtype=None):
    reference = ReferenceOps(ops.device, ops.dtype)
    reference.block_size = ops.block_size
    (selected, actual), (best, expected) = (run(it, start, cache_dtype) for it in (ops, reference))
    assert torch.equal(selected, best)
    assert (selected >= 0).sum(1).tolist() == [*(min(start + it, 40) for it in (1, 2, 3)), 0]
    backends.assert_close(ops, actual, expected)


@pytest.mark.parametrize("backend", backends.ALL)
@pytest.mark.parametrize("start", [0, 38, 150])
def test_selection_and_attention(backend, start):
    assert_like_reference(backends.make_ops(backend), start)


@pytest.mark.parametrize("backend", ["cpu", backends.INTERPRETED[0]])
def test_an_fp8_cache(backend):
    assert_like_reference(backends.make_ops(backend), 150, torch.float8_e4m3fn)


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


@pytest.mark.slow
def test_the_kernels_compile_and_fit_the_smallest_card():
    command = [sys.executable, Path(__file__).with_name("compile_frontier.py"), "86"]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kernels = {"select_keys", "attend", "scan_by_key", "xielu"}
    assert kernels <= {line.split()[0] for line in done.stdout.splitlines()}
