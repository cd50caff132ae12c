"""Memory for packed weights."""

import math

import numpy as np
import torch
from torch import Tensor

from megarun.tensors import Shape

_REGION_BYTES = 1 << 28
_CACHE_LINE_BYTES = 64


class WeightArena:
    """Cuts tensors from a few large regions, which are backed by memory only once written.

    NumPy asks the system for huge pages when an array is large, and decoding, which reads every
    weight once a token, would otherwise wait on a page-table walk every 4 KB.
    """

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def zeros(self, shape: Shape, dtype: torch.dtype) -> Tensor:
        num_bytes = math.prod(shape) * dtype.itemsize
        if len(self._free) < num_bytes + _CACHE_LINE_BYTES:
            self._free = np.zeros(max(_REGION_BYTES, num_bytes + _CACHE_LINE_BYTES), np.uint8)
        start = -self._free.ctypes.data % _CACHE_LINE_BYTES
        taken, self._free = self._free[start : start + num_bytes], self._free[start + num_bytes :]
        return torch.from_numpy(taken).view(dtype).view(shape)
