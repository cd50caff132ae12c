"""A rank's model runner, with all that it can be told to do between steps."""

import ctypes
import mmap
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, UntypedStorage

from megarun.checkpoint.loader import open_local, reopen
from megarun.checkpoint.storage.files import check_unchanged, files_kept_open
from megarun.checkpoint.storage.read_ahead import read_ahead
from megarun.checkpoint.types import Checkpoint, has_token_rows
from megarun.engine import commands
from megarun.engine.runner.checked_ops import CheckedOps
from megarun.engine.runner.devices import made_current
from megarun.engine.runner.model_runner import ModelRunner
from megarun.engine.scheduler.messages import Command
from megarun.engine.scheduler.plan import Plan
from megarun.errors import OptionError
from megarun.model.loaded import WeightUpdate
from megarun.model.lora import LowRank
from megarun.model.weights import Quantization, choose_quantization
from megarun.ops.interface import Ops
from megarun.ops.types import PackedLinear, Recipe
from megarun.tensors import LazyTensor, in_memory
from megarun.util import collector_paused


class Worker(ModelRunner):
    """The `Executor` of one device. Where it is one rank of several, all must run each plan."""

    _prepared: tuple[Checkpoint, Quantization | None] | None = None
    _update: WeightUpdate | None = None
    _restore_weights: Callable[[], None] | None = None  # if they are offloaded
    _saved_positions: PackedLinear | None = None  # while the table is rearranged
    _is_asleep = False
    _graphs_before_sleep: Sequence[Any] = ()

    def control(self, command: Command) -> None:
        with made_current(self.decoder.ops.device), torch.inference_mode():
            match command:
                case commands.PrepareSave(address, opened):
                    self._prepare_save(opened.checkpoint or open_address(address))
                case commands.ReadSave():
                    self._read_save()
                case commands.BeginUpdate():
                    self._begin_update(self.model.weights.fp8)
                case commands.TakeTensors(tensors):
                    self._take(tensors.tensors)
                case commands.FinishUpdate():
                    self._update = None
                case commands.AddAdapter(number, ups, downs):
                    factors = ((name, up, downs.tensors[name]) for name, up in ups.tensors.items())
                    adapter = {name: LowRank(up.read(), down.read()) for name, up, down in factors}
                    self.model.add_adapters({number: adapter})
                    self.forget_graphs()
                case commands.DropAdapters(numbers):
                    self.model.adapters.change({}, dropped=numbers)
                    self.forget_graphs()
                case commands.Sleep(weights):
                    self._fall_asleep(weights)
                case commands.Wake():
                    self._wake_up()
                case commands.CheckKernels(is_on):
                    self._check_kernels(is_on)
                case commands.RearrangePositions(positions):
                    self._rearrange_positions(positions)

    def _prepare_save(self, checkpoint: Checkpoint) -> None:
        fp8 = self.model.weights.fp8
        if fp8 and fp8.recipe == Recipe.DELAYED:
            fp8 = choose_quantization("delayed", self.model.config.weights(), checkpoint.fp8_scales)
        self._prepared = checkpoint, fp8

    @files_kept_open()
    def _read_save(self) -> None:
        assert self._prepared
        checkpoint, fp8 = self._prepared
        self._prepared = None
        config, tensors = self.model.config, dict(checkpoint.weights)
        for name in filter(has_token_rows, checkpoint.weights):  # without padding rows
            tensors[name] = tensors[name].narrow(0, 0, config.vocab_size)
        if checkpoint.config.mtp_layers == config.mtp_layers:
            tensors |= checkpoint.mtp_weights
        self._begin_update(fp8)
        # These are whole, so one of several ranks would fetch the others' shares too.
        files = checkpoint.stamps if self.model.mesh.layout.replica_size == 1 else ()
        with read_ahead(tensors, files) as fetched:
            self._take(fetched)
        self._update = None
        check_unchanged(checkpoint.stamps)

    def _begin_update(self, fp8: Quantization | None) -> None:
        self._bring_weights_back()
        self._update = WeightUpdate(self.model, fp8, on_move=self.forget_graphs)

    @collector_paused()
    def _take(self, tensors: Mapping[str, LazyTensor]) -> None:
        assert self._update
        for name, tensor in tensors.items():
            self._update.take(name, tensor)

    def _fall_asleep(self, with_weights: bool) -> None:
        if not self._is_asleep:
            self._graphs_before_sleep = self._graphs.recorded()
            self.sleep()
            self._is_asleep = True
        if with_weights and not self._restore_weights:
            self._restore_weights = _offload(list(self.model.packed_tensors()))

    def _wake_up(self) -> None:
        self._bring_weights_back()
        if self._is_asleep:
            self.wake()
            self._is_asleep = False
            if self.decoder.ops.is_asynchronous:
                self._record_graphs_again()

    def _record_graphs_again(self) -> None:
        """So that no request waits for it. A step that is all padding leaves the cache alone."""
        # The largest first, whose memory the others then share.
        for key in sorted(self._graphs_before_sleep, reverse=True):
            sizes, name, wants_routes = key
            inputs, rows = self._upload(Plan(), sizes, is_fixed=True), slice(sizes.num_tokens)
            start = inputs.token_ids if self._mesh.is_first_stage else self._fixed_residual[rows]
            routes = self._fixed_routes[rows] if wants_routes else None
            self._graphs.run(key, partial(getattr(self, name), start, inputs, routes))

    def _bring_weights_back(self) -> None:
        if self._restore_weights:
            self._restore_weights()
            self._restore_weights = None

    def _check_kernels(self, is_on: bool) -> None:
        ops: Any = self.decoder.ops
        self.decoder.ops = cast(Ops, CheckedOps(ops)) if is_on else ops.tuned
        self.forget_graphs()
        if not is_on:
            ops.raise_failures()

    def _rearrange_positions(self, positions: list[int] | None) -> None:
        table, ops, saved = self.decoder.positions, self.decoder.ops, self._saved_positions
        if table is None:
            return
        if positions is None:
            table.packed, self._saved_positions = saved or table.packed, None
            self.forget_graphs()
            return
        self._saved_positions = original = saved or table.packed
        order = torch.arange(original.num_rows, dtype=torch.int32)
        order[: len(positions)] = torch.tensor(positions)
        rows = in_memory(ops.embed(order.to(ops.device), original).cpu())
        with ops.packing_briefly():
            rearranged = ops.pack([rows], [], original.epilogue, ops.dtype)
        if saved:
            table.packed.weight.copy_(rearranged.weight)
        else:  # the original may be packed in a form that cannot be overwritten
            table.packed = rearranged
            self.forget_graphs()


def open_address(address: commands.Address) -> Checkpoint:
    model = str(address.model) if address.is_on_hub else address.model
    checkpoint = reopen(model, address.revision, address.overrides, address.version)
    return checkpoint or open_local(address.found, address.overrides)


def _offload(tensors: Sequence[Tensor]) -> Callable[[], None]:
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
