"""Several residual streams, side by side in a row: how a sublayer reads and writes them."""

import triton
import triton.language as tl
from torch import Tensor

from megarun.ops.cuda.elementwise import WIDTH, Pointer, Scalar, sigmoid, take_turn
from megarun.ops.cuda.launcher import CudaLauncher
from megarun.ops.types import Sinkhorn


@triton.jit
def _dot(left: Pointer, right: Pointer, count: tl.constexpr) -> Scalar:
    sums = tl.zeros((WIDTH,), tl.float32)
    for start in range(0, count, WIDTH):
        at = start + tl.arange(0, WIDTH)
        sums += tl.load(left + at, at < count, 0.0) * tl.load(right + at, at < count, 0.0)
    return tl.sum(sums)


@triton.jit
def stream_weights(
    out: Pointer,  # [tokens, num_logits]
    streams: Pointer,  # [tokens, width]
    logits: Pointer,
    scales: Pointer,
    bias: Pointer,
    width: tl.constexpr,
    num_logits: tl.constexpr,
    count: tl.constexpr,
    num_iterations: tl.constexpr,
    epsilon: tl.constexpr,
    norm_epsilon: tl.constexpr,
    is_inside_root: tl.constexpr,
) -> None:
    """Each program takes a token."""
    take_turn()
    token = tl.program_id(0).to(tl.int64)
    square = _dot(streams + token * width, streams + token * width, width) / width
    size = (
        tl.sqrt_rn(square + norm_epsilon) if is_inside_root else tl.sqrt_rn(square) + norm_epsilon
    )
    own, target = logits + token * num_logits, out + token * num_logits
    at = tl.arange(0, triton.next_power_of_2(count))
    exists = at < count
    read = tl.load(own + at, exists, 0.0) / size * tl.load(scales) + tl.load(bias + at, exists, 0.0)
    tl.store(target + at, sigmoid(read) + epsilon, exists)
    if num_logits > count:
        write = tl.load(own + count + at, exists, 0.0) / size * tl.load(scales + 1)
        write += tl.load(bias + count + at, exists, 0.0)
        tl.store(target + count + at, 2 * sigmoid(write), exists)

        places, live = (2 + at[:, None]) * count + at[None, :], exists[:, None] & exists[None, :]
        carry = tl.load(own + places, live, 0.0) / size * tl.load(scales + 2)
        carry = tl.where(exists[None, :], carry + tl.load(bias + places, live, 0.0), float("-inf"))
        carry = tl.exp(carry - tl.max(carry, 1)[:, None])
        carry = tl.where(live, carry / tl.sum(carry, 1)[:, None] + epsilon, 0.0)
        carry /= tl.sum(carry, 0)[None, :] + epsilon
        for _ in range(num_iterations - 1):
            carry /= tl.sum(carry, 1)[:, None] + epsilon
            carry /= tl.sum(carry, 0)[None, :] + epsilon
        tl.store(target + places, carry, live)


@triton.jit
def read_streams(
    out: Pointer,
    streams: Pointer,
    weights: Pointer,
    stride: tl.constexpr,
    size: tl.constexpr,
    count: tl.constexpr,
) -> None:
    """Program (token, run of columns)."""
    take_turn()
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros((WIDTH,), tl.float32)
    for stream in tl.static_range(count):
        values = tl.load(streams + (token * count + stream) * size + columns, columns < size, 0.0)
        total += values * tl.load(weights + token * stride + stream)
    tl.store(out + token * size + columns, total, columns < size)


@triton.jit
def write_streams(
    streams: Pointer,
    update: Pointer,
    weights: Pointer,
    stride: tl.constexpr,
    size: tl.constexpr,
    count: tl.constexpr,
    carries: tl.constexpr,
) -> None:
    """Program (token, run of columns)."""
    take_turn()
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    targets, inside = tl.arange(0, triton.next_power_of_2(count))[:, None], columns < size
    row, own = streams + token * count * size + columns, weights + token * stride + targets
    live = (targets < count) & inside
    if carries:
        total = tl.zeros(live.shape, tl.float32)
        for source in tl.static_range(count):
            factors = tl.load(own + (1 + source) * count, targets < count, 0.0)
            total += factors * tl.load(row + source * size, inside, 0.0)
        tl.debug_barrier()  # every stream is read before any is overwritten
    else:
        total = tl.load(row + targets * size, live, 0.0)
    added = tl.load(update + token * size + columns, inside, 0.0).to(tl.float32)
    tl.store(row + targets * size, total + tl.load(own, targets < count, 0.0) * added, live)


@triton.jit
def match_streams(out: Pointer, streams: Pointer, keys: Pointer, size: tl.constexpr) -> None:
    """Each program takes one stream of one token."""
    take_turn()
    index = tl.program_id(0).to(tl.int64)
    score = _dot(streams + index * size, keys + index * size, size) / size**0.5
    root = tl.sqrt_rn(tl.maximum(tl.abs(score), 1e-6))
    tl.store(out + index, tl.where(score > 0, root, tl.where(score < 0, -root, score)))


class CudaStreams(CudaLauncher):
    def stream_weights(self, streams: Tensor, logits: Tensor, sinkhorn: Sinkhorn) -> Tensor:
        out = logits.new_empty(logits.shape)
        self.launch(
            stream_weights,
            (len(streams),),
            *(out, streams, logits, sinkhorn.scales, sinkhorn.bias),
            *(streams.shape[1], logits.shape[1], sinkhorn.num_streams, sinkhorn.num_iterations),
            *(sinkhorn.epsilon, sinkhorn.norm_epsilon, sinkhorn.is_inside_root),
        )
        return out

    def read_streams(self, streams: Tensor, weights: Tensor) -> Tensor:
        count = weights.shape[1]
        out = streams.new_empty(len(streams), size := streams.shape[1] // count)
        grid = len(streams), triton.cdiv(size, WIDTH.value)
        self.launch(read_streams, grid, out, streams, weights[:1], weights.stride(0), size, count)
        return out

    def write_streams(self, streams: Tensor, update: Tensor, weights: Tensor) -> None:
        size = update.shape[1]
        count = streams.shape[1] // size
        self.launch(
            write_streams,
            (len(streams), triton.cdiv(size, WIDTH.value)),
            *(streams, update, weights[:1], weights.stride(0)),
            *(size, count, weights.shape[1] > count),
        )

    def match_streams(self, streams: Tensor, keys: Tensor, num_streams: int) -> Tensor:
        out = streams.new_empty(len(streams), num_streams)
        size = streams.shape[1] // num_streams
        self.launch(match_streams, (out.numel(),), out, streams, keys, size)
        return out
