"""What each rank does for `update`, `sleep` and `wake`. These are the work of `Command`s."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from megarun.checkpoint.storage.files import check_unchanged
from megarun.checkpoint.types import Checkpoint
from megarun.execution.offloading import offload
from megarun.execution.runner import Runner
from megarun.model.quantization import Quantization, choose_quantization
from megarun.model.refilling import Refill, tensors_of
from megarun.ops.types import Recipe
from megarun.tensors import LazyTensor, in_memory
from megarun.util.gc_pause import collector_paused


@dataclass
class OpenedSave:
    """Pickles as the way to open it again."""

    open: Callable[[], Checkpoint]
    checkpoint: Checkpoint | None

    def __getstate__(self) -> dict[str, Any]:
        return {"open": self.open, "checkpoint": None}


@dataclass
class Batch:
    """Whole canonical tensors, which are read only if they have to be pickled."""

    tensors: Mapping[str, LazyTensor]

    def __getstate__(self) -> dict[str, Tensor]:
        # A view would bring all of its storage along.
        return {name: tensor.read().clone() for name, tensor in self.tensors.items()}

    def __setstate__(self, values: Mapping[str, Tensor]) -> None:
        self.tensors = {name: in_memory(tensor) for name, tensor in values.items()}


def prepare_save(save: OpenedSave, runner: Runner) -> None:
    """Changes nothing, so that any rank can still refuse."""
    model, checkpoint = runner.model, save.checkpoint or save.open()
    fp8 = model.parts[0].weights.fp8
    if fp8 and fp8.recipe == Recipe.DELAYED:
        fp8 = choose_quantization("delayed", model.config, checkpoint.fp8_scales)

    def read() -> None:
        _begin(runner, fp8)
        take(Batch({**checkpoint.weights, **checkpoint.predictor_weights}), runner)
        finish(runner)
        check_unchanged(checkpoint.stamps)

    model.prepared = read


def read_save(runner: Runner) -> None:
    read, runner.model.prepared = runner.model.prepared, None
    assert read
    read()


def begin(runner: Runner) -> None:
    """Tensors come with no FP8 scales, so any that were saved are kept."""
    _begin(runner, runner.model.parts[0].weights.fp8)


@collector_paused()
def take(batch: Batch, runner: Runner) -> None:
    for name, tensor in batch.tensors.items():
        for refill in runner.model.refills:
            refill.take(name, tensor, on_move=runner.forget_graphs)


def finish(runner: Runner) -> None:
    refills, runner.model.refills = runner.model.refills, []
    for refill in refills:
        refill.finish()


def sleep(weights: bool, runner: Runner) -> None:
    model = runner.model
    if not model.is_asleep:
        runner.sleep()
        model.is_asleep = True
    if weights and not model.offloaded:
        products = [product for part in model.parts for product in part.products]
        model.offloaded = offload([t for each in products for t in tensors_of(each.matrices)])


def wake(runner: Runner) -> None:
    _restore_weights(runner)
    if runner.model.is_asleep:
        runner.wake()
        runner.model.is_asleep = False


def _begin(runner: Runner, fp8: Quantization | None) -> None:
    _restore_weights(runner)
    main, *others = runner.model.parts
    runner.model.refills = [Refill(main, fp8), *(Refill(p, p.weights.fp8) for p in others)]


def _restore_weights(runner: Runner) -> None:
    if runner.model.offloaded:
        runner.model.offloaded()
        runner.model.offloaded = None
