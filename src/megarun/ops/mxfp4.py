"""Experts that were released in MXFP4 go back into 4 bits, and lose nothing.

They are stored as `integers.py` stores int4, but codes 5, 6 and 7 stand for 6, 8 and 12. The values
alone decide, so an update or a split across a block simply keeps 16 bits.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from megarun.ops.integers import BLOCK
from megarun.tensors import LazyTensor

_CODES = torch.tensor([0, 1, 2, 3, 4, -1, 5, -1, 6, -1, -1, -1, 7], dtype=torch.int8)  # by value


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
