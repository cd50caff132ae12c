"""The caller's side of `update`, `sleep` and `wake`: checking, ordering, and refusing to answer."""

import itertools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megarun.checkpoint.heads import canonical_head_name, check_head_tensor
from megarun.checkpoint.loader import open_local
from megarun.checkpoint.loose_tensors import EMBEDDING, OUTPUT, Naming
from megarun.checkpoint.megatron.saved_model import is_training_only, unwrapped
from megarun.checkpoint.saved_settings import SettingsSource
from megarun.checkpoint.types import Checkpoint
from megarun.engine import commands
from megarun.engine.frontend.driver import Driver
from megarun.engine.scheduler.messages import Command
from megarun.errors import CheckpointError, OptionError, summarize
from megarun.fields import flag, invalid
from megarun.model.config import find_differences, show_setting
from megarun.tensors import Box, Derived, LazyTensor, as_slices, in_memory
from megarun.text.loader import UNWANTED
from megarun.urls import as_path

Source = str | os.PathLike[str] | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]
FileCheck = Callable[[Path], None]
Parts = dict[str, LazyTensor]

_BATCH_BYTES = 1 << 24  # of small tensors that go to the ranks in one message
_COMPARED_ROWS = 16
_BROKEN = "an update of the weights broke off, so nothing can be answered until another succeeds"
_ASLEEP = "the model is asleep; call wake() first"


class Updater:
    """Its caller keeps the driver from running tasks meanwhile."""

    def __init__(self, checkpoint: Checkpoint, driver: Driver) -> None:
        self._checkpoint, self._driver = checkpoint, driver
        self.path = checkpoint.path  # of the last save that was taken
        self._base = checkpoint.base or checkpoint.path  # for an adapter that comes next
        self._salts = (b"%d" % number for number in itertools.count())
        self._num_updates = 0
        self._is_broken = self._is_asleep = False

    def update(self, source: Source, version: str | None, check_file: FileCheck | None) -> None:
        """`check_file` sees each file of a save before any weight is taken, and may raise."""
        if version is not None and not (isinstance(version, str) and version):
            raise invalid("version", version, "a name")
        try:
            if isinstance(source, str | os.PathLike):
                own_version = self._from_path(source, check_file)
            else:
                self._from_tensors(source)
                own_version = f"update_{self._num_updates + 1}"
        except BaseException:
            self._set(self._is_broken)
            raise
        self._num_updates += 1
        self._driver.version = version or own_version
        self._set(is_broken=False)

    def sleep(self, weights: bool) -> None:
        work = commands.Sleep(flag("weights", weights))
        self._is_asleep = True
        self._set(self._is_broken)
        self._run(work)

    def wake(self) -> None:
        if self._is_asleep:
            self._run(commands.Wake())
            self._is_asleep = False
            self._set(self._is_broken)

    def _from_path(self, path: str | os.PathLike[str], check_file: FileCheck | None) -> str:
        if not os.fspath(path):
            raise CheckpointError("'' does not exist")
        loaded = self._checkpoint
        overrides = replace(loaded.overrides, tokenizer=UNWANTED, base=None, loaded_base=self._base)
        overrides = replace(overrides, average=overrides.average and overrides.average.for_update())
        new = open_local(as_path(path), overrides)
        if new.config.vocab_size < loaded.config.vocab_size and "Hugging Face" not in new.format:
            # Megatron's own count can leave out tokens that were added to the tokenizer.
            count = SettingsSource("the loaded model", {"vocab_size": loaded.config.vocab_size})
            overrides = replace(
                overrides, settings=[count._replace(is_override=True), *overrides.settings]
            )
            new = open_local(as_path(path), overrides)
        if check_file:
            for file in new.stamps:
                check_file(file)
        _check_same_model(loaded, new)
        # A run may have gained a save by the time that the ranks look.
        named = as_path(path).expanduser().absolute()
        address = commands.Address(named, new.path, new.version, new.overrides)
        self._run(commands.PrepareSave(address, commands.Opened(new)))
        self._is_broken = True  # but no refusal, which a server's health shows, unless it fails
        self._run(commands.ReadSave())
        self.path, self._base = new.path, new.base or new.path
        return new.version

    def _from_tensors(self, source: Any) -> None:
        pairs = source.items() if isinstance(source, Mapping) else source
        if not isinstance(pairs, Iterable) or isinstance(pairs, Tensor | bytes):
            raise OptionError(
                "new weights are a path, or a mapping or iterable of (name, tensor), "
                f"not a {type(source).__name__}"
            )
        is_stream = not isinstance(pairs, Collection)
        naming = Naming(
            self._checkpoint, [*map(str, source)] if isinstance(source, Mapping) else ()
        )
        parts: Iterator[Parts] = self._canonical(naming, pairs, is_stream)
        checked = [next(parts)] if is_stream else list(parts)
        self._set(is_broken=True)
        self._run(commands.BeginUpdate())
        batch: Parts = {}
        num_bytes = 0
        for part in itertools.chain(checked, parts):
            batch |= part
            num_bytes += sum(tensor.numel * tensor.dtype.itemsize for tensor in part.values())
            if num_bytes >= _BATCH_BYTES:
                self._run(commands.TakeTensors(commands.Tensors(batch)))
                batch, num_bytes = {}, 0
        self._run(commands.TakeTensors(commands.Tensors(batch)))
        self._run(commands.FinishUpdate())

    def _canonical(self, naming: Naming, pairs: Iterable[Any], is_stream: bool) -> Iterator[Parts]:
        """Raises at the end unless they made a whole model."""
        config, name = self._checkpoint.config, ""
        head = self._checkpoint.head_weights
        given: dict[str, str] = {}
        tables: dict[str, Tensor] = {}
        for pair in pairs:
            if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
                raise OptionError("each of the new weights must be a pair of a name and a tensor")
            if not isinstance(pair[1], Tensor) and is_training_only(unwrapped(pair[0])):
                continue
            name = pair[0]
            tensor, of_head = _as_lazy(name, pair[1], is_stream), canonical_head_name(name)
            if of_head and of_head in head:
                check_head_tensor(name, tensor, head[of_head].shape)
                parts = {of_head: tensor}
            else:
                parts = naming.canonical(name, tensor)
            for canonical in parts:
                if canonical in given:
                    raise CheckpointError(f"{name} was given already, as {given[canonical]}")
                given[canonical] = name
                if config.tied_output and canonical in (EMBEDDING, OUTPUT):
                    rows = parts[canonical].narrow(0, 0, min(_COMPARED_ROWS, config.vocab_size))
                    tables[canonical] = rows.read().to(torch.float32, copy=True)
            if len(tables) == 2 and not tables[EMBEDDING].equal(tables[OUTPUT]):
                raise CheckpointError(
                    f"{given[OUTPUT]} differs from the embedding that it is tied to"
                )
            yield {n: part for n, part in parts.items() if not (config.tied_output and n == OUTPUT)}
        if not given:
            raise CheckpointError("the new weights hold none of the model's tensors")
        if missing := [name for name in head if name not in given]:
            raise CheckpointError(f"the new weights lack the model's {summarize(missing)}")
        if missing := [weight.name for weight in config.weights() if weight.name not in given]:
            names = naming.usual_names(missing, like=next(iter(given.values())))
            raise CheckpointError(f"the new weights lack {summarize(names)}")

    def _run(self, command: Command) -> None:
        salt = next(self._salts) if self._is_broken or self._driver.refusal else None
        self._driver.control(replace(command, salt=salt))

    def _set(self, is_broken: bool) -> None:
        self._is_broken = is_broken
        self._driver.is_asleep = self._is_asleep and not is_broken
        self._driver.refusal = _BROKEN if is_broken else _ASLEEP if self._is_asleep else None


def _as_lazy(name: str, tensor: object, must_copy: bool) -> LazyTensor:
    """A stream may fill the same buffer again for its next tensor."""
    if not isinstance(tensor, Tensor):
        raise OptionError(f"{name} is a {type(tensor).__name__}, and not a tensor")
    if tensor.is_meta or tensor.layout != torch.strided or hasattr(tensor, "device_mesh"):
        raise OptionError(f"{name} does not hold all of its values; gather it first")
    values = tensor.detach()
    if must_copy:
        return in_memory(values.to("cpu", copy=True))

    def read_box(box: Box) -> Tensor:
        return values[as_slices(box)].cpu()

    return Derived(tuple(values.shape), values.dtype, read_box)


def _check_same_model(loaded: Checkpoint, new: Checkpoint) -> None:
    heads = [
        (each.head and each.head.kind, [weight.shape for weight in each.head_weights.values()])
        for each in (loaded, new)
    ]
    if heads[0] != heads[1]:
        raise CheckpointError(f"{new.path} has another head than the model that is loaded")
    config, size = new.config, loaded.config.vocab_size
    if config.vocab_size > size and _could_be_padded(loaded, config.vocab_size):
        config = replace(config, vocab_size=size)
    if differences := find_differences(loaded.config, config):
        reasons = [
            f"{name} ({show_setting(old)} here, {show_setting(its)} there)"
            for name, old, its in differences
        ]
        raise CheckpointError(
            f"{new.path} is another kind of model than the one that is loaded: "
            f"it differs in {summarize(reasons)}"
        )


def _could_be_padded(loaded: Checkpoint, num_rows: int) -> bool:
    """It was opened without a tokenizer, which would have told tokens from padding."""
    return loaded.tokenizer.real_rows(num_rows) == loaded.config.vocab_size
