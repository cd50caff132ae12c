"""The CPU's sparse attention at the sizes of real models, in memory that shows a stray access."""

import math
from dataclasses import replace

import pytest
import torch

from megarun.ops.cpu.backend import CpuOps
from megarun.ops.reference import ReferenceOps
from megarun.ops.types import AttentionMetadata, AttentionSpec

GUARD, UNWRITTEN = 1 << 16, 0xFF  # in bytes, which make a NaN or -1
V4 = AttentionSpec(128, 1, 512, 512, 0.04, latent=True)
# Attention, its indexer, and the length of a sequence that fills its table of blocks.
CASES = {
    "deepseek-v4-window": (replace(V4, window=128), None, 256),
    "deepseek-v4-ratio-4": (replace(V4, ratio=4), (64, 512), 4096),
    "deepseek-v4-ratio-128": (replace(V4, ratio=128), None, 1 << 20),
    "deepseek-v3.2": (replace(V4, key_size=576), (64, 2048), 2560),
    "qwen4-exp": (AttentionSpec(16, 2, 256, 256, 0.06, run=4), (4, 512), 2560),
}


class GuardedOps(CpuOps):
    def __init__(self, num_threads):
        super().__init__(num_threads)
        self.guards = []

    def _empty(self, *shape, dtype=torch.float32):
        num_bytes = math.prod(shape) * dtype.itemsize
        memory = torch.full((num_bytes + 2 * GUARD,), UNWRITTEN, dtype=torch.uint8)
        self.guards += memory[:GUARD], memory[-GUARD:]
        return memory[GUARD:-GUARD].view(dtype).view(shape)


def whole_numbers(*shape):
    """Their sums are exact in any order, so rounding cannot change a selection."""
    return torch.randint(-1, 2, shape).float()


@pytest.mark.parametrize("num_threads", [1, 3])
@pytest.mark.parametrize("case", CASES)
def test_sparse_attention_stays_within_its_scratch(case, num_threads):
    spec, indexer, length = CASES[case]
    ops, reference = GuardedOps(num_threads), ReferenceOps(torch.device("cpu"), torch.float32)
    block_tokens = math.lcm(ops.block_size, spec.ratio)
    num_blocks = length // block_tokens
    positions = torch.tensor([length - 2, length - 1]).int()
    tiles, table = torch.tensor([[0, 2, length - 2, 0]]).int(), torch.randperm(num_blocks).int()
    metadata = AttentionMetadata(positions, positions, tiles, table[None])

    selected = None
    if indexer:
        heads, top_k = indexer
        index = AttentionSpec(heads, 1, 128, 0, 1.0, top_k=top_k, ratio=spec.ratio * spec.run)
        keys = whole_numbers(num_blocks, block_tokens // index.ratio, 128)
        selecting = whole_numbers(2, heads * 128), whole_numbers(2, heads), keys, metadata, index
        selected = ops.select_keys(*selecting)
        assert selected.equal(reference.select_keys(*selecting))

    rows = torch.randn(num_blocks, block_tokens // spec.ratio, spec.values_per_token)
    queries = torch.randn(2, spec.num_heads * spec.key_size)
    out, sums = ops.attend_selected(queries, rows, metadata, spec, selected)
    assert all((guard == UNWRITTEN).all() for guard in ops.guards)

    # The reference copies the values for each head, so it is given the first of each group.
    first_heads = slice(None, None, spec.heads_per_group)
    few = queries.view(2, spec.num_heads, -1)[:, first_heads].flatten(1)
    narrow = replace(spec, num_heads=spec.num_kv_heads)
    expected = reference.attend_selected(few, rows, metadata, narrow, selected)
    actual = out.view(2, spec.num_heads, -1)[:, first_heads].flatten(1), sums[:, first_heads]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert out.isfinite().all()
