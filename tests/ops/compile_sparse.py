"""Usage: compile_sparse.py CARD. As compile_for_card.py, at DeepSeek V3.2's sizes."""

import torch
import triton
from compile_for_card import CARD, DEEPSEEK, E4M3, CompilingOps, Driver, empty

from megarun.ops.types import AttentionMetadata, AttentionSpec, LayerCache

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
