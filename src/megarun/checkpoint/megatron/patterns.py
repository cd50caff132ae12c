"""Settings that pick out some of the layers."""

from collections.abc import Callable

from megarun.checkpoint.saved_settings import SavedSettings


def read_layer_pattern(
    settings: SavedSettings, name: str, num_layers: int, rule: Callable[[int, int], object]
) -> list[bool] | None:
    """A 0 or 1 for each layer, or a period, which `rule(layer, period)` interprets."""
    match settings.get(object, name):
        case None:
            return None
        case int(period) if period > 0:
            return [bool(rule(layer, period)) for layer in range(num_layers)]
        case [*flags] if len(flags) == num_layers and all(flag in (0, 1) for flag in flags):
            return [bool(flag) for flag in flags]
    raise settings.unsupported(
        name, f"is not a period, or a 0 or 1 for each of {num_layers} layers"
    )
