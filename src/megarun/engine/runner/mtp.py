"""Proposals of the tokens after each sample, from the model's multi-token prediction layers."""

import numpy as np
import torch
from torch import Tensor

from megarun.engine.runner.devices import upload
from megarun.engine.runner.inputs import Inputs
from megarun.engine.runner.sampler import Sampler
from megarun.engine.scheduler.plan import Plan
from megarun.model.layers.base import Step
from megarun.model.loaded import LoadedModel
from megarun.ops.types import Filters


def propose(
    model: LoadedModel,
    sampler: Sampler,
    hidden: Tensor,
    sampled_ids: Tensor,
    inputs: Inputs,
    plan: Plan,
) -> list[Tensor]:
    """For each depth, a token for each sample. Every row goes through, to fill the layers' caches.

    A depth reads, in each row, the token after the one that the depth before read there. That is
    the next row's where the sequence goes on as it was planned, and otherwise the row's own
    proposal.
    """
    device, count = hidden.device, plan.num_samples
    following = [token for chunk in plan.chunks for token in (*chunk.token_ids[1:], -1)]
    known = [token for chunk in plan.chunks for token in (*chunk.token_ids[1:], chunk.following)]
    padding = [0] * (len(hidden) - len(known))  # decodes are among it, and use no proposals
    planned = upload(following + padding, torch.int32, device)
    next_ids, rows = upload(known + padding, torch.int32, device), inputs.sample_rows[:count]
    next_ids[rows] = sampled_ids.clamp(min=0)
    goes_on = next_ids == planned
    filters = Filters(*(values[:count] for values in inputs.filters))

    step, proposal = Step(model.decoder.ops, inputs.positions, inputs.caches), []
    for depth, mtp_layer in enumerate(model.mtp_layers):
        hidden = mtp_layer(hidden, next_ids, step)
        keys = np.zeros(count, np.uint64)
        keys[: len(plan.samples)] = [sum(it.later_keys[depth : depth + 1]) for it in plan.samples]
        noise_keys = upload(keys.view(np.int32), torch.int32, device).view(count, 2)
        wanted = inputs._replace(sample_rows=rows, filters=filters, noise_keys=noise_keys)
        proposal.append(sampler.sample_plainly(hidden, wanted))
        if depth + 1 < len(model.mtp_layers):
            proposed = next_ids.index_put((rows,), proposal[-1].clamp(min=0))
            next_ids = torch.where(goes_on, next_ids.roll(-1), proposed)
    return proposal
