"""One rank's part of a model, with its adapters, and new weights written into its memory."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from torch import Tensor

from megarun.distributed.collectives import Mesh
from megarun.model.config import ModelConfig
from megarun.model.decoder import Decoder, MtpLayer
from megarun.model.lora import Adapter, Adapters
from megarun.model.sharding import local_adapter, local_share
from megarun.model.weights import Linear, Quantization, Vector, Weights
from megarun.ops.types import CacheSpec, PackedLinear
from megarun.tensors import LazyTensor
from megarun.util import ignore_progress


class LoadedModel:
    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,  # of `local_weights`
        mesh: Mesh,
        adapters: Sequence[Adapter] = (),
    ) -> None:
        self.config, self.mesh = config, mesh
        self.decoder = Decoder(config, weights, mesh)
        self.mtp_layers: list[MtpLayer] = []
        self.weights = replace(weights, tensors={}, advance=ignore_progress)
        self.adapters = Adapters(weights.ops, self.linears, weights.tensors)
        self.add_adapters(dict(enumerate(adapters, 1)))

    @property
    def linears(self) -> list[Linear]:
        return [each for each in self.weights.declared if isinstance(each, Linear)]

    @property
    def caches(self) -> dict[str, CacheSpec]:
        stacks = self.decoder.stack, *(layer.stack for layer in self.mtp_layers)
        return {name: spec for stack in stacks for name, spec in stack.caches.items()}

    def add_adapters(self, adapters: Mapping[int, Adapter]) -> None:
        """By the number that requests know each by."""
        config, mesh = self.config, self.mesh
        self.adapters.change({n: local_adapter(config, each, mesh) for n, each in adapters.items()})

    def add_mtp_layers(self, tensors: dict[str, LazyTensor]) -> None:
        """`tensors` are of `local_mtp_weights`."""
        weights = replace(self.weights, tensors=tensors)
        depths = range(len(self.config.mtp_layers) if self.mesh.is_last_stage else 0)
        self.mtp_layers = [MtpLayer(weights, depth, self.decoder) for depth in depths]

    def packed_tensors(self) -> Iterator[Tensor]:
        for linear in self.linears:
            yield from _tensors_of(linear.packed)


class WeightUpdate:
    """A tensor is held only until everything that is made of it has been written."""

    def __init__(
        self, model: LoadedModel, fp8: Quantization | None, on_move: Callable[[], None]
    ) -> None:
        """`on_move` is called if a linear has to be given other memory."""
        model.weights = replace(model.weights, fp8=fp8)
        self._mesh, self._on_move = model.mesh, on_move
        self._splits = {weight.name: weight.split for weight in model.config.all_weights()}
        self._held: dict[str, LazyTensor] = {}
        self._weights = replace(model.weights, tensors=self._held)
        self._awaited = {each: set(each.sources) for each in model.weights.declared}
        self._users: dict[str, list[Linear | Vector]] = defaultdict(list)
        for each, sources in self._awaited.items():
            for name in sources:
                self._users[name].append(each)

    def take(self, name: str, whole: LazyTensor) -> None:
        if not self._users[name]:
            return
        share = local_share(whole, self._splits.get(name), self._mesh)  # a head has none
        assert share
        self._held[name] = share
        for user in list(self._users[name]):
            self._awaited[user].remove(name)
            if not self._awaited[user]:
                self._write(user)

    def _write(self, target: Linear | Vector) -> None:
        if isinstance(target, Vector):
            target.values.copy_(self._weights.read_vector(target.names, target.change))
        else:
            self._repack(target)
        for name in target.sources:
            self._users[name].remove(target)
            if not self._users[name]:
                del self._held[name]

    def _repack(self, linear: Linear) -> None:
        """In place where it fits: the values can decide a packed form, and its size."""
        old = linear.packed
        with self._weights.ops.packing_briefly():
            new = self._weights.pack(linear.groups, old.epilogue)
        names = [field.name for field in fields(new)] if type(new) is type(old) else []
        kept = {n: getattr(old, n) for n in names if _overwrite(getattr(old, n), getattr(new, n))}
        if not names or len(kept) < len(names):
            self._on_move()
            linear.packed = replace(new, **kept)


def _tensors_of(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, PackedLinear | tuple):
        for part in value if isinstance(value, tuple) else vars(value).values():
            yield from _tensors_of(part)


def _overwrite(old: Any, new: Any) -> bool:
    """False if it does not fit."""
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        if fits := (old.shape, old.dtype) == (new.shape, new.dtype):
            old.copy_(new)
        return fits
    if isinstance(old, tuple) and isinstance(new, tuple):
        return all(map(_overwrite, old, new))
    return type(old) is type(new) and old == new
