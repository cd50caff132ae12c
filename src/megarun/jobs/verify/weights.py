"""Compares two checkpoints' weights, a slab at a time."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch

from megarun.checkpoint.types import Checkpoint
from megarun.tensors import LazyTensor
from megarun.util.progress import Advance


@dataclass(frozen=True)
class TensorGap:
    name: str
    problem: str


def coarsest_change(pairs: Iterable[tuple[torch.dtype, torch.dtype]]) -> torch.finfo:
    """The type whose rounding may lie between the two sides. Equal types explain none."""
    changed = [dtype for pair in pairs if pair[0] != pair[1] for dtype in pair]
    return max(map(torch.finfo, [torch.float32, *changed]), key=lambda info: info.eps)


def compare_weights(a: Checkpoint, b: Checkpoint, advance: Advance) -> Iterator[TensorGap]:
    first, second = a.weights, b.weights
    if len(a.config.predictors) == len(b.config.predictors):
        first, second = {**first, **a.predictor_weights}, {**second, **b.predictor_weights}
    if a.config.tied_output != b.config.tied_output:
        first, second = _with_output(first), _with_output(second)
    first, second = {**first, **a.other_towers}, {**second, **b.other_towers}
    usual_types = (a.dtype, b.dtype)
    has_guessed = False
    for name in {**first, **second}:
        if name not in first or name not in second:
            yield TensorGap(name, f"is only in {'A' if name in first else 'B'}")
            continue
        x, y = first[name], second[name]
        if x.shape != y.shape:
            yield TensorGap(name, f"has shape {list(x.shape)} in A and {list(y.shape)} in B")
        elif problem := _compare_values(name, x, y, usual_types):
            # One guess is enough to show the kind of fault, and each reads a whole layer.
            if not has_guessed and (source := _find_source(name, first, y, usual_types)):
                problem += f"; B's is A's {source}, so they seem swapped"
            has_guessed = True
            yield TensorGap(name, problem)
        advance(x.numel)


def _with_output(weights: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    return {**weights, "output.weight": weights.get("output.weight", weights["embedding.weight"])}


def _find_source(
    name: str,
    weights: Mapping[str, LazyTensor],
    wanted: LazyTensor,
    usual_types: tuple[torch.dtype, torch.dtype],
) -> str | None:
    layer = ".".join(name.split(".")[:2]) + "."
    for other, tensor in weights.items():
        is_candidate = other != name and other.startswith(layer) and tensor.shape == wanted.shape
        if is_candidate and not _compare_values(other, tensor, wanted, usual_types):
            return other
    return None


def _compare_values(
    name: str, x: LazyTensor, y: LazyTensor, usual_types: tuple[torch.dtype, torch.dtype]
) -> str | None:
    if not (x.shape and x.dtype.is_floating_point and y.dtype.is_floating_point):
        return None if torch.equal(x.read(), y.read()) else "differs"
    types = [(x.dtype, y.dtype), usual_types]
    rounding = coarsest_change(types)
    # fp16 rounds tiny values coarsely, and a norm may have been rounded as `scale - 1`.
    floor = max(
        torch.finfo(dtype).tiny * torch.finfo(dtype).eps for pair in types for dtype in pair
    )
    floor += rounding.eps if name.endswith("_norm.weight") else 0
    num_different, largest, num_not_finite = 0, 0.0, {"A": 0, "B": 0}
    for (_, first), (_, second) in zip(x.slabs(), y.slabs(), strict=True):
        first, second = first.float(), second.float()
        if torch.equal(first, second) and first.sum().isfinite():
            continue
        for side, values in zip(num_not_finite, (first, second), strict=True):
            num_not_finite[side] += int((~values.isfinite()).sum())
        differs = ~first.isclose(second, rtol=rounding.eps, atol=floor)
        gaps = (first - second).abs().nan_to_num(torch.inf, torch.inf).where(differs, 0)
        num_different += int(differs.sum())
        largest = max(largest, float(gaps.max()))
    if counts := [f"{count:,} in {side}" for side, count in num_not_finite.items() if count]:
        return f"has values that are not finite: {' and '.join(counts)}"
    if not num_different:
        return None
    return f"differs in {num_different:,} of {x.numel:,} values, by up to {largest:.3g}"
