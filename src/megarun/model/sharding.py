"""Which layouts a model can run with, and each rank's share of it, cut before anything is read."""

from collections.abc import Mapping
from dataclasses import replace

from megarun.distributed.collectives import Group, Mesh
from megarun.distributed.layout import Layout
from megarun.errors import OptionError
from megarun.model.config import ModelConfig
from megarun.model.layers.moe import MoeConfig
from megarun.model.lora import Adapter
from megarun.model.weights import Split, Weight
from megarun.tensors import LazyTensor

_MAX_SIZE = 1024  # that is suggested for an axis


def workable_sizes(config: ModelConfig, axis: str, layout: Layout) -> list[int]:
    """The sizes of an axis that the model allows. Those of ep depend on `layout.tp`."""
    sizes = range(1, _MAX_SIZE + 1)
    return [
        size for size in sizes if not _layout_problem(config, axis, replace(layout, **{axis: size}))
    ]


def check_layout(config: ModelConfig, layout: Layout) -> None:
    for axis in ("tp", "pp", "ep", "cp"):
        if layout_problem := _layout_problem(config, axis, layout):
            sizes = workable_sizes(config, axis, layout)
            is_run = axis == "pp" and sizes[-1] == len(sizes)
            listed = f"1 to {sizes[-1]}" if is_run else ", ".join(map(str, sizes))
            raise OptionError(
                f"{axis}={getattr(layout, axis)} is impossible, since {layout_problem}; "
                f"the sizes that would work are {listed}"
            )


def _layout_problem(config: ModelConfig, axis: str, layout: Layout) -> str | None:
    if axis == "pp" and (problem := _pipeline_problem(config, layout.pp)):
        return problem
    if axis == "ep" and layout.ep > 1 and not config.first(MoeConfig):
        return "the model has no experts"
    return next(
        filter(None, (each.layout_problem(axis, layout) for each in config.sublayers())), None
    )


def _pipeline_problem(config: ModelConfig, num_stages: int) -> str | None:
    if num_stages > config.num_layers:
        return f"the model has {config.num_layers} layers"
    for from_end in range(num_stages - 1):  # as `Mesh.local_layers` counts
        first = config.num_layers - Group(from_end, num_stages).share(config.num_layers).stop
        if any(each.continues_earlier_layer for each in config.layers[first]):
            return f"a stage would start at layer {first}, which shares an earlier layer's keys"
    return None


def local_weights(
    config: ModelConfig, tensors: Mapping[str, LazyTensor], mesh: Mesh
) -> dict[str, LazyTensor]:
    shares = {
        weight.name: local_share(tensors[weight.name], weight.split, mesh)
        for weight in config.weights()
        if _is_held(config, weight, mesh)
    }
    return {name: share for name, share in shares.items() if share}


def local_mtp_weights(
    config: ModelConfig, tensors: Mapping[str, LazyTensor], mesh: Mesh
) -> dict[str, LazyTensor]:
    """What a `MtpLayer` needs beyond `local_weights`. `tensors` has the model's and its own."""
    if not mesh.is_last_stage or not config.mtp_layers:
        return {}
    embedding = next(config.weights())
    weights = [weight for weight in config.mtp_weights() if _is_held(config, weight, mesh)]
    weights += [] if _is_held(config, embedding, mesh) else [embedding]
    shares = {
        weight.name: local_share(tensors[weight.name], weight.split, mesh) for weight in weights
    }
    return {name: share for name, share in shares.items() if share}


def _is_held(config: ModelConfig, weight: Weight, mesh: Mesh) -> bool:
    if weight.expert and weight.expert[0] not in mesh.local_experts(weight.expert[1]):
        return False
    match weight.name.split("."):
        case ["layers", layer, *_]:
            return int(layer) in mesh.local_layers(config.num_layers)
        case ["embedding", _]:
            return mesh.is_first_stage or (mesh.is_last_stage and config.tied_output)
        case ["positions" | "embedding_norm", _]:
            return mesh.is_first_stage
    return mesh.is_last_stage


def local_share(tensor: LazyTensor, split: Split | None, mesh: Mesh) -> LazyTensor | None:
    if not split or (ranks := getattr(mesh, split.over)).size == 1:
        return tensor
    if split.dim is None:
        return tensor if ranks.index == 0 else None
    run = _local_run(tensor.shape[split.dim], split, mesh)
    return tensor.narrow(split.dim, run.start, len(run))


def local_adapter(config: ModelConfig, adapter: Adapter, mesh: Mesh) -> Adapter:
    shares = dict(adapter)
    for name, shape, split, *_ in config.weights():
        if name in adapter and split and split.dim is not None:
            shares[name] = adapter[name].narrow(
                split.dim, _local_run(shape[split.dim], split, mesh)
            )
    return shares


def _local_run(length: int, split: Split, mesh: Mesh) -> range:
    ranks = getattr(mesh, split.over)
    size = min(ranks.size, split.max_parts or ranks.size)
    return Group(ranks.index * size // ranks.size, size).share(length)
