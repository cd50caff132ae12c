"""Reading other weights into the memory of something that has been built.

Loading notes which tensors went into each matmul. Building again, with no matrix read, then tells
how to make any one matmul anew, and gives the small tensors. So no sublayer knows of updates.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from megarun.model.weights import Packing, Quantization, Weights
from megarun.ops.types import PackedLinear
from megarun.tensors import Box, Derived, LazyTensor, Shape, common_dtype, in_memory
from megarun.util import ignore_progress

Built = TypeVar("Built")
Tensors = Mapping[str, LazyTensor]


class Product(NamedTuple):
    matrices: PackedLinear
    sources: frozenset[str]  # canonical names


class Refillable(Generic[Built]):
    def __init__(
        self,
        weights: Weights,  # this rank's share
        build: Callable[[Weights], Built],
        shapes: Mapping[str, Shape],  # of the whole tensors
        share: Callable[[Tensors], Tensors],
    ) -> None:
        self.weights = replace(weights, tensors={}, advance=ignore_progress)
        self.shapes, self._build, self._share = shapes, build, share
        self._names = list(weights.tensors)
        self.products: list[Product] = []
        unpacked: set[str] = set()
        being_read = [unpacked]

        def read(name: str, box: Box) -> Tensor:
            being_read[-1].add(name)
            return weights.tensors[name].read_box(box)

        def pack(packing: Packing) -> PackedLinear:
            being_read.append(set())
            self.products.append(Product(packing.read(), frozenset(being_read.pop())))
            return self.products[-1].matrices

        watched = {
            name: Derived(tensor.shape, tensor.dtype, partial(read, name))
            for name, tensor in weights.tensors.items()
        }
        self.built = build(replace(weights, tensors=watched, packer=pack))
        self.small = {name: _copied(weights.tensors[name]) for name in unpacked}

    def packings(self, tensors: Tensors) -> list[Packing]:
        """How each of `matmuls` would be made of these whole tensors."""
        return self._build_again(tensors)[1]

    def replace_small(self, tensors: Tensors) -> None:
        own = self._own(tensors)
        self.small |= {name: _copied(own[name]) for name in self.small.keys() & tensors.keys()}
        for old, new in _paired_tensors(self.built, self._build_again({})[0], set()):
            old.copy_(new)

    def _own(self, tensors: Tensors) -> Tensors:
        absent = {name: Derived(s, torch.float32, _zeros) for name, s in self.shapes.items()}
        shares = self._share({**absent, **tensors})
        return {name: shares[name] for name in self._names}

    def _build_again(self, tensors: Tensors) -> tuple[Built, list[Packing]]:
        packings: list[Packing] = []

        def note(packing: Packing) -> PackedLinear:
            packings.append(packing)
            return self.products[len(packings) - 1].matrices

        packed = {name for product in self.products for name in product.sources}
        kept = {name: t for name, t in self.small.items() if not (name in packed and tensors)}
        own = {**self._own(tensors), **kept}
        return self._build(replace(self.weights, tensors=own, packer=note)), packings


class Refill:
    """One update. A tensor is held only until every matmul that needs it has been packed."""

    def __init__(self, target: Refillable[Any], fp8: Quantization | None) -> None:
        target.weights = replace(target.weights, fp8=fp8)
        self._target = target
        self._held: dict[str, LazyTensor] = {}
        self._small: dict[str, LazyTensor] = {}
        self._packings: dict[torch.dtype, list[Packing]] = {}
        self._awaited = [set(product.sources) for product in target.products]
        self._users: dict[str, set[int]] = defaultdict(set)
        for index, product in enumerate(target.products):
            for name in product.sources:
                self._users[name].add(index)

    def take(self, name: str, tensor: LazyTensor, on_move: Callable[[], None]) -> None:
        """`on_move` is called if part of a matmul has to be given other memory."""
        if name in self._target.small:
            self._small[name] = tensor
        for index in sorted(self._users[name]):
            self._held[name] = tensor
            self._awaited[index].remove(name)
            if not self._awaited[index]:
                self._repack(index, on_move)

    def finish(self) -> None:
        self._target.replace_small(self._small)

    def _repack(self, index: int, on_move: Callable[[], None]) -> None:
        old, sources = self._target.products[index]
        dtype = common_dtype([self._held[n] for n in sources if len(self._held[n].shape) > 1])
        packing = self._packings_of(dtype)[index]
        with packing.weights.ops.packing_briefly():
            new = packing.read()
        if type(old) is not type(new):  # the values can decide the format
            on_move()
            vars(old).clear()
            vars(old).update(vars(new))
            object.__setattr__(old, "__class__", type(new))
        for field, value in vars(new).items():
            if not _overwrite(getattr(old, field), value):
                on_move()
                vars(old)[field] = value
        for name in sources:
            self._users[name].remove(index)
            if not self._users[name]:
                del self._held[name]

    def _packings_of(self, dtype: torch.dtype) -> list[Packing]:
        """A lazy tensor's type is fixed when it is made, and a stream's is known only later."""
        if dtype not in self._packings:
            types = {
                n: dtype if len(s) > 1 else torch.float32 for n, s in self._target.shapes.items()
            }
            coming = {
                name: Derived(
                    shape, types[name], partial(_read_held, self._held, name, types[name])
                )
                for name, shape in self._target.shapes.items()
            }
            self._packings[dtype] = self._target.packings(coming)
        return self._packings[dtype]


def tensors_of(value: object) -> Iterator[Tensor]:
    """All that some `PackedLinear` hold, whatever their format."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, PackedLinear | tuple):
        for part in value if isinstance(value, tuple) else vars(value).values():
            yield from tensors_of(part)


def _overwrite(old: Any, new: Any) -> bool:
    """False if it does not fit: a packed form's size can depend on the values."""
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        if fits := (old.shape, old.dtype) == (new.shape, new.dtype):
            old.copy_(new)
        return fits
    if isinstance(old, tuple) and isinstance(new, tuple):
        return all(map(_overwrite, old, new))
    return type(old) is type(new) and old == new


def _paired_tensors(old: Any, new: Any, seen: set[int]) -> Iterator[tuple[Tensor, Tensor]]:
    """Those at the same place in two objects that were built alike."""
    if old is new or id(new) in seen:
        return
    seen.add(id(new))
    if isinstance(new, Tensor):
        yield old, new
    elif isinstance(new, list | tuple):
        for pair in zip(old, new, strict=True):
            yield from _paired_tensors(*pair, seen)
    elif isinstance(new, dict):
        for key, value in new.items():
            yield from _paired_tensors(old[key], value, seen)
    elif hasattr(new, "__dict__"):
        yield from _paired_tensors(vars(old), vars(new), seen)


def _read_held(held: Tensors, name: str, dtype: torch.dtype, box: Box) -> Tensor:
    return held[name].read_box(box).to(dtype) if name in held else _zeros(box)


def _zeros(box: Box) -> Tensor:
    return torch.zeros([len(run) for run in box])


def _copied(tensor: LazyTensor) -> LazyTensor:
    return in_memory(tensor.read().clone())
