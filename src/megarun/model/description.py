"""A model's settings as flat plain data, spelt alike for any two models with the same maths."""

import math
import reprlib
from dataclasses import asdict
from typing import Any, NamedTuple

from megarun.model.config import ExpertsConfig, LayerConfig, ModelConfig
from megarun.model.rotary import LinearScaling, Rotary


class Difference(NamedTuple):
    name: str
    first: Any
    second: Any


def describe(config: ModelConfig) -> dict[str, Any]:
    """Settings that are off or play no part are left out. One that varies by layer is a list."""
    values = {
        "num_layers": config.num_layers,
        **vars(config),
        "layers": None,
        "attention_scale": config.softmax_scale,
        "activation": config.activation.name.lower(),
        "embedding_scale": None if config.embedding_scale == 1 else config.embedding_scale,
        "latent": None,
        "experts": None,
    }
    if latent := config.latent:
        epsilon = config.norm_epsilon if latent.norm_epsilon is None else latent.norm_epsilon
        values |= _under("latent", {**vars(latent), "norm_epsilon": latent.has_norms and epsilon})
        del values["num_groups"], values["qk_norm"]
    if all(layer.has_experts for layer in config.layers):
        del values["mlp_size"]
    if config.experts and any(layer.has_experts for layer in config.layers):
        values |= _under("experts", _describe_experts(config.experts))
    layers = [_describe_layer(layer) for layer in config.layers]
    for name in dict.fromkeys(name for layer in layers for name in layer):
        column = [layer.get(name) for layer in layers]
        values[name] = column[0] if column.count(column[0]) == len(column) else column
    return {name: value for name, value in values.items() if value}


def find_differences(first: ModelConfig, second: ModelConfig) -> list[Difference]:
    """Without a table of positions, the context length is advice and is not compared."""
    a, b = describe(first), describe(second)
    if not first.learned_positions:
        del a["context_length"], b["context_length"]
    pairs = (Difference(name, a.get(name), b.get(name)) for name in a | b)
    return [pair for pair in pairs if not _is_same(pair.first, pair.second)]


def show_setting(value: Any) -> str:
    return "off" if value is None else "on" if value is True else reprlib.repr(value)


def _describe_layer(layer: LayerConfig) -> dict[str, Any]:
    rotary = _describe_rotary(layer.rotary) if layer.rotary else {}
    return {"window": layer.window, "has_experts": layer.has_experts, **_under("rotary", rotary)}


def _describe_rotary(rotary: Rotary) -> dict[str, Any]:
    values: dict[str, Any] = {"num_dims": rotary.num_dims, "base": rotary.base}
    if rotary.scaling not in (None, LinearScaling(1)):
        assert rotary.scaling
        kind = type(rotary.scaling).__name__.removesuffix("Scaling").lower()
        values |= {"scaling": kind, **asdict(rotary.scaling)}
    if rotary.amplitude != 1:
        values["amplitude"] = rotary.amplitude
    plain = Rotary(rotary.num_dims, rotary.base).frequencies().tolist()
    if rotary.saved_frequencies and not _is_same(list(rotary.saved_frequencies), plain):
        values["saved_frequencies"] = list(rotary.saved_frequencies)
    return values


def _describe_experts(experts: ExpertsConfig) -> dict[str, Any]:
    values = {**vars(experts), **vars(experts.routing), "routing": None}
    if experts.routing.top_groups == experts.routing.num_groups:
        del values["num_groups"], values["top_groups"], values["group_score_size"]
    return values


def _under(prefix: str, values: dict[str, Any]) -> dict[str, Any]:
    return {name if prefix in name else f"{prefix}_{name}": value for name, value in values.items()}


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_is_same, a, b))
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=2e-7)  # the models compute with them in fp32
    return bool(a == b)
