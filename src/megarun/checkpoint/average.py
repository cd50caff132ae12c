"""The weighted mean of several saves, computed a slab at a time as it is read."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real

import torch
from torch import Tensor

from megarun.checkpoint.saved_settings import Average
from megarun.checkpoint.types import Checkpoint
from megarun.errors import CheckpointError, OptionError, summarize
from megarun.fields import integer, invalid
from megarun.model.config import find_differences, show_setting
from megarun.tensors import Box, Derived, LazyTensor, common_dtype
from megarun.text.tokenizer import MissingTokenizer

_MAX_SAVES = 10_000


def plan_average(
    earlier: Sequence[str], count: object, weights: object, is_rounded: bool = True
) -> Average | None:
    """From `load`'s keywords. `earlier` is all but the last of a list of paths."""
    given = None if count is None else integer(1)("average", count)
    if earlier and given not in (None, 1, len(earlier) + 1):
        raise OptionError(f"average is {given}, but {len(earlier) + 1} paths were given")
    wanted = len(earlier) + 1 if earlier else given
    if wanted and wanted > _MAX_SAVES:
        raise OptionError(f"at most {_MAX_SAVES} saves can be averaged, not {wanted}")
    shares = (1.0,) * (wanted or 1) if weights is None else _as_weights(weights)
    if wanted and len(shares) != wanted:
        raise OptionError(f"average_weights has {len(shares)} numbers, for {wanted} saves")
    return Average(shares, tuple(earlier), not earlier, is_rounded) if len(shares) > 1 else None


def _as_weights(given: object) -> tuple[float, ...]:
    problem = invalid("average_weights", given, "a list of numbers, none negative and not all 0")
    if not isinstance(given, list | tuple) or not all(isinstance(it, Real) for it in given):
        raise problem
    if not all(0 <= each < math.inf for each in given) or not any(given):
        raise problem
    return tuple(map(float, given))


def mean_of(saves: Sequence[Checkpoint], average: Average) -> Checkpoint:
    """All but its weights is the last save's."""
    last = saves[-1]
    for save in saves[:-1]:
        if reasons := _mismatches(save, last, compares_tokens=not average.slides):
            raise CheckpointError(
                f"{save.path} cannot be averaged with {last.path}: "
                f"they differ in {summarize(reasons)}"
            )

    def mean(of_each: Sequence[Mapping[str, LazyTensor]]) -> dict[str, LazyTensor]:
        return {name: _mean(name, [it[name] for it in of_each], average) for name in of_each[-1]}

    is_equal, total = len(set(average.weights)) == 1, sum(average.weights)
    terms = [
        save.version if is_equal else f"{weight / total:.4g}*{save.version}"
        for save, weight in zip(saves, average.weights, strict=True)
    ]
    sources = [
        {"source": "/".join(save.path.parts[-2:]), "version": save.version, "weight": w / total}
        for save, w in zip(saves, average.weights, strict=True)
    ]
    return replace(
        last,
        version=f"mean({','.join(terms)})",
        averaged=sources,
        weights=mean([save.weights for save in saves]),
        mtp_weights=mean([save.mtp_weights for save in saves]),
        other_towers=mean([save.other_towers for save in saves]),
        stamps={path: stamp for save in saves for path, stamp in save.stamps.items()},
    )


def _mismatches(a: Checkpoint, b: Checkpoint, compares_tokens: bool) -> list[str]:
    reasons = [
        f"{name} ({show_setting(first)} and {show_setting(second)})"
        for name, first, second in find_differences(a.config, b.config)
    ]
    first, second = (
        {name: t.shape for name, t in {**it.weights, **it.mtp_weights, **it.other_towers}.items()}
        for it in (a, b)
    )
    reasons += [name for name in first | second if first.get(name) != second.get(name)]
    if a.head != b.head:
        reasons.append("their heads")
    tokenizers = a.tokenizer, b.tokenizer
    if compares_tokens and not any(isinstance(it, MissingTokenizer) for it in tokenizers):
        token_ids = range(min(it.vocab_size for it in tokenizers))
        if any(a.tokenizer.token_bytes(i) != b.tokenizer.token_bytes(i) for i in token_ids):
            reasons.append("their tokenizers")
    return reasons


def _mean(name: str, tensors: Sequence[LazyTensor], average: Average) -> LazyTensor:
    last = tensors[-1]
    if not all(each.dtype.is_floating_point for each in tensors):
        if not all(torch.equal(each.read(), last.read()) for each in tensors[:-1]):
            raise CheckpointError(f"{name} holds integers that differ, so it cannot be averaged")
        return last
    dtype = common_dtype(tensors) if average.is_rounded else torch.float32

    def read_box(box: Box) -> Tensor:
        total = torch.zeros([len(run) for run in box], dtype=torch.float32)
        for tensor, weight in zip(tensors, average.weights, strict=True):
            # Not `alpha`, which is fused in some places of a tensor and not in others.
            if weight == 1:
                total += tensor.read_box(box).float()
            elif weight:
                total += tensor.read_box(box).float() * weight
        return total.div_(sum(average.weights)).to(dtype)

    return Derived(last.shape, dtype, read_box)
