"""Finds out which trainer saved an adapter, and fits it to its base model."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from megarun.checkpoint import runs
from megarun.checkpoint.huggingface import peft
from megarun.checkpoint.loose_tensors import EMBEDDING, OUTPUT, Naming
from megarun.checkpoint.lora import SavedAdapter, fuse
from megarun.checkpoint.megatron.lora import read_bridge
from megarun.checkpoint.nemo import files, lora, nemo2
from megarun.checkpoint.probes import filled, numbered
from megarun.checkpoint.saved_settings import Overrides
from megarun.checkpoint.storage.files import IncompleteError
from megarun.checkpoint.types import Checkpoint
from megarun.errors import CheckpointError, summarize
from megarun.hub import is_saved_hub_id
from megarun.model.layers.attention import AttentionConfig
from megarun.model.lora import Adapter, LowRank
from megarun.tensors import LazyTensor
from megarun.text.loader import holds_tokenizer
from megarun.urls import as_path, listings_kept


def read_merged(
    path: Path, overrides: Overrides, open_base: Callable[[str, str | None, Overrides], Checkpoint]
) -> Checkpoint | None:
    """None if `path` is left to the readers of whole models, of which NeMo 2's merges its own."""
    given = overrides.base or overrides.loaded_base
    adapter = _read(path, nemo1_too=bool(given), nemo2_too=bool(overrides.loaded_base))
    if adapter is None:
        return None
    name = str(given or _find_base(adapter))
    if _read(as_path(name).expanduser()):
        raise CheckpointError(f"the base model {name} is itself an adapter")
    tokenizer = overrides.tokenizer or (str(path) if holds_tokenizer(path) else None)
    adapter.check_settings(overrides.ignored_settings)
    revision = adapter.base_revision if name == adapter.base else None
    of_base = replace(overrides, base=None, loaded_base=None, tokenizer=tokenizer)
    base = open_base(name, revision, of_base)
    if given:
        adapter.check_base(base.path)
    return _merged_into(adapter, base)


@listings_kept()
def read_adapters(paths: Mapping[str, str] | None, base: Checkpoint) -> list[Adapter]:
    """For running side by side."""
    if not paths:
        return []
    naming = Naming(base)
    adapters: list[Adapter] = []
    for name, path in paths.items():
        try:
            adapters.append(_read_unmerged(as_path(path).expanduser().absolute(), base, naming))
        except (CheckpointError, OSError) as error:
            raise CheckpointError(f"adapter {name!r}: {error}") from error
    return adapters


def _read_unmerged(path: Path, base: Checkpoint, naming: Naming) -> Adapter:
    if not path.exists():
        raise CheckpointError(f"{path} does not exist")
    saves = files.newest_first(files.find_saves(path))
    newest = [step.path for step in runs.list_steps(path) if not step.problem]
    adapter = _read(path) or _read([*saves, *newest, path][0], nemo1_too=True, nemo2_too=True)
    if adapter is None:
        raise CheckpointError(f"{path} is not a LoRA adapter of PEFT, Megatron-Bridge or NeMo")
    changes = _canonical_changes(adapter, base, naming)
    others = [name for name in changes if not name.startswith("layers.")]
    others += [name for name, t in adapter.replaced.items() if _differs(name, t, base, naming)]
    if others:
        raise CheckpointError(
            f"it changes more than the layers' matrices ({summarize(others)}), so it cannot share "
            "a model; load it alone, with this model as its base"
        )
    adapter.check_settings(base.overrides.ignored_settings)
    adapter.check_base(base.path)
    return changes


def _differs(name: str, tensor: LazyTensor, base: Checkpoint, naming: Naming) -> bool:
    """Trainers also save some tensors that they may not have changed."""
    return any(
        not part.read().float().equal(base.weights.get(own, base.weights[EMBEDDING]).read().float())
        for own, part in naming.canonical(name, tensor).items()
        if not own.startswith("mtp_layers.")
    )


def _read(path: Path, nemo1_too: bool = False, nemo2_too: bool = False) -> SavedAdapter | None:
    """NeMo's must be asked for, since they take long to tell from whole models."""
    if path.is_file() and path.name.startswith("adapter_") and peft.recognizes(path.parent):
        path = path.parent
    if peft.recognizes(path):
        return peft.read(path)
    if (nemo1_too or nemo2_too) and path.name and files.is_marked_unfinished(path):
        raise IncompleteError(f"NeMo marked {path} as unfinished")
    if nemo1_too and files.is_packed(path):
        return lora.read_nemo1(path)
    if nemo2_too and files.is_nemo2(path):
        return nemo2.read_adapter(path)
    return read_bridge(path)


def _find_base(adapter: SavedAdapter) -> str:
    for place in (Path(adapter.base), adapter.path / adapter.base) if adapter.base else ():
        with suppress(OSError):  # a saved path may lie in another user's home
            if place.exists():
                return str(place)
    if adapter.base and is_saved_hub_id(adapter.base):
        return adapter.base
    where = f"there is no model at {adapter.base}" if adapter.base else "it names no base model"
    raise CheckpointError(f"{adapter.path} is a LoRA adapter, and {where}; name one with --base")


def _merged_into(adapter: SavedAdapter, base: Checkpoint) -> Checkpoint:
    naming, config, weights = Naming(base), base.config, dict(base.weights)
    changes = _canonical_changes(adapter, base, naming)
    replaced: dict[str, LazyTensor] = {}
    for name, tensor in adapter.replaced.items():
        replaced |= (parts := naming.canonical(name, tensor))
        if parts.keys() & {EMBEDDING, OUTPUT} and tensor.shape[0] > _num_rows(base, tensor):
            raise CheckpointError(f"{name} in {adapter.path} adds tokens to its base model")
    if config.tied_output and {EMBEDDING, OUTPUT} & {*changes, *replaced}:
        config, weights[OUTPUT] = replace(config, tied_output=False), weights[EMBEDDING]
    weights |= {name: part for name, part in replaced.items() if name in weights}
    weights |= {name: change.added_to(weights[name]) for name, change in changes.items()}
    format = f"{adapter.format} on {base.format}"
    return replace(
        base, path=adapter.path, base=base.path, format=format, config=config, weights=weights
    )


def _canonical_changes(
    adapter: SavedAdapter, base: Checkpoint, naming: Naming
) -> dict[str, LowRank]:
    changes, by_name = {}, dict(adapter.changes)
    attention = base.config.first(AttentionConfig)
    if adapter.on_experts:
        by_name |= peft.by_expert(adapter, base.config, naming.family)
    for name, saved in by_name.items():
        change = saved if isinstance(saved, LowRank) else fuse(name, saved, attention)
        if ".h." in f".{name}" and naming.family.is_on("transposed_matrices"):
            change = change.transposed()
        rows, columns = (naming.canonical(name, numbered(change.shape, d)) for d in (0, 1))
        for canonical, ones in naming.canonical(name, filled(change.shape, 1)).items():
            if ones.narrow(0, 0, 1).read().ne(1).any():
                raise CheckpointError(f"{name} is rescaled as it loads, so it takes no adapter")
            how = Rearrangement.of(rows[canonical], columns[canonical])
            changes[canonical] = how.apply(change)
    return {name: each for name, each in changes.items() if not name.startswith("mtp_layers.")}


def _num_rows(base: Checkpoint, table: LazyTensor) -> int:
    """How many rows a table may have: any number, so long as the further ones are padding."""
    is_padded = base.tokenizer.real_rows(table.shape[0]) <= base.config.vocab_size
    return table.shape[0] if is_padded else base.config.vocab_size


def _first_column(numbers: LazyTensor) -> Tensor:
    return numbers.narrow(1, 0, 1).read()[:, 0].long()


class Rearrangement(NamedTuple):
    """Where a matrix's rows and columns came from."""

    is_transposed: bool
    rows: Tensor
    columns: Tensor

    @classmethod
    def of(cls, rows: LazyTensor, columns: LazyTensor) -> "Rearrangement":
        """From what became of `numbered` along dim 0 and along dim 1."""
        across = _first_column(rows.transposed())
        if (across != across[0]).any():
            return cls(True, _first_column(columns), across)
        return cls(False, _first_column(rows), _first_column(columns.transposed()))

    def apply(self, change: LowRank) -> LowRank:
        up, down, scale = change.transposed() if self.is_transposed else change
        return LowRank(up[self.rows], down[:, self.columns], scale)
