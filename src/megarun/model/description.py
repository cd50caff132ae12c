"""A model's settings as flat plain data, spelt alike for any two models with the same maths."""

import math
import reprlib
from collections import defaultdict
from typing import Any, NamedTuple

from megarun.model.config import ModelConfig


class Difference(NamedTuple):
    name: str
    first: Any
    second: Any


def describe(config: ModelConfig) -> dict[str, Any]:
    """Settings that are off or play no part are left out. One that varies by layer is a list."""
    values = {"num_layers": config.num_layers, **vars(config)}
    del values["layers"], values["predictors"]
    values["embedding_scale"] = None if config.embedding_scale == 1 else config.embedding_scale
    slots = [" ".join(sublayer.slot for sublayer in layer) for layer in config.layers]
    values["sublayers"] = None if set(slots) == {"attention mlp"} else slots

    described = {sublayer: sublayer.describe(config) for sublayer in config.sublayers()}
    kinds = defaultdict(set)  # of the sublayers that have each setting
    for sublayer, own in described.items():
        for name in own:
            kinds[name].add(type(sublayer))
    for name, having in kinds.items():
        by_layer = [
            [described[each].get(name) for each in layer if type(each) in having]
            for layer in config.layers
        ]
        found = [value for layer in by_layer for value in layer]
        is_uniform = found.count(found[0]) == len(found)
        values[name] = found[0] if is_uniform else [next(iter(it), None) for it in by_layer]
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


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_is_same, a, b))
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=2e-7)  # the models compute with them in fp32
    return bool(a == b)
