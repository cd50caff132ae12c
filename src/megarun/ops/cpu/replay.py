"""Repeats a step's kernel calls without the Python that made them, as CUDA graphs do on a GPU.

Weights stream through the caches and push the interpreter out, so in decoding even a few lines
around each call cost a quarter of the step.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.overrides import TorchFunctionMode

Work = Callable[[], Tensor]
_Call = tuple[Callable[..., None], list[Any]]

# With more tokens the kernels take nearly all the time, and a recording holds every activation.
_MAX_TOKENS = 32
_ONLY_LOOKING = {"__get__", "__len__", "is_contiguous", "numpy"}


class _TorchWatch(TorchFunctionMode):
    """Notices whether PyTorch computes anything, which a recording would miss."""

    has_computed = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_computed |= func.__name__ not in _ONLY_LOOKING
        return func(*args, **(kwargs or {}))


class _Recording:
    def __init__(self, calls: list[_Call], inputs: Sequence[Tensor], result: Tensor) -> None:
        self.num_tokens = len(inputs[0])
        self._calls, self._result = calls, result
        indices = {tensor.data_ptr(): index for index, tensor in enumerate(inputs)}
        self._uses_of_inputs = [
            (args, place, indices[arg.ctypes.data])
            for _, args in calls
            for place, arg in enumerate(args)
            if isinstance(arg, np.ndarray) and arg.ctypes.data in indices
        ]

    def replay(self, inputs: Sequence[Tensor]) -> Tensor:
        arrays = [tensor.numpy() for tensor in inputs]
        for args, place, index in self._uses_of_inputs:
            args[place] = arrays[index]
        for kernel, args in self._calls:
            kernel(*args)
        return self._result


class Replayer:
    """Records a step once its size recurs. Experts and collectives use PyTorch, so never are."""

    def __init__(self) -> None:
        self._calls: list[_Call] | None = None
        self._owner: object = None
        self._recording: _Recording | None = None
        self._can_record, self._last_num_tokens = True, 0

    def call(self, kernel: Callable[..., None], *args: Any) -> None:
        kernel(*args)
        if self._calls is not None:
            self._calls.append((kernel, list(args)))

    def run(self, owner: object, inputs: Sequence[Tensor], work: Work) -> Tensor:
        if owner is not self._owner:
            self._owner, self._recording, self._can_record = owner, None, True
        num_tokens = len(inputs[0])
        recurs, self._last_num_tokens = num_tokens == self._last_num_tokens, num_tokens
        if self._recording and self._recording.num_tokens == num_tokens:
            return self._recording.replay(inputs)
        if recurs and self._can_record and num_tokens <= _MAX_TOKENS:
            return self._record(inputs, work)
        return work()

    def _record(self, inputs: Sequence[Tensor], work: Work) -> Tensor:
        calls: list[_Call] = []
        self._calls, self._recording, watch = calls, None, _TorchWatch()
        try:
            with watch:
                result = work()
        finally:
            self._calls = None
        self._can_record = not watch.has_computed
        if self._can_record:
            self._recording = _Recording(calls, inputs, result)
        return result
