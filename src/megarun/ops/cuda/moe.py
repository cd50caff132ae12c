"""Choosing experts, grouping tokens by them, and summing their outputs or the ranks'."""

import triton
import triton.language as tl

from megarun.ops.cuda.elementwise import Block, Pointer, Scalar, sigmoid, softplus, take_turn

COMBINE_WIDTH = tl.constexpr(1024)


@triton.jit
def _first_best(merit: Block, is_open: Block) -> Scalar:
    """The first open index of the largest merit. It is in range even if the merits are NaN."""
    indices = tl.arange(0, merit.shape[0])
    best = tl.max(tl.where(is_open, merit, float("-inf")))
    return tl.min(tl.where(is_open & ~(merit < best), indices, merit.shape[0]))


@triton.jit
def _in_best_groups(
    merit: Block,
    num_experts: tl.constexpr,
    num_groups: tl.constexpr,
    top_groups: tl.constexpr,
    group_score_size: tl.constexpr,
) -> Block:
    experts = tl.arange(0, merit.shape[0])
    groups = experts // (num_experts // num_groups)
    group_merit = tl.zeros_like(merit)
    for group in range(num_groups):
        is_open = groups == group
        for _ in range(group_score_size):
            is_best = experts == _first_best(merit, is_open)
            group_merit += tl.where(groups == group, tl.sum(tl.where(is_best, merit, 0.0)), 0.0)
            is_open &= ~is_best
    is_kept = experts < 0
    for _ in range(top_groups):
        best = _first_best(group_merit, (experts < num_experts) & ~is_kept)
        is_kept |= groups == best // (num_experts // num_groups)
    return is_kept


@triton.jit
def _scores(logits: Block, use_sigmoid: tl.constexpr, sqrt_softplus: tl.constexpr) -> Block:
    if sqrt_softplus:
        scores = tl.sqrt_rn(softplus(logits))
    elif use_sigmoid:
        scores = sigmoid(logits)
    else:
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    return scores


@triton.jit
def weigh_experts(
    weights: Pointer,  # [tokens, top_k]
    chosen: Pointer,  # [tokens, top_k]
    logits: Pointer,  # [tokens, experts]
    num_experts: tl.constexpr,
    top_k: tl.constexpr,
    use_sigmoid: tl.constexpr,
    sqrt_softplus: tl.constexpr,
    renormalize: tl.constexpr,
    scale: tl.constexpr,
) -> None:
    take_turn()
    token, experts = tl.program_id(0), tl.arange(0, triton.next_power_of_2(num_experts))
    values = tl.load(logits + token * num_experts + experts, experts < num_experts, float("-inf"))
    ranks = tl.arange(0, triton.next_power_of_2(top_k))
    is_chosen = tl.load(chosen + token * top_k + ranks, ranks < top_k, -1)[:, None] == experts
    scores = tl.sum(tl.where(is_chosen, _scores(values, use_sigmoid, sqrt_softplus), 0.0), 1)
    if renormalize:
        scores /= tl.sum(scores) + 1e-20
    tl.store(weights + token * top_k + ranks, scores * scale, ranks < top_k)


@triton.jit
def route(
    chosen: Pointer,  # [tokens, top_k]
    weights: Pointer,  # [tokens, top_k]
    logits: Pointer,  # [tokens, experts]
    choice_bias: Pointer,  # or None
    tokens: Pointer,  # these three are `sort_by_expert`'s, for a lone token to fill; or None
    bounds: Pointer,
    rows: Pointer,
    first: tl.constexpr,
    num_own: tl.constexpr,
    num_experts: tl.constexpr,
    top_k: tl.constexpr,
    use_sigmoid: tl.constexpr,
    sqrt_softplus: tl.constexpr,
    by_logits: tl.constexpr,
    renormalize: tl.constexpr,
    scale: tl.constexpr,
    num_groups: tl.constexpr,
    top_groups: tl.constexpr,
    group_score_size: tl.constexpr,
) -> None:
    take_turn()
    token, experts = tl.program_id(0), tl.arange(0, triton.next_power_of_2(num_experts))
    is_open = experts < num_experts
    values = tl.load(logits + token * num_experts + experts, mask=is_open, other=float("-inf"))
    scores = _scores(values, use_sigmoid, sqrt_softplus)
    merit = values if by_logits else scores
    if choice_bias is not None:
        merit += tl.load(choice_bias + experts, mask=is_open, other=0.0)
    if top_groups < num_groups:
        is_open = _in_best_groups(merit, num_experts, num_groups, top_groups, group_score_size)

    ranks = tl.full(experts.shape, top_k, tl.int32)
    for rank in range(top_k):
        ranks = tl.where(experts == _first_best(merit, is_open & (ranks == top_k)), rank, ranks)
    is_chosen = ranks < top_k
    if renormalize:
        scores /= tl.sum(tl.where(is_chosen, scores, 0.0)) + 1e-20
    tl.store(chosen + token * top_k + ranks, experts, mask=is_chosen)
    tl.store(weights + token * top_k + ranks, scores * scale, mask=is_chosen)
    # Not a variant of its own, whose sums could take another order.
    if bounds is not None:  # noqa: SIM102
        if tl.num_programs(0) == 1:
            is_own = (experts >= first) & (experts < first + num_own)
            ends = tl.cumsum((is_chosen & is_own).to(tl.int32), 0)
            tl.store(bounds, 0)
            tl.store(bounds + 1 + experts - first, ends, mask=is_own)
            tl.store(rows + ranks, tl.where(is_own, ends - 1, -1), mask=is_chosen)
            tl.store(tokens + ranks, 0, mask=is_chosen)


@triton.jit(do_not_specialize=["num_choices"])
def sort_by_expert(
    tokens: Pointer,
    bounds: Pointer,
    rows: Pointer,
    chosen: Pointer,
    num_choices: Scalar,
    first: tl.constexpr,
    num_own: tl.constexpr,
    top_k: tl.constexpr,
) -> None:
    """A program for each of this rank's experts, and a last one for all the others."""
    take_turn()
    expert, lanes = tl.program_id(0), tl.arange(0, COMBINE_WIDTH)
    row = 0 * expert
    for placing in tl.static_range(2):  # first it counts the rows before its own
        if placing:
            tl.store(bounds + expert, row)
        for start in range(0, num_choices, COMBINE_WIDTH):
            at = start + lanes
            own = tl.load(chosen + at, mask=at < num_choices, other=0) - first
            own = tl.where((own >= 0) & (own < num_own), own, num_own)
            is_counted = own == expert if placing else own < expert
            counted = (is_counted & (at < num_choices)).to(tl.int32)
            if placing:
                places = row + tl.cumsum(counted, 0) - 1
                tl.store(tokens + places, at // top_k, mask=counted > 0)
                tl.store(rows + at, tl.where(expert < num_own, places, -1), mask=counted > 0)
            row += tl.sum(counted)


@triton.jit(do_not_specialize=["size"])
def add_in_order(out: Pointer, parts: Pointer, size: Scalar, num_parts: tl.constexpr) -> None:
    take_turn()
    at = tl.program_id(0).to(tl.int64) * COMBINE_WIDTH + tl.arange(0, COMBINE_WIDTH)
    total = tl.load(parts + at, mask=at < size, other=0.0).to(tl.float32)
    for part in tl.static_range(1, num_parts):
        term = tl.load(parts + at + part * size.to(tl.int64), mask=at < size, other=0.0)
        total += term.to(tl.float32)
    tl.store(out + at, total, mask=at < size)


@triton.jit
def combine(
    out: Pointer,  # [tokens, size]
    outputs: Pointer,
    rows: Pointer,
    weights: Pointer,
    size: tl.constexpr,
    top_k: tl.constexpr,
) -> None:
    take_turn()
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COMBINE_WIDTH + tl.arange(0, COMBINE_WIDTH)
    total = tl.zeros((COMBINE_WIDTH,), tl.float32)
    for rank in tl.static_range(top_k):
        row = tl.load(rows + token * top_k + rank).to(tl.int64)
        term = tl.load(
            outputs + row * size + columns, mask=columns < tl.where(row >= 0, size, 0), other=0.0
        )
        total += term.to(tl.float32) * tl.load(weights + token * top_k + rank)
    tl.store(out + token * size + columns, total, mask=columns < size)
