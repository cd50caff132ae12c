"""A model's forward pass over one whole prompt, without the engine."""

from functools import partial

import torch

from megarun.checkpoint.layerwise import empty_cache
from megarun.distributed.collectives import ALONE
from megarun.model.decoder import Decoder, MtpLayer
from megarun.model.layers.base import Step
from megarun.model.sharding import local_mtp_weights
from megarun.model.weights import Weights

_ints = partial(torch.tensor, dtype=torch.int32)


def whole_pass(ops, stack, length, routes=None, token_ids=None):
    positions = _ints(range(length))
    caches = {name: empty_cache(ops, spec, positions) for name, spec in stack.caches.items()}
    return Step(ops, positions, caches, routes, token_ids=token_ids)


def logits_by_depth(ops, checkpoint, ids):
    """The model's, then each predictor's, which has one row fewer than the one before."""
    config, ids = checkpoint.config, _ints(list(ids))
    decoder = Decoder(config, Weights(config, checkpoint.weights, ops, torch.float32))
    tensors = local_mtp_weights(config, checkpoint.mtp_weights, ALONE)
    rows = _ints(range(len(ids)))
    hidden = [decoder(ids, whole_pass(ops, decoder.stack, len(ids), token_ids=ids))]
    for depth in range(len(config.mtp_layers)):
        mtp_layer = MtpLayer(Weights(config, tensors, ops, torch.float32), depth, decoder)
        following = ids[depth + 1 :]
        step = whole_pass(ops, mtp_layer.stack, len(following))
        hidden.append(mtp_layer(hidden[-1][:-1], following, step))
    return [decoder.logits(each, rows[: len(each)]) for each in hidden]
