"""Random adapters for the models of `models.py`, which have no trainer's names."""

import torch

from megarun.checkpoint.adapters import read_adapters
from megarun.engine.runner import builder
from megarun.model.lora import LowRank
from support.models import ARCHITECTURES, random_checkpoint


def random_adapter(config, name):
    """Of different ranks, and the last on only some of the matrices."""
    rank = {"wide": 5, "narrow": 1, "sparse": 3}[name]
    generator = torch.Generator().manual_seed(rank)
    matrices = [w for w in config.weights() if w.name.startswith("layers.") and len(w.shape) == 2]
    matrices = [weight for weight in matrices if ".conv_" not in weight.name]
    return {
        weight.name: LowRank(
            torch.randn(weight.shape[0], rank, generator=generator),
            torch.randn(rank, weight.shape[1], generator=generator),
            0.02,
        )
        for weight in matrices[:: 3 if name == "sparse" else 1]
    }


def read_random_adapters(paths, checkpoint):
    if "unread" not in (paths or {}).values():
        return read_adapters(paths, checkpoint)
    return [random_adapter(checkpoint.config, name) for name in paths]


def open_with_adapters(name):
    """Each rank calls this before it builds."""
    builder.read_adapters = read_random_adapters
    return random_checkpoint(ARCHITECTURES[name])
