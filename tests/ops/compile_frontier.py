"""Usage: compile_frontier.py CARD. As compile_for_card.py, for kernels that launch themselves."""

import torch
import triton
from compile_for_card import CARD, DEEPSEEK, E4M3, CompilingOps, Driver, empty

from megarun.ops.types import AttentionMetadata, AttentionSpec, LayerCache, Runs, Scan

INDEX = AttentionSpec(64, 1, 128, 0, 1.0, latent=True, top_k=2048)

triton.runtime.driver.set_active(Driver())
metadata = AttentionMetadata(*[empty(4, 4, dtype=torch.int32)] * 4)
for dtype, cache_dtype in (torch.bfloat16,) * 2, (torch.bfloat16, E4M3), (torch.float32,) * 2:
    ops = CompilingOps(torch.device("meta"), dtype)
    ops.launches_early = CARD >= 90
    index, latent = (
        LayerCache(*[empty(4, *ops.cache_shapes(spec)[0], dtype=cache_dtype)] * 2)
        for spec in (INDEX, DEEPSEEK)
    )
    qk, qkv, turns = empty(1, 65 * 128, dtype=dtype), empty(1, 129 * 576, dtype=dtype), empty(1, 64)
    selected = ops.select_keys(qk, empty(1, 64), turns, index, metadata, INDEX)
    ops.attend_selected(qkv, turns, latent, metadata, DEEPSEEK, selected)
    ops.xielu(empty(4, 14336, dtype=dtype), empty(4))
x, scan = empty(4, 12288), Scan(32, 128, 0.0, empty(32), empty(4096), None, decays_by_key=True)
ops.scan(x, x[:, :4096], x[:, :32], scan, empty(2, 32, 4, 128, 32), Runs(metadata.tiles))
