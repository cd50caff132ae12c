"""Choosing experts, and summing their outputs."""

import numpy as np
from numpy import float32 as f32

from megarun.ops.cpu.functions import exp, sigmoid
from megarun.ops.cpu.jit import Array, Float, Int, address, advance, helper, kernel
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
def _close_groups(merit: Array, num_groups: int, top_groups: int, group_score_size: int) -> None:
    size, remaining = len(merit) // num_groups, merit.copy()
    group_merit = np.zeros(num_groups, np.float32)
    for group in range(num_groups):
        for _ in range(group_score_size):
            group_merit[group] += _take_best(remaining, group * size, (group + 1) * size)[1]
    for _ in range(top_groups):
        _take_best(group_merit, 0, num_groups)
    for expert in range(len(merit)):
        if group_merit[expert // size] != -np.inf:
            merit[expert] = -np.inf


@kernel()
def route(
    experts: Array,  # [tokens, top_k]
    weights: Array,  # [tokens, top_k]
    logits: Array,  # [tokens, experts]
    choice_bias: Array,  # [experts], or empty
    use_sigmoid: bool,
    by_logits: bool,
    renormalize: bool,
    scale: float,
    groups: tuple[int, int, int],  # a Routing's num_groups, top_groups and group_score_size
) -> None:
    num_experts, top_k = logits.shape[1], experts.shape[1]
    scores, merit = np.empty(num_experts, np.float32), np.empty(num_experts, np.float32)
    for token in range(len(logits)):
        row = advance(address(logits), token * num_experts)
        top = max_of(row, num_experts)
        for i in range(num_experts):
            scores[i] = sigmoid(row[i]) if use_sigmoid else exp(row[i] - top)
        total = f32(1) if use_sigmoid else sum_of(address(scores), num_experts)
        for i in range(num_experts):
            scores[i] /= total
            merit[i] = row[i] if by_logits else scores[i]
            if choice_bias.size:
                merit[i] += choice_bias[i]
        if groups[0] > 1:
            _close_groups(merit, *groups)
        chosen_total = f32(1e-20)
        for rank in range(top_k):
            experts[token, rank] = _take_best(merit, 0, num_experts)[0]
            chosen_total += scores[experts[token, rank]]
        for rank in range(top_k):
            score = scores[experts[token, rank]]
            weights[token, rank] = (score / chosen_total if renormalize else score) * f32(scale)


@kernel()
def combine(out: Array, outputs: Array, rows: Array, weights: Array) -> None:
    size = out.shape[1]
    for token in range(len(out)):
        total = advance(address(out), token * size)
        for i in range(size):
            total[i] = 0
        for rank in range(rows.shape[1]):
            if rows[token, rank] >= 0:
                term = advance(address(outputs), rows[token, rank] * size)
                weight = weights[token, rank]
                for i in range(size):
                    total[i] += weight * term[i]
