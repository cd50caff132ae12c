"""Proposals of the tokens after each sample, from the model's multi-token prediction layers."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from megarun.engine.runner.devices import upload
from megarun.engine.runner.inputs import Inputs
from megarun.engine.runner.sampler import Sampler
from megarun.engine.scheduler.plan import Plan
from megarun.model.decoder import MtpLayer
from megarun.ops.types import Filters, StepCache


def propose(
    mtp_layers: Sequence[MtpLayer],
    caches: Iterator[StepCache],  # theirs
    sampler: Sampler,
    hidden: Tensor,
    sampled_token: Tensor,
    inputs: Inputs,
    plan: Plan,
) -> list[Tensor]:
    """For each depth, a token for each sample. Every row goes through, to fill the layers' caches.

    A depth reads, in each row, the token after the one that the depth before read there. That is
    the next row's where the sequence goes on as it was planned, and otherwise the row's own
    proposal.
    """
    device, count = hidden.device, len(plan.samples)
    following = [token for chunk in plan.chunks for token in (*chunk.token_ids[1:], -1)]
    known = [token for chunk in plan.chunks for token in (*chunk.token_ids[1:], chunk.following)]
    padding = [0] * (len(hidden) - plan.num_tokens)
    planned = upload(following + padding, torch.int32, device)
    next_ids, rows = upload(known + padding, torch.int32, device), inputs.sample_rows[:count]
    next_ids[rows] = sampled_token.clamp(min=0)
    goes_on = next_ids == planned
    filters = Filters(*(values[:count] for values in inputs.filters))

    proposal = []
    for depth, mtp_layer in enumerate(mtp_layers):
        own_caches = list(islice(caches, len(mtp_layer.stack.caches)))
        hidden = mtp_layer(hidden, next_ids, inputs.positions, own_caches)
        keys = np.array(
            [sum(sample.later_keys[depth : depth + 1]) for sample in plan.samples], np.uint64
        )
        noise_keys = upload(keys.view(np.int32), torch.int32, device).view(count, 2)
        wanted = inputs._replace(sample_rows=rows, filters=filters, noise_keys=noise_keys)
        proposal.append(sampler.sample_plainly(hidden, wanted))
        if depth + 1 < len(mtp_layers):
            proposed = next_ids.index_put((rows,), proposal[-1].clamp(min=0))
            next_ids = torch.where(goes_on, next_ids.roll(-1), proposed)
    return proposal
