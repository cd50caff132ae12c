"""Log-sum-exp, penalties, filters and noise, on rows of logits that are read `width` at a time."""

import triton
import triton.language as tl

from megarun.ops.cuda.elementwise import Block, Pointer, Scalar, take_turn


@triton.jit
def _load(row: Pointer, start: Scalar, size: Scalar, width: tl.constexpr) -> Block:
    ids = start + tl.arange(0, width)
    return tl.load(row + ids, mask=ids < size, other=float("-inf"))


@triton.jit
def _store(row: Pointer, start: Scalar, values: Block, size: tl.constexpr) -> None:
    ids = start + tl.arange(0, values.shape[0])
    tl.store(row + ids, values, mask=ids < size)


@triton.jit
def _max_by_lane(row: Pointer, size: tl.constexpr, width: tl.constexpr) -> Block:
    tops = tl.full((width,), float("-inf"), tl.float32)
    for start in range(0, size, width):
        tops = tl.maximum(tops, _load(row, start, size, width))
    return tops


@triton.jit
def _max_of(row: Pointer, size: tl.constexpr, width: tl.constexpr) -> Scalar:
    return tl.max(_max_by_lane(row, size, width))


@triton.jit
def log_sum_exp(out: Pointer, logits: Pointer, size: tl.constexpr, width: tl.constexpr) -> None:
    take_turn()
    row = logits + tl.program_id(0).to(tl.int64) * size
    top, totals = _max_of(row, size, width), tl.zeros((width,), tl.float32)
    for start in range(0, size, width):
        totals += tl.exp(_load(row, start, size, width) - top)
    tl.store(out + tl.program_id(0), top + tl.log(tl.sum(totals)))


@triton.jit
def _penalized(x: Block, marks: Block, biases: Block, amounts: Pointer) -> Block:
    """A mark is twice the token's count in the answer, plus 1 if it is a repeat."""
    counts = (marks >> 1).to(tl.float64)
    shifts = tl.where(marks > 1, -tl.load(amounts + 2) - counts * tl.load(amounts + 3), 0.0)
    divisors = tl.where(x > 0, tl.load(amounts), tl.load(amounts + 1)).to(tl.float32)
    return tl.where((marks & 1) != 0, tl.div_rn(x, divisors), x) + (shifts + biases).to(tl.float32)


@triton.jit(do_not_specialize=["table_length"])
def penalize(
    logits: Pointer,
    all_marks: Pointer,  # zeros, [rows of the penalties, size]
    token_ids: Pointer,
    tables: Pointer,
    all_integers: Pointer,
    all_amounts: Pointer,
    bias_ids: Pointer,
    biases: Pointer,
    block_length: tl.constexpr,
    table_length: Scalar,
    size: tl.constexpr,
) -> None:
    take_turn()
    index, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, 1024)
    integers, amounts = all_integers + 9 * index, all_amounts + 4 * index
    row, marks = logits + tl.load(integers).to(tl.int64) * size, all_marks + index * size
    table = tables + tl.load(integers + 1).to(tl.int64) * table_length
    first_repeat, first_new = tl.load(integers + 2), tl.load(integers + 3)
    end = tl.load(integers + 4)
    for start in range(0, end, 1024):
        at = start + lanes
        blocks = tl.load(table + at // block_length, mask=at < end, other=0).to(tl.int64)
        ids = tl.load(token_ids + blocks * block_length + at % block_length, mask=at < end, other=0)
        tl.atomic_or(marks + ids, 1, mask=(at >= first_repeat) & (at < end))
        tl.atomic_add(marks + ids, 2, mask=(at >= first_new) & (at < end))
    tl.debug_barrier()
    end_bias = tl.load(integers + 6)
    for start in range(tl.load(integers + 5), end_bias, 1024):
        is_real = start + lanes < end_bias
        ids = tl.load(bias_ids + start + lanes, mask=is_real, other=0)
        bias = tl.load(biases + start + lanes, mask=is_real, other=0.0)
        own = tl.atomic_xchg(marks + ids, 0, mask=is_real)  # so that the last pass leaves them
        tl.store(row + ids, _penalized(tl.load(row + ids), own, bias, amounts), mask=is_real)
    tl.debug_barrier()
    for start in range(0, size, 1024):
        ids = start + lanes
        own = tl.load(marks + ids, mask=ids < size, other=0, volatile=True)
        x = tl.load(row + ids, mask=own != 0, other=0.0)
        tl.store(row + ids, _penalized(x, own, 0.0, amounts), mask=own != 0)
    tl.debug_barrier()
    last_block = tl.load(table + (end - 1) // block_length).to(tl.int64)
    last = tl.load(token_ids + last_block * block_length + (end - 1) % block_length)
    if last == tl.load(integers + 7):
        banned = row + tl.load(integers + 8)
        tl.store(banned, tl.load(banned) - float("inf"))


@triton.jit
def mask_logits(
    logits: Pointer, rows: Pointer, bits: Pointer, size: tl.constexpr, width: tl.constexpr
) -> None:
    """Program (masked row, run of `width` logits)."""
    take_turn()
    index, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * width
    row, ids = logits + tl.load(rows + index).to(tl.int64) * size, start + tl.arange(0, width)
    byte = tl.load(bits + index * ((size + 7) // 8) + ids // 8, mask=ids < size, other=0)
    shifts = tl.where((byte.to(tl.int32) >> (ids % 8)) & 1 != 0, 0.0, float("-inf"))
    _store(row, start, _load(row, start, size, width) + shifts, size)


@triton.jit
def _rank(x: Block) -> Block:
    """An integer that orders floats as their values do."""
    bits = tl.where(x == 0, 0.0, x).to(tl.int32, bitcast=True)  # -0 is 0
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _mass(x: Block, top: Scalar) -> Block:
    """Integers, so that their sums are exact."""
    return (tl.exp(x - top) * 1099511627776.0).to(tl.int64)


@triton.jit
def _gather_from(
    row: Pointer, kept: Pointer, rank: Scalar, size: tl.constexpr, width: tl.constexpr
) -> Scalar:
    """Copies the logits of at least that rank, but for -inf, to `kept`. Returns how many."""
    count = 0
    tl.debug_barrier()
    for start in range(0, size, width):
        x = _load(row, start, size, width)
        is_kept = ((_rank(x) >= rank) & (x != float("-inf"))).to(tl.int32)
        tl.store(kept + count + tl.cumsum(is_kept, 0) - 1, x, mask=is_kept > 0)
        count += tl.sum(is_kept)
    tl.debug_barrier()
    return count


@triton.jit
def _weight_above(
    row: Pointer,
    size: Scalar,
    rank: Scalar,
    top: Scalar,
    by_mass: tl.constexpr,
    width: tl.constexpr,
) -> Scalar:
    totals = tl.zeros((width,), tl.int64)
    for start in range(0, size, width):
        x = _load(row, start, size, width)
        totals += tl.where(_rank(x) > rank, _mass(x, top) if by_mass else x != float("-inf"), 0)
    return tl.sum(totals)


@triton.jit
def _find_edge(
    row: Pointer,
    size: Scalar,
    limit: Scalar,
    top: Scalar,
    by_mass: tl.constexpr,
    width: tl.constexpr,
) -> Scalar:
    """The lowest rank with at most `limit` weight above it. Bisection needs no sort."""
    low, high = tl.full((), -(2**31), tl.int64), tl.full((), 2**31 - 1, tl.int64)
    for _ in range(32):
        middle = (low + high) >> 1
        fits = _weight_above(row, size, middle.to(tl.int32), top, by_mass, width) <= limit
        low, high = tl.where(fits, low, middle + 1), tl.where(fits, middle, high)
    return high.to(tl.int32)


@triton.jit
def _keep_top_k(
    row: Pointer, kept: Pointer, top_k: Scalar, size: tl.constexpr, width: tl.constexpr
) -> None:
    # The k-th largest of some logits is no more than that of all, and each lane's best come close.
    _store(kept, 0, _max_by_lane(row, size, width), size)
    tl.debug_barrier()
    floor = _find_edge(kept, min(size, width), top_k - 1, 0.0, False, width)
    count = _gather_from(row, kept, floor, size, width)
    edge = _find_edge(kept, count, top_k - 1, 0.0, False, width)
    for start in range(0, size, width):
        x = _load(row, start, size, width)
        _store(row, start, tl.where(_rank(x) < edge, float("-inf"), x), size)


@triton.jit
def _keep_top_p(
    row: Pointer, kept: Pointer, top_p: Scalar, size: tl.constexpr, width: tl.constexpr
) -> None:
    top = _max_of(row, size, width)
    total = _weight_above(row, size, -(2**31), top, True, width)
    limit = (top_p.to(tl.float64) * total.to(tl.float64)).to(tl.int64)
    # Logits below this hold, all together, less than the mass that will be dropped.
    floor = top + tl.log((total - limit).to(tl.float32) / (2.0**40 * size)) - 0.5
    count = _gather_from(row, kept, _rank(floor), size, width)
    edge = _find_edge(kept, count, limit, top, True, width)
    before = _weight_above(kept, count, edge, top, True, width)
    for start in range(0, size, width):
        x = _load(row, start, size, width)
        tied = tl.where(_rank(x) == edge, _mass(x, top), 0)
        is_late = before + tl.cumsum(tied, 0) - tied > limit
        is_dropped = (_rank(x) < edge) | ((_rank(x) == edge) & is_late)
        _store(row, start, tl.where(is_dropped, float("-inf"), x), size)
        before += tl.sum(tied)


@triton.jit(do_not_specialize_on_alignment=["temperatures", "top_ks", "top_ps", "min_ps"])
def filter_logits(
    logits: Pointer,
    scratch: Pointer,  # like `logits`: for the few near the edge, which is then sought among them
    temperatures: Pointer,
    top_ks: Pointer,
    top_ps: Pointer,
    min_ps: Pointer,
    size: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """A barrier follows each pass that writes, as the next may give a logit to another thread."""
    take_turn()
    index = tl.program_id(0)
    row, temperature = logits + index.to(tl.int64) * size, tl.load(temperatures + index)
    if temperature == 0:
        return
    kept = scratch + index.to(tl.int64) * size
    top_k, top_p, min_p = tl.load(top_ks + index), tl.load(top_ps + index), tl.load(min_ps + index)
    if temperature != 1:
        for start in range(0, size, width):
            _store(row, start, tl.div_rn(_load(row, start, size, width), temperature), size)
        tl.debug_barrier()
    if (top_k > 0) & (top_k < size):
        _keep_top_k(row, kept, top_k, size, width)
        tl.debug_barrier()
    if top_p < 1:
        _keep_top_p(row, kept, top_p, size, width)
        tl.debug_barrier()
    if min_p > 0:
        top = _max_of(row, size, width)
        for start in range(0, size, width):
            x = _load(row, start, size, width)
            _store(row, start, tl.where(tl.exp(x - top) < min_p, float("-inf"), x), size)


@triton.jit
def _scramble(bits: Block) -> Block:
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit(do_not_specialize_on_alignment=["keys"])
def add_noise(logits: Pointer, keys: Pointer, size: tl.constexpr, width: tl.constexpr) -> None:
    """Program (row, run of `width` logits)."""
    take_turn()
    index, start = tl.program_id(0), tl.program_id(1) * width
    low = tl.load(keys + 2 * index).to(tl.uint32, bitcast=True)
    high = tl.load(keys + 2 * index + 1).to(tl.uint32, bitcast=True)
    if (low | high) == 0:
        return
    bits = _scramble(_scramble((start + tl.arange(0, width)).to(tl.uint32) ^ low) + high)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # -log(1 - u). A series keeps its precision where u is small, which is where samples are won.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4 + uniform / 5))))
    exponential = tl.where(uniform < 1 / 16, series, -tl.log(1 - uniform))
    row = logits + index.to(tl.int64) * size
    _store(row, start, _load(row, start, size, width) - tl.log(exponential), size)


@triton.jit
def argmax(out: Pointer, logits: Pointer, size: tl.constexpr, width: tl.constexpr) -> None:
    take_turn()
    row = logits + tl.program_id(0).to(tl.int64) * size
    top, firsts = _max_of(row, size, width), tl.full((width,), size, tl.int32)
    for start in range(0, size, width):
        x = _load(row, start, size, width)
        ids = tl.where(x == top, start + tl.arange(0, width), size)
        firsts = tl.minimum(firsts, tl.where(x != x, -1, ids))
    tl.store(out + tl.program_id(0), tl.where(tl.abs(top) < float("inf"), tl.min(firsts), -1))
