"""One rank's part of a model, with its adapters and what it takes to update it."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, cast

from torch import Tensor

from megarun.distributed.collectives import Mesh
from megarun.model.decoder import Decoder
from megarun.model.layers.base import Weight
from megarun.model.lora import AdaptedOps, Adapter
from megarun.model.refilling import Refill, Refillable
from megarun.model.sharding import local_mtp_weights, local_weights
from megarun.model.weights import Weights
from megarun.ops.interface import Ops
from megarun.tensors import Shape

Built = TypeVar("Built")


class LoadedModel:
    def __init__(
        self,
        weights: Weights,  # of `local_weights`
        build: Callable[[Weights], Decoder],
        mesh: Mesh,
        adapters: Sequence[Adapter] = (),
    ) -> None:
        self.config, self._mesh = weights.config, mesh
        self._adapted = AdaptedOps(weights.ops, adapters) if adapters else None
        if self._adapted:
            weights = replace(weights, ops=cast(Ops, self._adapted))
        share = partial(local_weights, self.config, mesh=mesh)
        main = Refillable(weights, build, _shapes(self.config.weights()), share)
        if self._adapted:
            self._adapted.read(adapters, main)
        self.decoder = main.built
        self.parts: list[Refillable[Any]] = [main]
        self.refills: list[Refill] = []  # of the update that is under way
        self.prepared: Callable[[], None] | None = None  # reads a save that has been checked
        self.is_asleep = False
        self.offloaded: Callable[[], None] | None = None  # brings the weights back

    def build_mtp_layers(self, weights: Weights, build: Callable[[Weights], Built]) -> Built:
        """`build(weights)`, which updates then refill too. They are `local_mtp_weights`."""
        config = self.config
        shapes = _shapes([next(config.weights()), *config.mtp_weights()])
        share = partial(local_mtp_weights, config, mesh=self._mesh)
        self.parts.append(part := Refillable(weights, build, shapes, share))
        return part.built

    def adapters_applied(self, adapter_ids: Tensor) -> AbstractContextManager[None]:
        """Around a call of the decoder. int32 [tokens]: 0 is none, and 1 the first adapter."""
        return self._adapted.applied(adapter_ids) if self._adapted else nullcontext()


def _shapes(weights: Iterable[Weight]) -> dict[str, Shape]:
    return {weight.name: weight.shape for weight in weights}
