"""PyTorch's own kernels, for a GPU that the tuned ones do not run on."""

from torch import Tensor
from torch.nn import functional

from megarun.ops.reference import ReferenceOps
from megarun.ops.types import AttentionSpec


class PlainOps(ReferenceOps):
    """The reference, without its widening of every weight. Last bits depend on the batch."""

    records_steps = False

    def multiply(self, x: Tensor, weight: Tensor) -> Tensor:
        return functional.linear(x, weight.to(x.dtype)).float()

    def tile_tokens(self, spec: AttentionSpec) -> int:
        return 128
