"""Finds out what is at a path, and hands it to the reader of that family."""

import logging
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from megarun.checkpoint import adapters, runs
from megarun.checkpoint.average import mean_of, plan_average
from megarun.checkpoint.hub_models import download_model, read_on_hub
from megarun.checkpoint.huggingface import save as huggingface
from megarun.checkpoint.megatron import save as megatron
from megarun.checkpoint.nemo import files as nemo_files
from megarun.checkpoint.nemo import nemo1, nemo2
from megarun.checkpoint.saved_settings import (
    Average,
    Origin,
    Overrides,
    SettingError,
    SettingsSource,
)
from megarun.checkpoint.storage.files import Blob, IncompleteError, check_unchanged, stamping
from megarun.checkpoint.types import Checkpoint
from megarun.errors import CheckpointError, OptionError, summarize
from megarun.fields import flag, invalid
from megarun.hub import Repository, is_hub_id
from megarun.model.config import describe
from megarun.stores import StoreError
from megarun.text.chat import ChatFormat, read_chat_template, use_format
from megarun.text.loader import UNWANTED, adopt_generation_config, default_options, holds_tokenizer
from megarun.urls import as_path, listings_kept
from megarun.util import collector_paused

logger = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]
ConfigSource = PathLike | Mapping[str, Any] | SettingsSource
Reader = Callable[[Path, Overrides], Checkpoint]

_FILE_SUFFIXES = (".nemo", ".ckpt", ".pt")
_VERL_SETTINGS = {
    "layernorm_epsilon": "norm_epsilon",
    "softmax_scale": "attention_scale",
    "rotary_base": "rotary_base",
    "moe_router_topk": "experts_top_k",
    "moe_router_topk_scaling_factor": "experts_scale",
}


@dataclass(frozen=True)
class Save:
    """One of a run's saves. It is `complete` if the trainer finished it and no file is short."""

    iteration: int | None
    path: Path
    complete: bool

    @classmethod
    def unopened(cls, iteration: int | None, path: Path) -> "Save":
        """Finds out `complete` when first asked, since that parses all of the save's metadata."""
        save = cls(iteration, path, False)
        del vars(save)["complete"]
        return save

    def __getattr__(self, name: str) -> bool:
        if name != "complete":
            raise AttributeError(name)
        vars(self)[name] = is_complete = _is_whole(self.path)
        return is_complete


@collector_paused()  # A large save's metadata is millions of small objects.
@listings_kept()
def open_checkpoint(
    model: PathLike | Sequence[PathLike],
    *,
    tokenizer: PathLike | None = None,
    config: ConfigSource | Sequence[ConfigSource] | None = None,
    base: PathLike | None = None,
    chat_template: PathLike | None = None,
    model_defaults: bool = False,
    revision: str | None = None,
    ignore_settings: str | Sequence[str] | None = None,
    average: int | None = None,
    average_weights: Sequence[float] | None = None,
    rounds_average: bool = True,
    download: bool = True,
    is_strict: bool = True,
) -> Checkpoint:
    """Reads metadata only. Of several `config` sources, the last wins.

    Without `download`, the weights of a model on the hub stay there. Unless it `is_strict`, it
    opens a save whose maths is in doubt, and says why in `refusals`. Unless it `rounds_average` to
    the saved type, a mean is fp32.
    """
    *earlier, model = _as_paths(model)
    overrides = Overrides(
        None if tokenizer is None else os.fspath(tokenizer),
        [_as_plain_data(_as_layer(source)) for source in reversed(_as_list(config))],
        None if base is None else os.fspath(base),
        _ignored_settings(ignore_settings),
        average=plan_average(
            [os.fspath(it) for it in earlier], average, average_weights, rounds_average
        ),
    )
    template = None if chat_template is None else read_chat_template(chat_template)
    checkpoint = _stamped(model, lambda: _read_named(model, revision, download, overrides))
    path, found = checkpoint.path, checkpoint.tokenizer
    run = [path.parent] if runs.ITERATION.fullmatch(path.name) else []
    base_folders = [checkpoint.base] if checkpoint.base else []
    adopt_generation_config(found, [*base_folders, *run, path / "context/artifacts", path])
    if template is not None:
        use_format(found, ChatFormat(template))
    for warning in checkpoint.settings.warnings():
        logger.warning("%s", warning)
    defaults = {}
    if flag("model_defaults", model_defaults):
        defaults = default_options(found, overrides.ignored_settings)
    return _settled(replace(checkpoint, default_options=defaults), overrides, is_strict)


def _stamped(model: PathLike, read: Callable[[], Checkpoint]) -> Checkpoint:
    """With the version of each file that `read` opened, none of which has changed since."""
    try:
        with stamping() as stamps:
            checkpoint = read()
        check_unchanged(stamps)
    except OSError as error:
        raise CheckpointError(f"cannot read {model}: {error}") from error
    return replace(checkpoint, stamps=stamps)


def _settled(checkpoint: Checkpoint, overrides: Overrides, is_strict: bool = True) -> Checkpoint:
    """Refuses settings that are in doubt, names the version, and takes any mean."""
    _compare_with_verls_config(checkpoint)
    refusals = checkpoint.settings.refusals(overrides.ignored_settings)
    if refusals and is_strict:
        raise SettingError(
            "\n".join([f"cannot tell how {checkpoint.path} was trained.", *refusals])
        )
    version = runs.step_of(checkpoint.path).path.name
    checkpoint = replace(checkpoint, version=version, overrides=overrides, refusals=refusals)
    return _averaged(checkpoint, overrides.average, is_strict) if overrides.average else checkpoint


def _averaged(last: Checkpoint, average: Average, is_strict: bool) -> Checkpoint:
    alone, earlier = replace(last.overrides, average=None), []
    for model in average.earlier or _saves_before(last.path, len(average.weights) - 1):
        checkpoint = _stamped(model, partial(_read_named, model, None, True, alone))
        earlier.append(_settled(checkpoint, alone, is_strict))
    # Every rank must open these very saves, whatever the trainer adds or deletes meanwhile.
    pinned = replace(average, earlier=tuple(str(each.path) for each in earlier))
    return mean_of([*earlier, replace(last, overrides=replace(alone, average=pinned))], average)


def _saves_before(path: Path, count: int) -> list[Path]:
    """The newest whole ones of its run, oldest first."""
    step = runs.step_of(path)
    iteration = nemo_files.step_number(path) if step.iteration is None else step.iteration
    if iteration is None:
        raise OptionError(f"average is for a run's saves, and {path} is not one of them")
    found: dict[int, Path] = {}  # NeMo saves a step twice, and lists the better one last
    for save in reversed(saves(step.path.parent)):
        is_wanted = save.iteration is not None and save.iteration < iteration and len(found) < count
        if is_wanted and save.complete:
            found.setdefault(save.iteration or 0, save.path)
    if len(found) < count:
        raise OptionError(
            f"average is {count + 1}, but the run has {len(found) + 1} whole saves up to "
            f"{step.path.name}"
        )
    return [*reversed(found.values())]


def _as_paths(model: Any) -> list[PathLike]:
    paths = list(model) if isinstance(model, list | tuple) and model else [model]
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise OptionError(f"a model is a path or a hub id, not a {type(path).__name__}")
    return paths


def _ignored_settings(given: object) -> frozenset[str]:
    texts = [given or ""] if isinstance(given, str | None) else given
    if not isinstance(texts, Collection) or not all(isinstance(text, str) for text in texts):
        raise invalid("ignore_settings", given, "a list of names")
    names = ",".join([*texts, os.environ.get("MEGARUN_IGNORE_SETTINGS", "")]).split(",")
    return frozenset(filter(None, map(str.strip, names)))


@collector_paused()
@listings_kept()
def reopen(
    model: PathLike, revision: str | None, overrides: Overrides, version: str
) -> Checkpoint | None:
    """For its weights alone. None if `model` no longer leads to the save named `version`."""
    try:
        checkpoint = _stamped(model, lambda: _read_named(model, revision, True, overrides))
        checkpoint = _settled(checkpoint, overrides)
    except CheckpointError:  # which may be a later save's fault; the caller knows the right one
        return None
    return checkpoint if checkpoint.version == version else None


@collector_paused()
@listings_kept()
def open_local(path: Path, overrides: Overrides) -> Checkpoint:
    """For its weights alone, and never from the hub."""
    if not (found := _local_path(path)):
        raise CheckpointError(f"{os.fspath(path)!r} does not exist")
    return _settled(_stamped(path, lambda: _read_path(found, overrides)), overrides)


def _compare_with_verls_config(checkpoint: Checkpoint) -> None:
    """It says what was trained, where the config.json says what training began with."""
    files = (folder / "transformer_config.json" for folder in checkpoint.path.parents[:2])
    if file := next((file for file in files if file.is_file()), None):
        trained, used = Blob.of_file(file).read_settings(), describe(checkpoint.config)
        for theirs, ours in _VERL_SETTINGS.items():
            saved, own = trained.get(theirs), used.get(ours)
            if not (isinstance(saved, int | float) and isinstance(own, int | float)):
                continue
            if not checkpoint.settings.is_overridden(theirs):
                origins = Origin(saved, file.name), Origin(own, "config.json")
                checkpoint.settings.doubt_unless_equal(theirs, *origins)


@collector_paused()
@listings_kept()
def saves(run: PathLike) -> list[Save]:
    """A run's saves, oldest first. The path of one save gives that one."""
    path = _local_path(run)
    if path is None:
        raise CheckpointError(f"{os.fspath(run)!r} does not exist")
    try:
        if not (steps := _list_steps(path)):
            if not (runs.find_parts(path) or runs.is_step(path)):
                _family_of(megatron.widen(path))
            steps = [runs.step_of(path)]
        found = [
            Save(step.iteration, step.path, False)
            if step.problem
            else Save.unopened(step.iteration, step.path)
            for step in reversed(steps)
            if step.path.exists() or nemo_files.find_saves(step.path)
        ]
    except OSError as error:
        raise CheckpointError(f"cannot read {run}: {error}") from error
    return sorted(found, key=lambda save: save.iteration or 0)


@collector_paused()
@listings_kept()
def _is_whole(path: Path) -> bool:
    try:
        _read_path(path, Overrides(UNWANTED), download=False)
    except StoreError:
        raise
    except CheckpointError as error:  # an architecture that is refused has still been saved
        return not isinstance(error, IncompleteError)
    return True


def _local_path(model: PathLike) -> Path | None:
    if not isinstance(model, str | os.PathLike):
        raise OptionError(f"a model is a path or a hub id, not a {type(model).__name__}")
    path = as_path(model).expanduser().absolute()
    path = path.resolve() if path.is_dir() else path  # a file of the hub's cache is a link too
    return path if os.fspath(model) and (path.exists() or nemo_files.find_saves(path)) else None


def _read_named(
    model: PathLike, revision: str | None, download: bool, overrides: Overrides
) -> Checkpoint:
    if path := _local_path(model):
        if revision is not None:
            raise OptionError(f"revision is for a model on the hub, and {path} is a local path")
    elif isinstance(model, str) and is_hub_id(model) and not model.endswith(_FILE_SUFFIXES):
        repository = Repository(model, revision)
        if not download and (remote := read_on_hub(repository, overrides)):
            return remote
        path = download_model(repository, overrides)
    else:
        raise CheckpointError(f"{os.fspath(model)!r} does not exist")
    checkpoint = _read_path(path, overrides, download)
    for reason in checkpoint.skipped:
        logger.warning("Using %s. Skipped %s.", runs.step_of(checkpoint.path).path.name, reason)
    return checkpoint


def _list_steps(path: Path) -> list[runs.RunStep]:
    """Best first. Empty for one save."""
    if found := nemo_files.find_saves(path):
        return [
            runs.RunStep(save, nemo_files.step_number(save))
            for save in nemo_files.newest_first(found)
        ]
    return [] if runs.find_parts(path) else runs.list_steps(megatron.widen(path))


def _read_path(path: Path, overrides: Overrides, download: bool = True) -> Checkpoint:
    """One save; or of a run, the newest that is whole. `download` is for an adapter's base."""

    def read_base(model: str, revision: str | None, overrides: Overrides) -> Checkpoint:
        return _read_named(model, None if _local_path(model) else revision, download, overrides)

    def read_step(step: Path, overrides: Overrides) -> Checkpoint:
        if not step.is_dir():
            raise IncompleteError(f"{step} is missing")
        return _family_of(step)(step, overrides) if parts else _read_path(step, overrides, download)

    is_merged_already = (
        runs.is_step(path) and runs.merged_copy(path).is_dir() and not overrides.base
    )
    if not is_merged_already and (merged := adapters.read_merged(path, overrides, read_base)):
        return merged
    if nemo_files.find_saves(path):
        return _read_newest(_list_steps(path), _read_nemo, overrides)
    if parts := runs.find_parts(path):
        if parts.beside and holds_tokenizer(parts.beside) and overrides.tokenizer is None:
            overrides = replace(overrides, tokenizer=str(parts.beside))
        path, overrides = parts.weights, replace(overrides, beside=parts.beside)
        if parts.is_huggingface:
            return huggingface.read(path, overrides)
    path = megatron.widen(path)
    if steps := runs.list_steps(path):
        return _read_newest(steps, read_step, overrides)
    return _family_of(path)(path, overrides)


def _read_nemo(path: Path, overrides: Overrides) -> Checkpoint:
    if nemo_files.is_marked_unfinished(path):
        raise IncompleteError(f"NeMo marked {path} as unfinished")
    is_packed = nemo_files.is_packed(path)
    if nemo_files.is_nemo2(path) and not is_packed:
        return nemo2.read(path, overrides)
    nemo2.refuse_base(path, overrides)
    return (nemo1.read_packed if is_packed else nemo1.read_lightning)(path, overrides)


def _family_of(path: Path) -> Reader:
    # A Megatron save can hold a config.json, so the order matters.
    if megatron.recognizes(path):
        return megatron.read
    if huggingface.recognizes(path):
        return huggingface.read
    if runs.is_step(path):
        raise IncompleteError(f"{path} holds no Megatron or Hugging Face model")
    raise CheckpointError(f"{path} is not a Megatron, NeMo or Hugging Face checkpoint")


def _read_newest(steps: Sequence[runs.RunStep], read: Reader, overrides: Overrides) -> Checkpoint:
    skipped: list[str] = []
    failures: list[IncompleteError] = []
    for path, _, problem, is_tracked in steps:
        if not problem:
            try:
                checkpoint = read(path, overrides)
                return replace(checkpoint, skipped=[*skipped, *checkpoint.skipped])
            except IncompleteError as error:
                if is_tracked:
                    raise IncompleteError(
                        f"{error}. {runs.TRACKER} names {path.name}, so it was once whole; to use "
                        "an older save, give that one's path"
                    ) from error
                failures.append(error)
                problem = f"unfinished, since {error}"
        skipped.append(f"{path.name}: {problem}")
    raise failures[0] if failures else IncompleteError(f"no save is whole: {summarize(skipped)}")


def _as_list(config: object) -> list[Any]:
    if isinstance(config, list | tuple) and not isinstance(config, SettingsSource):
        return list(config)
    return [] if config is None else [config]


def _as_plain_data(layer: SettingsSource) -> SettingsSource:
    """Each rank must read the same, and Megatron's own arguments hold objects such as dtypes."""
    return layer._replace(values=msgspec.to_builtins(dict(layer.values), enc_hook=str))


def _as_layer(source: Any) -> SettingsSource:
    if isinstance(source, SettingsSource):
        return source
    if isinstance(source, Mapping):
        return SettingsSource("--set", source, is_explicit=True, is_override=True)
    if not isinstance(source, str | os.PathLike):
        raise OptionError(f"config must be a path or a mapping, not {source!r}")
    path = as_path(source).expanduser()
    if path.is_dir():
        path /= "config.json"
    values = Blob.of_file(path).read_settings()
    writers = ("huggingface",) if "architectures" in values and "model_type" in values else ()
    return SettingsSource(str(path), values, is_override=True, writers=writers)
