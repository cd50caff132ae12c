"""A model's forward pass over one whole prompt, without the engine."""

from functools import partial

import torch

from megarun.distributed.collectives import ALONE
from megarun.model.decoder import Decoder, MtpLayer
from megarun.model.layers.base import Step
from megarun.model.sharding import local_mtp_weights
from megarun.model.weights import Weights
from megarun.ops.types import AttentionMetadata, LayerCache, Runs, StateSpec, StepCache

_ints = partial(torch.tensor, dtype=torch.int32)


def fresh_caches(ops, specs, length):
    positions, num_blocks = _ints(range(length)), -(-length // ops.block_size)
    for name, spec in specs.items():
        if isinstance(spec, StateSpec):
            blocks = LayerCache(
                torch.empty(1, *spec.recent_shape), torch.empty(1, *spec.state_shape)
            )
            yield name, StepCache(blocks, Runs(_ints([[0, length, -1, 0]])))
            continue
        stores = [torch.empty(num_blocks, *shape) for shape in ops.cache_shapes(spec)]
        step = ops.tile_tokens(spec)
        tiles = [(at, min(step, length - at), at, 0) for at in range(0, length, step)]
        metadata = AttentionMetadata(positions, positions, _ints(tiles), _ints([range(num_blocks)]))
        yield name, StepCache(LayerCache(stores[0], stores[-1]), metadata)


def whole_pass(ops, stack, length, routes=None):
    caches = dict(fresh_caches(ops, stack.caches, length))
    return Step(ops, _ints(range(length)), caches, routes)


def logits_by_depth(ops, checkpoint, ids):
    """The model's, then each predictor's, which has one row fewer than the one before."""
    config, ids = checkpoint.config, _ints(list(ids))
    decoder = Decoder(config, Weights(config, checkpoint.weights, ops, torch.float32))
    tensors = local_mtp_weights(config, checkpoint.mtp_weights, ALONE)
    rows = _ints(range(len(ids)))
    hidden = [decoder(ids, whole_pass(ops, decoder.stack, len(ids)))]
    for depth in range(len(config.mtp_layers)):
        mtp_layer = MtpLayer(Weights(config, tensors, ops, torch.float32), depth, decoder)
        following = ids[depth + 1 :]
        step = whole_pass(ops, mtp_layer.stack, len(following))
        hidden.append(mtp_layer(hidden[-1][:-1], following, step))
    return [decoder.logits(each, rows[: len(each)]) for each in hidden]
