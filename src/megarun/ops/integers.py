"""Weights rounded to 8 or 4 bits, in plain PyTorch.

Each run of `BLOCK` inputs has a bf16 scale, so `code * scale` is exact in fp32. A model then
computes just what it would with those products as its weights.
"""

import torch
from torch import Tensor
from torch.nn import functional

BLOCK = 32
BITS = {torch.int8: 8, torch.int4: 4}  # type: ignore[attr-defined]
# Which code a block's largest weight might take, as shares of the most negative one.
_REACHES = {8: (127 / 128,), 4: (0.875, 0.94, 1.0, 1.06, 1.13)}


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
