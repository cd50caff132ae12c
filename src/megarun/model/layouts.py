"""Which layouts a model can run with."""

from dataclasses import replace

from megarun.errors import OptionError
from megarun.model.config import ModelConfig
from megarun.parallel.layout import Layout


def workable_sizes(config: ModelConfig, axis: str, layout: Layout) -> list[int]:
    """The sizes of "tp", "pp" or "ep" that the model allows. Those of ep depend on `layout.tp`.

    Any cp and dp will do.
    """
    num_experts = config.experts.num_experts if config.experts else 1
    largest = {"tp": config.num_heads, "pp": config.num_layers, "ep": num_experts}[axis]
    sizes = range(1, largest + 1)
    return [size for size in sizes if not _obstacle(config, axis, replace(layout, **{axis: size}))]


def check_layout(config: ModelConfig, layout: Layout) -> None:
    for axis in ("tp", "pp", "ep"):
        if obstacle := _obstacle(config, axis, layout):
            sizes = workable_sizes(config, axis, layout)
            listed = f"1 to {sizes[-1]}" if axis == "pp" else ", ".join(map(str, sizes))
            raise OptionError(
                f"{axis}={getattr(layout, axis)} is impossible, since {obstacle}; "
                f"the sizes that would work are {listed}"
            )


def _obstacle(config: ModelConfig, axis: str, layout: Layout) -> str | None:
    if axis == "tp":
        return _tensor_obstacle(config, layout.tp)
    if axis == "ep":
        return _expert_obstacle(config, layout)
    return f"the model has {config.num_layers} layers" if layout.pp > config.num_layers else None


def _tensor_obstacle(config: ModelConfig, tp: int) -> str | None:
    if config.num_heads % tp:
        return f"it does not divide the model's {config.num_heads} attention heads"
    if not config.latent and not _nest(tp, config.num_groups):
        return f"it neither divides nor is a multiple of the {config.num_groups} key/value heads"
    return None


def _expert_obstacle(config: ModelConfig, layout: Layout) -> str | None:
    if not config.experts:
        return "the model has no experts" if layout.ep > 1 else None
    if config.experts.num_experts % layout.ep:
        return f"it does not divide the model's {config.experts.num_experts} experts"
    if not _nest(layout.ep, layout.tp):
        return f"it neither divides nor is a multiple of tp={layout.tp}"
    return None


def _nest(a: int, b: int) -> bool:
    return max(a, b) % min(a, b) == 0
