"""Choosing experts, and summing their outputs."""

import numpy as np
from numpy import float32 as f32

from megarun.ops.cpu.elementwise import exp, sigmoid, softplus
from megarun.ops.cpu.jit import (
    Array,
    Float,
    Int,
    Pointer,
    address,
    advance,
    helper,
    kernel,
    share_of,
)
from megarun.ops.cpu.simd import max_of, sum_of


@helper
def _take_best(values: Array, start: int, end: int) -> tuple[Int, Float]:
    """The first largest value in a run, and where it was. It is left as -inf."""
    best = start
    for i in range(start + 1, end):
        if values[i] > values[best]:
            best = i
    value, values[best] = values[best], -np.inf
    return best, value


@helper
def _close_groups(
    merit: Array, room: Array, num_groups: int, top_groups: int, group_score_size: int
) -> None:
    size, remaining, group_merit = len(merit) // num_groups, room[2], room[3]
    for expert in range(len(merit)):
        remaining[expert], group_merit[expert] = merit[expert], 0
    for group in range(num_groups):
        for _ in range(group_score_size):
            group_merit[group] += _take_best(remaining, group * size, (group + 1) * size)[1]
    for _ in range(top_groups):
        _take_best(group_merit, 0, num_groups)
    for expert in range(len(merit)):
        if group_merit[expert // size] != -np.inf:
            merit[expert] = -np.inf


@helper
def _score(scores: Array, logits: Pointer, use_sigmoid: bool, sqrt_softplus: bool) -> None:
    count = len(scores)
    if sqrt_softplus:
        for i in range(count):
            scores[i] = np.sqrt(softplus(logits[i]))
        return
    top = max_of(logits, count)
    for i in range(count):
        scores[i] = sigmoid(logits[i]) if use_sigmoid else exp(logits[i] - top)
    total = f32(1) if use_sigmoid else sum_of(address(scores), count)
    for i in range(count):
        scores[i] /= total


@helper
def _weigh(weights: Array, scores: Array, chosen: Array, renormalize: bool, scale: float) -> None:
    total = f32(1e-20)
    for expert in chosen:
        total += scores[expert]
    for rank in range(len(chosen)):
        score = scores[chosen[rank]]
        weights[rank] = (score / total if renormalize else score) * f32(scale)


@kernel
def weigh_experts(
    weights: Array,  # [tokens, top_k]
    chosen: Array,  # [tokens, top_k]
    logits: Array,  # [tokens, experts]
    scratch: Array,  # [parts, experts]
    use_sigmoid: bool,
    sqrt_softplus: bool,
    renormalize: bool,
    scale: float,
    part: int,
    num_parts: int,
) -> None:
    for token in share_of(len(logits), part, num_parts):
        _score(scratch[part], address(logits[token]), use_sigmoid, sqrt_softplus)
        _weigh(weights[token], scratch[part], chosen[token], renormalize, scale)


@kernel
def route(
    experts: Array,  # [tokens, top_k]
    weights: Array,  # [tokens, top_k]
    logits: Array,  # [tokens, experts]
    choice_bias: Array,  # [experts], or empty
    scratch: Array,  # [parts, 4, experts]
    use_sigmoid: bool,
    sqrt_softplus: bool,
    by_logits: bool,
    renormalize: bool,
    scale: float,
    num_groups: int,
    top_groups: int,
    group_score_size: int,
    part: int,
    num_parts: int,
) -> None:
    num_experts, top_k = logits.shape[1], experts.shape[1]
    scores, merit = scratch[part, 0], scratch[part, 1]
    for token in share_of(len(logits), part, num_parts):
        row = advance(address(logits), token * num_experts)
        _score(scores, row, use_sigmoid, sqrt_softplus)
        for i in range(num_experts):
            merit[i] = row[i] if by_logits else scores[i]
            if choice_bias.size:
                merit[i] += choice_bias[i]
        if num_groups > 1:
            _close_groups(merit, scratch[part], num_groups, top_groups, group_score_size)
        for rank in range(top_k):
            experts[token, rank] = _take_best(merit, 0, num_experts)[0]
        _weigh(weights[token], scores, experts[token], renormalize, scale)


@kernel
def sort_by_expert(
    tokens: Array, bounds: Array, rows: Array, chosen: Array, first: int, part: int, num_parts: int
) -> None:
    """A counting sort, in one part. Other ranks' experts get the rows after the bounds."""
    num_own, top_k, choices = len(bounds) - 1, chosen.shape[1], address(chosen)
    for expert in range(num_own + 1):
        bounds[expert] = 0
    for choice in range(chosen.size):
        tokens[choice] = 0
        if 0 <= choices[choice] - first < num_own:
            bounds[choices[choice] - first] += 1
    for expert in range(num_own):
        bounds[expert + 1] += bounds[expert]
    for choice in range(chosen.size - 1, -1, -1):
        expert, row = choices[choice] - first, -1
        if 0 <= expert < num_own:
            row = bounds[expert] - 1
            bounds[expert], tokens[row] = row, choice // top_k
        address(rows)[choice] = row


@kernel
def combine(
    out: Array, outputs: Array, rows: Array, weights: Array, part: int, num_parts: int
) -> None:
    size = out.shape[1]
    for token in share_of(len(out), part, num_parts):
        total = advance(address(out), token * size)
        for i in range(size):
            total[i] = 0
        for rank in range(rows.shape[1]):
            if rows[token, rank] >= 0:
                term = advance(address(outputs), rows[token, rank] * size)
                weight = weights[token, rank]
                for i in range(size):
                    total[i] += weight * term[i]
