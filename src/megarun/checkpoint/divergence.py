"""Where a model that gives numbers which are not finite goes wrong."""

import time
from collections.abc import Iterator
from contextlib import suppress

import torch

from megarun.checkpoint.layerwise import embed, run_layer, spread_positions
from megarun.checkpoint.types import Checkpoint
from megarun.errors import CheckpointError, DivergedError
from megarun.ops.cpu.backend import CpuOps
from megarun.util import ignore_progress

_MAX_SECONDS = 30  # someone is waiting for the error
_ADVICE = "To find the tensor, run `megarun diff` on this save and the one before"


def name_fault(error: DivergedError, checkpoint: Checkpoint) -> None:
    """Adds to the error's message, unless the saved weights show no fault or are gone."""
    deadline = time.monotonic() + _MAX_SECONDS
    with suppress(CheckpointError):
        for fault in _search(checkpoint):
            if fault or time.monotonic() > deadline:
                finding = f"In {checkpoint.version}, {fault}" if fault else _ADVICE
                error.args = (f"{error}. {finding}",)
                return


def _search(checkpoint: Checkpoint) -> Iterator[str | None]:
    """In the order that a token meets them. None for each piece of work that found nothing."""
    for name, weight in checkpoint.weights.items():
        for _, rows in weight.slabs():
            yield None if rows.isfinite().all() else f"{name} has values that are not finite"

    ops, positions = CpuOps(), spread_positions(checkpoint.config.context_length)
    residual = embed(checkpoint, positions, ops)
    for index in range(checkpoint.config.num_layers):
        residual += run_layer(checkpoint, index, residual, positions, ops, ignore_progress)
        # The next norm squares these.
        is_finite = torch.isfinite(residual.square().sum(dim=1)).all()
        yield None if is_finite else f"the weights are finite, but layer {index} overflows float32"
