"""A model's forward pass over one whole prompt, without the engine."""

from functools import partial

import torch

from megarun.distributed.collectives import ALONE
from megarun.model.decoder import Decoder, MtpLayer
from megarun.model.sharding import local_mtp_weights
from megarun.model.weights import Weights
from megarun.ops.types import AttentionMetadata, LayerCache, Runs, StateSpec, StepCache

_ints = partial(torch.tensor, dtype=torch.int32)


def fresh_caches(ops, specs, length):
    positions, num_blocks = _ints(range(length)), -(-length // ops.block_size)
    for spec in specs:
        if isinstance(spec, StateSpec):
            blocks = LayerCache(
                torch.empty(1, *spec.recent_shape), torch.empty(1, *spec.state_shape)
            )
            yield StepCache(blocks, Runs(_ints([[0, length, -1, 0]])))
            continue
        stores = [torch.empty(num_blocks, *shape) for shape in ops.cache_shapes(spec)]
        step = ops.tile_tokens(spec)
        tiles = [(at, min(step, length - at), at, 0) for at in range(0, length, step)]
        metadata = AttentionMetadata(positions, positions, _ints(tiles), _ints([range(num_blocks)]))
        yield StepCache(LayerCache(stores[0], stores[-1]), metadata)


def logits_by_depth(ops, checkpoint, ids):
    """The model's, then each predictor's, which has one row fewer than the one before."""
    config, ids = checkpoint.config, _ints(list(ids))
    decoder = Decoder(Weights(config, checkpoint.weights, ops, torch.float32))
    tensors = local_mtp_weights(config, checkpoint.mtp_weights, ALONE)
    rows = _ints(range(len(ids)))
    hidden = [decoder(ids, rows, [*fresh_caches(ops, decoder.stack.caches, len(ids))])]
    for depth in range(len(config.mtp_layers)):
        mtp_layer = MtpLayer(Weights(config, tensors, ops, torch.float32), depth, decoder)
        following = ids[depth + 1 :]
        caches = [*fresh_caches(ops, mtp_layer.stack.caches, len(following))]
        hidden.append(mtp_layer(hidden[-1][:-1], following, rows[: len(following)], caches))
    return [decoder.logits(each, rows[: len(each)]) for each in hidden]
