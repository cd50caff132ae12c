"""How many kernels a token costs on a GPU, counted on PyTorch's meta device."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megarun.distributed.collectives import ALONE, Group
from megarun.distributed.layout import Layout
from megarun.model.decoder import Stack
from megarun.model.layers.base import Step
from megarun.model.sharding import local_weights
from megarun.model.weights import Weights
from megarun.ops.cuda.backend import CudaOps
from megarun.ops.types import AttentionMetadata, LayerCache, Routing, StepCache
from support.models import ATTENTION, EXPERTS, LLAMA, MLP, random_checkpoint


class Counter(CudaOps, TorchDispatchMode):
    def __init__(self):
        CudaOps.__init__(self, torch.device("meta"), torch.bfloat16)
        TorchDispatchMode.__init__(self)
        self.count = 0

    def launch(self, *args, **options):
        self.count += 1

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not (function.is_view or "empty" in function.__name__)
        return function(*args, **kwargs or {})


def launches_a_layer(layer, tp, monkeypatch):
    ops, config = Counter(), replace(LLAMA, layers=(layer,))
    monkeypatch.setattr("megarun.distributed.collectives._all_gather", ops.launch)
    mesh = replace(ALONE, layout=Layout(tp=tp), tensor=Group(0, tp))
    tensors = local_weights(config, random_checkpoint(config).weights, mesh)
    stack = Stack(config, Weights(config, tensors, ops, ops.dtype), range(1), mesh)
    ints, floats = (
        torch.empty(1, 48, dtype=t, device="meta") for t in (torch.int32, torch.float32)
    )
    ((name, spec),) = stack.caches.items()
    blocks = LayerCache(*(floats.new_empty(1, *s) for s in ops.cache_shapes(spec)))
    with ops:
        cache = StepCache(blocks, AttentionMetadata(ints, ints, ints, ints))
        stack(floats, Step(ops, ints[0, :1], {name: cache}))
    return ops.count


UNROTATED = replace(
    ATTENTION, num_heads=8, num_kv_heads=8, rotary=None
)  # rotations are once a step
AS_IN_QWEN3 = replace(
    EXPERTS, routing=Routing(2), choice_bias=False, shared_size=0, shared_gate=False
)


@pytest.mark.parametrize(
    ("layer", "tp", "count"),
    [
        ((UNROTATED, MLP), 1, 9),  # two norms, four products, and three for attention
        ((UNROTATED, MLP), 8, 13),  # and a gather and one sum for each sublayer
        ((replace(UNROTATED, qk_norm=True), AS_IN_QWEN3), 1, 12),  # and router, route and combine
    ],
)
def test_launches_a_layer(layer, tp, count, monkeypatch):
    assert launches_a_layer(layer, tp, monkeypatch) == count
