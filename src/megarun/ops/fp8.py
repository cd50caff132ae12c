"""The FP8 recipes, in plain PyTorch.

A value x is kept as the E4M3 code nearest to `x * scale`, and stands for `code * factor`, where
`factor` is `1 / scale`. The recipes differ in which values share a scale, and where it comes from.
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
