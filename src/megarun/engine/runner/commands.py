"""What each rank does for `update`, `sleep` and `wake`. These are the work of `Command`s."""

import ctypes
import mmap
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from megarun.checkpoint.storage.files import check_unchanged
from megarun.checkpoint.types import Checkpoint
from megarun.engine.runner.model_runner import ModelRunner
from megarun.errors import OptionError
from megarun.model.refilling import Refill, tensors_of
from megarun.model.weights import Quantization, choose_quantization
from megarun.ops.types import Recipe
from megarun.tensors import LazyTensor, in_memory
from megarun.util import collector_paused


def offload(tensors: Sequence[Tensor]) -> Callable[[], None]:
    """Returns what brings their values back. On a GPU they will then have other addresses."""
    storages = {each.data_ptr(): each for each in (t.untyped_storage() for t in tensors)}
    parts = [storage for storage in storages.values() if storage.nbytes()]
    return _to_host(parts) if parts and parts[0].device.type == "cuda" else _to_file(parts)


def _to_host(storages: Sequence[UntypedStorage]) -> Callable[[], None]:
    copies = [_as_bytes(storage).cpu() for storage in storages]
    for storage in storages:
        storage.resize_(0)
    torch.cuda.empty_cache()

    def restore() -> None:
        torch.cuda.empty_cache()
        for storage, copy in zip(storages, copies, strict=True):
            storage.resize_(len(copy))
            _as_bytes(storage).copy_(copy)

    return restore


def _to_file(storages: Sequence[UntypedStorage]) -> Callable[[], None]:
    file = tempfile.TemporaryFile(prefix="megarun-")  # noqa: SIM115 (`restore` closes it)
    try:
        for storage in storages:
            file.write(_as_bytes(storage).numpy().data)
        file.flush()
    except OSError as error:
        raise OptionError(
            f"the weights cannot be set aside in {tempfile.gettempdir()}: {error.strerror}; "
            "set TMPDIR to a folder with room"
        ) from error
    for storage in storages:
        _discard_pages(storage)

    def restore() -> None:
        file.seek(0)
        for storage in storages:
            file.readinto(_as_bytes(storage).numpy().data)
        file.close()

    return restore


def _discard_pages(storage: UntypedStorage) -> None:
    """Packed weights are cut from larger regions, so they cannot simply be freed."""
    start = storage.data_ptr() + -storage.data_ptr() % mmap.PAGESIZE
    length = (storage.data_ptr() + storage.nbytes() - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if length > 0:
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED
        )


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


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


def prepare_save(save: OpenedSave, runner: ModelRunner) -> None:
    """Changes nothing, so that any rank can still refuse."""
    model, checkpoint = runner.model, save.checkpoint or save.open()
    fp8 = model.parts[0].weights.fp8
    if fp8 and fp8.recipe == Recipe.DELAYED:
        fp8 = choose_quantization("delayed", model.config, checkpoint.fp8_scales)

    def read() -> None:
        _begin(runner, fp8)
        take(Batch({**checkpoint.weights, **checkpoint.mtp_weights}), runner)
        finish(runner)
        check_unchanged(checkpoint.stamps)

    model.prepared = read


def read_save(runner: ModelRunner) -> None:
    read, runner.model.prepared = runner.model.prepared, None
    assert read
    read()


def begin(runner: ModelRunner) -> None:
    """Tensors come with no FP8 scales, so any that were saved are kept."""
    _begin(runner, runner.model.parts[0].weights.fp8)


@collector_paused()
def take(batch: Batch, runner: ModelRunner) -> None:
    for name, tensor in batch.tensors.items():
        for refill in runner.model.refills:
            refill.take(name, tensor, on_move=runner.forget_graphs)


def finish(runner: ModelRunner) -> None:
    refills, runner.model.refills = runner.model.refills, []
    for refill in refills:
        refill.finish()


def sleep(weights: bool, runner: ModelRunner) -> None:
    model = runner.model
    if not model.is_asleep:
        runner.sleep()
        model.is_asleep = True
    if weights and not model.offloaded:
        products = [product for part in model.parts for product in part.products]
        model.offloaded = offload([t for each in products for t in tensors_of(each.matrices)])


def wake(runner: ModelRunner) -> None:
    _restore_weights(runner)
    if runner.model.is_asleep:
        runner.wake()
        runner.model.is_asleep = False


def _begin(runner: ModelRunner, fp8: Quantization | None) -> None:
    _restore_weights(runner)
    main, *others = runner.model.parts
    runner.model.refills = [Refill(main, fp8), *(Refill(p, p.weights.fp8) for p in others)]


def _restore_weights(runner: ModelRunner) -> None:
    if runner.model.offloaded:
        runner.model.offloaded()
        runner.model.offloaded = None
