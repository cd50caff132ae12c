"""Number formats below 16 bits, in plain PyTorch: FP8 recipes, int8, int4 and MXFP4.

In FP8, a value x is kept as the E4M3 code nearest to `x * scale`. It stands for `code * factor`,
where `factor` is `1 / scale`. The recipes differ in which values share a scale, and in its source.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from megarun.ops.types import Fp8, Recipe, Scaling
from megarun.tensors import LazyTensor

E4M3 = torch.float8_e4m3fn
LARGEST = 448.0
MX_BLOCK = 32

BLOCK = 32
INT4: torch.dtype = torch.int4  # type: ignore[attr-defined]
BITS = {torch.int8: 8, INT4: 4}
# Which code a block's largest weight might take, as shares of the most negative one.
_REACHES = {8: (127 / 128,), 4: (0.875, 0.94, 1.0, 1.06, 1.13)}

_CODES = torch.tensor([0, 1, 2, 3, 4, -1, 5, -1, 6, -1, -1, -1, 7], dtype=torch.int8)  # by value


def block_size(recipe: Recipe, depth: int) -> int:
    """How many consecutive values of a row share a factor."""
    return MX_BLOCK if recipe == Recipe.MXFP8 else depth


def quantize(x: Tensor, recipe: Recipe, basis: Tensor | None) -> tuple[Tensor, Tensor]:
    """Codes shaped like `x`, and fp32 factors [rows, blocks]. `basis` is that of `input_basis`."""
    depth = x.shape[1]
    size = block_size(recipe, depth)
    blocks = functional.pad(x.float(), (0, -depth % size)).view(len(x), -1, size)
    largest = blocks.abs().amax(dim=2)
    source = largest if basis is None else basis[:, None].expand_as(largest)
    if recipe == Recipe.DELAYED:
        scales = source
    elif recipe == Recipe.MXFP8:
        scales = (source.double() / LARGEST).log2().ceil().clamp(-126, 126).neg().exp2().float()
    else:
        scales = torch.full_like(source, LARGEST).div(source).clamp(max=torch.finfo().max)
        scales = scales.where((source > 0) & source.isfinite(), 1)
    codes = (blocks * scales[..., None]).clamp(-LARGEST, LARGEST).to(E4M3)
    # The clamp would hide an overflow, so the factor carries it.
    factors = scales.reciprocal().where(largest.isfinite(), torch.nan)
    return codes.flatten(1)[:, :depth], factors


def dequantize(codes: Tensor, factors: Tensor, recipe: Recipe) -> Tensor:
    depth = codes.shape[1]
    return codes.float() * factors.repeat_interleave(block_size(recipe, depth), dim=1)[:, :depth]


def quantize_weights(
    weights: Sequence[LazyTensor], fp8: Fp8, device: torch.device
) -> tuple[Tensor, Scaling]:
    """Codes [groups, rows, inputs], made a slab at a time."""
    num_rows, depth = weights[0].shape
    num_blocks = -(-depth // block_size(fp8.recipe, depth))
    codes = torch.empty(len(weights), num_rows, depth, dtype=E4M3, device=device)
    factors = torch.empty(len(weights), num_rows, num_blocks, device=device)
    saved = torch.tensor(fp8.saved_scales, dtype=torch.float32, device=device).view(-1, 2)
    for group, weight in enumerate(weights):
        basis = None
        if fp8.recipe == Recipe.DELAYED:
            basis = saved[group, 1:]
        elif fp8.recipe == Recipe.TENSORWISE:
            tops = [rows.to(device).abs().max() for _, rows in weight.slabs()]
            basis = torch.stack(tops).max().float()[None]
        for start, rows in weight.slabs():
            at = group, slice(start, start + len(rows))
            codes[at], factors[at] = quantize(rows.to(device), fp8.recipe, basis)
    return codes, Scaling(fp8.recipe, factors, saved[:, 0].contiguous())


def input_basis(x: Tensor, scaling: Scaling, bounds: Tensor | None) -> Tensor | None:
    """What each row's scale comes from, where that is not the row itself: fp32 [rows].

    For `delayed` it is the saved scale, and for `tensorwise` the largest size in the row's group.
    """
    if scaling.recipe not in (Recipe.DELAYED, Recipe.TENSORWISE):
        return None
    is_saved = scaling.recipe == Recipe.DELAYED
    if bounds is None:
        shared = scaling.input_scales if is_saved else _largest(x.view(1, -1))
        return shared.expand(len(x))
    rows = torch.arange(len(x), dtype=bounds.dtype, device=x.device)
    # Rows before and after the bounds are groups of their own, so they change no other's scale.
    groups = torch.searchsorted(bounds, rows, right=True)
    if is_saved:
        return functional.pad(scaling.input_scales, (1, 1), value=1)[groups]
    tops = torch.zeros(len(bounds) + 1, device=x.device)
    return tops.scatter_reduce_(0, groups, _largest(x), "amax")[groups]


def _largest(x: Tensor) -> Tensor:
    largest: Tensor = torch.linalg.vector_norm(x, torch.inf, dim=1, dtype=torch.float32)
    return largest


# Weights rounded to 8 or 4 bits, in plain PyTorch.
# Each run of `BLOCK` inputs has a bf16 scale, so `code * scale` is exact in fp32. A model then
# computes just what it would with those products as its weights.


def bytes_a_weight(dtype: torch.dtype) -> float:
    """With its share of a scale."""
    return BITS[dtype] / 8 + 2 / BLOCK


def round_rows(rows: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """int8 codes [rows, blocks, BLOCK], padded with zeros, and bf16 scales [rows, blocks]."""
    blocks = functional.pad(rows.float(), (0, -rows.shape[1] % BLOCK)).view(len(rows), -1, BLOCK)
    low, high = blocks.aminmax(dim=2, keepdim=True)
    largest, limit = torch.where(-low > high, low, high), 1 << (bits - 1)

    def codes_for(scales: Tensor) -> Tensor:
        return (blocks / scales).nan_to_num_(0).round_().clamp_(-limit, limit - 1)

    choices = [(largest / (-limit * reach)).bfloat16() for reach in _REACHES[bits]]
    scales = choices[0]
    if len(choices) > 1:
        errors = [codes_for(each).mul_(each).sub_(blocks).square_().sum(2) for each in choices]
        scales = torch.cat(choices, dim=2).gather(2, torch.stack(errors, 2).argmin(2, keepdim=True))
    return codes_for(scales).to(torch.int8), scales[..., 0]


def rounded(rows: Tensor, bits: int) -> Tensor:
    """What the codes stand for, in fp32."""
    codes, scales = round_rows(rows, bits)
    return (codes * scales[..., None].float()).flatten(1)[:, : rows.shape[1]]


# Experts that were released in MXFP4 go back into 4 bits, and lose nothing.
# They are stored as int4 is, but codes 5, 6 and 7 stand for 6, 8 and 12. The values
# alone decide, so an update or a split across a block simply keeps 16 bits.


class InexactError(Exception):
    """Some value is not MXFP4's."""


def seems_to_hold(weights: Sequence[LazyTensor]) -> bool:
    """By one row. Packing checks the rest."""
    if len(weights) < 2 or weights[0].shape[1] % BLOCK:
        return False
    try:
        return bool(exact_codes(weights[0].narrow(0, 0, 1).read())[0].any())
    except InexactError:
        return False


def exact_codes(rows: Tensor) -> tuple[Tensor, Tensor]:
    """int8 codes [rows, blocks, BLOCK] and bf16 scales [rows, blocks]."""
    blocks = rows.float().reshape(len(rows), -1, BLOCK)
    sizes = blocks.abs()
    # The power of two that brings a block's largest value to 8 or 12, if it is MXFP4's.
    exponents = torch.frexp(sizes.amax(2, keepdim=True)).exponent - 4
    scales = torch.ldexp(torch.ones_like(blocks[..., :1]), exponents.clamp(min=-126))
    whole = sizes.div_(scales).nan_to_num(0).clamp_(max=12).int()
    codes = _CODES.to(rows.device)[whole]
    if (whole != sizes).any() or codes.min() < 0:
        raise InexactError
    return codes.where(blocks >= 0, -codes), scales[..., 0].bfloat16()
