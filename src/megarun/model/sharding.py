"""A rank's share of the canonical weights. It is cut before anything is read."""

import re
from collections.abc import Mapping

from megarun.model.config import ModelConfig
from megarun.parallel.group import Group
from megarun.parallel.mesh import Mesh
from megarun.tensors import LazyTensor


def own_weights(
    config: ModelConfig, weights: Mapping[str, LazyTensor], mesh: Mesh
) -> dict[str, LazyTensor]:
    shares = {
        name: _share(config, name, weight, mesh)
        for name, weight in weights.items()
        if _is_held(config, name, mesh)
    }
    return {name: share for name, share in shares.items() if share}


def _is_held(config: ModelConfig, name: str, mesh: Mesh) -> bool:
    match name.split("."):
        case ["layers", layer, "mlp", "experts", expert, *_]:
            assert config.experts
            is_own = int(expert) in mesh.own_experts(config.experts.num_experts)
            return is_own and int(layer) in mesh.own_layers(config.num_layers)
        case ["layers", layer, *_]:
            return int(layer) in mesh.own_layers(config.num_layers)
        case ["embedding", _]:
            return mesh.is_first_stage or (mesh.is_last_stage and config.tied_output)
        case ["positions", _]:
            return mesh.is_first_stage
    return mesh.is_last_stage


def _share(config: ModelConfig, name: str, weight: LazyTensor, mesh: Mesh) -> LazyTensor | None:
    """A pair of products is split by the first's outputs, which are the second's inputs."""
    module, _, kind = re.sub(r"^layers\.\d+\.|\.\d+", "", name).rpartition(".")
    group = mesh.tensor
    if module.startswith("mlp.experts."):
        group = mesh.within_expert
    elif module.startswith("mlp.shared."):
        group = mesh.experts
    if group.size == 1:
        return weight

    if module in ("attention.key", "attention.value") and not config.latent:
        # With more ranks than key/value heads, neighbours hold the same one.
        size = min(group.size, config.num_groups)
        return _cut(weight, 0, Group(group.index * size // group.size, size))
    if module == "attention.output" or module.endswith(".down"):
        if kind == "bias":  # The ranks' results are summed, so only one adds it.
            return weight if group.index == 0 else None
        return _cut(weight, 1, group)
    if module.rpartition(".")[2] in ("embedding", "output", "query", "key", "value", "gate", "up"):
        return _cut(weight, 0, group)
    return weight


def _cut(weight: LazyTensor, dim: int, group: Group) -> LazyTensor:
    run = group.share(weight.shape[dim])
    return weight.narrow(dim, run.start, len(run))
