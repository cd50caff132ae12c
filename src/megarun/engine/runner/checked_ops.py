"""Runs the reference beside a rank's tuned kernels, on the inputs that real steps give them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megarun.errors import EngineError, summarize
from megarun.ops.interface import Ops
from megarun.ops.reference import ReferenceOps
from megarun.ops.types import PackedLinear

# Each sums or chooses. The others only move values, or are checked through these.
_COMPARED = (
    *("linear", "norm", "norm_heads", "attend", "gate", "glu", "convolve", "scan", "route"),
    *("combine", "log_sum_exp", "penalize", "filter_logits", "add_noise", "argmax"),
    *("linear_of_rows", "norm_and_attend", "route_and_sort"),
)
_MOST_ROWS = 1024  # of a matrix, since the reference widens it
_TOLERANCE = 0.05  # of the largest value. It is for faults, and rounding stays far below it.


class SelfCheckError(EngineError):
    """The kernels gave a wrong answer."""


class CheckedOps:
    """Stands in for `tuned`, and checks each kernel's first call at each shape.

    For a recurrent kernel, that call starts from zeros.
    """

    records_steps = False  # comparing makes the host wait, which a recording may not

    def __init__(self, ops: Ops) -> None:
        self.tuned, self.failures = ops, list[str]()
        self._reference, self._seen = ReferenceOps(ops.device, ops.dtype), set[str]()
        self._reference.block_size = ops.block_size

    def __getattr__(self, name: str) -> Any:
        tuned = getattr(self.tuned, name)
        return partial(self._call, name, tuned) if name in _COMPARED else tuned

    def raise_failures(self) -> None:
        if names := dict.fromkeys(self.failures):
            raise SelfCheckError(f"{summarize(names)} differs from the reference")

    def _call(self, name: str, tuned: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        shapes = [arg.weight.shape if isinstance(arg, PackedLinear) else None for arg in args]
        key = repr((name, args[0].shape[1:], shapes))
        if key in self._seen or any(_is_packed(arg) for arg in args):
            return tuned(*args, **keywords)
        self._seen.add(key)
        if name == "linear":
            return self._compare_matmul(tuned(*args, **keywords), *args, **keywords)
        if name == "linear_of_rows":
            return self._compare_matmul(tuned(*args), args[0][args[1]], *args[2:])
        copies, keyword_copies = list(map(_copy, args)), {k: _copy(v) for k, v in keywords.items()}
        expected = getattr(self._reference, name)(*copies, **keyword_copies)
        actual = tuned(*args, **keywords)
        if actual is None:  # it works in place
            self._compare(name, args[0], copies[0])
        else:
            self._compare(name, *(_first(each) for each in (actual, expected)))
        return actual

    def _compare_matmul(
        self,
        actual: Tensor,
        x: Tensor,
        matrices: PackedLinear,
        bounds: Tensor | None = None,
        addend: Tensor | None = None,
    ) -> Tensor:
        def cut(values: Tensor | None) -> Any:
            return None if values is None else values[:, :_MOST_ROWS]

        scaling = matrices.scaling
        first_rows = replace(
            matrices,
            weight=cut(matrices.weight),
            bias=cut(matrices.bias),
            num_rows=min(matrices.num_rows, _MOST_ROWS),
            scaling=scaling and scaling._replace(factors=cut(scaling.factors)),
        )
        expected = self._reference.linear(x, first_rows, bounds, cut(addend))
        rows = slice(None) if bounds is None else slice(int(bounds[0]), int(bounds[-1]))
        self._compare("linear", actual[rows, : expected.shape[1]], expected[rows])
        return actual

    def _compare(self, name: str, actual: Tensor, expected: Tensor) -> None:
        largest = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
        allowed = _TOLERANCE * largest if expected.is_floating_point() else 0
        is_close = torch.isclose(actual.float(), expected.float(), 0, allowed, equal_nan=True)
        # Rounding can move a filter's edge by a token.
        if (~is_close).sum() > (len(actual) if name == "filter_logits" else 0):
            self.failures.append(name)


def _is_packed(value: object) -> bool:
    """In a form that the reference does not read."""
    return isinstance(value, PackedLinear) and type(value) is not PackedLinear


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _first(result: Tensor | tuple[Tensor, ...]) -> Tensor:
    return result[0] if isinstance(result, tuple) else result
