"""The folders that trainers wrap around a model: runs, their steps, and the parts of a step.

| Trainer | A step | Its model |
|---|---|---|
| Megatron-LM, Bridge, slime | `iter_0000050` | the step itself |
| ms-swift | `checkpoint-50` | a Hugging Face model, or else `iter_0000050` |
| verl | `global_step_50` | `actor/model/{huggingface,dist_ckpt}`; earlier, without `model` |
| NeMo-RL | `step_50` | `policy/weights`, a Bridge run |
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from megarun.checkpoint.storage.dist_checkpoint import MANIFEST
from megarun.checkpoint.storage.files import IncompleteError
from megarun.errors import CheckpointError, summarize
from megarun.text.loader import holds_tokenizer

TRACKER = "latest_checkpointed_iteration.txt"
ITERATION = re.compile(r"iter_[0-9]{1,18}|release")
_STEP = re.compile(r"(iter_|checkpoint-|global_step_|(?:tmp_)?step_)([0-9]{1,18})(-merged)?")
_NEMO_STEP = re.compile(r"step=\d+")
_SWIFT_RUN = re.compile(r"v\d+-\d{8}-\d{6}")
_PART = re.compile(
    r"actor|policy|weights|model|consolidated|dist_ckpt|huggingface|hf_config_and_tokenizer"
    rf"|tokenizer|optim(izer)?|extra|rng_states|mp_rank_[\d_]+|{ITERATION.pattern}"
)
_SHARDED = (
    "",
    "weights",
    "actor/dist_ckpt",
    "actor/model/dist_ckpt",
    "policy/weights/iter_0000000",
)
_ROLES = ("actor", "policy", "")
_HUGGING_FACE = ("model/huggingface", "huggingface", "hf_config_and_tokenizer")


class RunStep(NamedTuple):
    path: Path
    iteration: int | None = None
    problem: str | None = None  # why it is not to be used, where the run itself says so
    is_tracked: bool = False  # the trainer vouched for it, so no older one may stand in


class Parts(NamedTuple):
    """Where a step keeps its model."""

    weights: Path
    is_huggingface: bool = False
    beside: Path | None = None  # a folder with the tokenizer, and perhaps a config.json


def list_steps(run: Path) -> list[RunStep]:
    """Best first: the newest, or what the tracker names. Empty if `run` is not one."""
    if not run.is_dir() or (_holds_weights(run) and not (run / TRACKER).is_file()):
        return []
    folders = sorted(entry for entry in run.iterdir() if entry.is_dir())
    steps = [RunStep(f, int(match[2])) for f in folders if (match := _STEP.fullmatch(f.name))]
    if (run / TRACKER).is_file():  # which speaks of Megatron's own folders, if there are any
        steps = [step for step in steps if step.path.name.startswith("iter_")] or steps
    steps = [step for step in steps if not merged_copy(step.path).is_dir()]
    steps.sort(key=lambda step: (-(step.iteration or 0), step.path.name))
    steps += [RunStep(run / "release", 0)] if (run / "release").is_dir() else []
    if not steps and (runs := [f for f in folders if _SWIFT_RUN.fullmatch(f.name)]):
        if len(runs) > 1:
            names = summarize(each.name for each in runs)
            raise CheckpointError(f"{run} holds several runs; name one of {names}")
        return list_steps(runs[0])
    steps = [
        step._replace(problem="unfinished, as its name says") if "tmp_" in step.path.name else step
        for step in steps
    ]
    if (run / TRACKER).is_file():
        return _follow_tracker(run, steps)
    if steps and not steps[0].problem:
        steps[0] = steps[0]._replace(problem=_still_being_written(steps[0].path))
    return steps


def is_marked_finished(step: Path) -> bool:
    """Whether a distributed checkpoint in it has the file that is written last."""
    if step.name.startswith("tmp_") or step.with_name(f"{step.name}-unfinished").is_file():
        return False
    return any((step / folder / MANIFEST).is_file() for folder in _SHARDED)


def merged_copy(step: Path) -> Path:
    """Of one of ms-swift's LoRA steps, that is the model."""
    return step.with_name(f"{step.name}-merged")


def _still_being_written(step: Path) -> str | None:
    """ms-swift and verl write a step's config and tokenizer after its weights."""
    if step.name.startswith("checkpoint-") and any(step.glob("model*.safetensors")):
        described = [step]
    elif step.name.startswith("global_step_") and any(step.glob("**/dist_ckpt")):
        described = [path for name in _HUGGING_FACE for path in step.glob(f"**/{name}")]
    else:
        return None
    if not any(map(holds_tokenizer, described)):
        return "unfinished, since it has no tokenizer yet"
    for file in (file for folder in described for file in folder.glob("*.json")):
        if not file.read_bytes().rstrip().endswith((b"}", b"]")):
            return f"unfinished, since {file.name} is cut short"
    return None


def _follow_tracker(run: Path, steps: list[RunStep]) -> list[RunStep]:
    """Trainers update it last. A release is where training started, so any step is newer."""
    latest = (run / TRACKER).read_text(encoding="utf-8-sig", errors="replace").strip()
    if latest == "release":
        release = RunStep(run / latest, 0, is_tracked=True)
        return [release, *(step for step in steps if step.path.name != latest)]
    if not latest and not steps:
        raise IncompleteError(f"{run / TRACKER} is empty")
    if not latest:
        return steps
    if not re.fullmatch(r"[0-9]{1,18}", latest):
        raise CheckpointError(f"{run / TRACKER} holds neither a number nor 'release'")
    number = int(latest)
    named = (s for s in steps if s.iteration == number and s.path.name != "release")
    tracked = next(named, RunStep(run / f"iter_{number:07d}", number))
    problem = f"unfinished or set aside, since {TRACKER} names {tracked.path.name}"
    newer = [step._replace(problem=problem) for step in steps if (step.iteration or 0) > number]
    older = [step for step in steps if (step.iteration or 0) <= number and step != tracked]
    return [*newer, tracked._replace(is_tracked=True), *older]


def find_parts(path: Path) -> Parts | None:
    """Of the trainer's step that `path` is or lies in. None for a bare model."""
    parts = next(filter(None, map(_parts_of, _outwards(path))), None)
    if parts and path != parts.weights and _is_a_run(path):
        return None
    if parts and path != parts.weights and _is_a_model(path):  # what is named is what is read
        is_huggingface = _holds_weights(path)
        beside = parts.beside or (parts.weights if parts.is_huggingface else None)
        return Parts(path, is_huggingface, None if is_huggingface else beside)
    return parts


def _is_a_run(path: Path) -> bool:
    return (path / TRACKER).is_file() and not _STEP.fullmatch(path.name)


def _is_a_model(path: Path) -> bool:
    is_sharded = any(path.glob("*.distcp")) or any(path.glob("mp_rank_*/*.pt"))
    is_other_state = path.parent.name in ("optimizer", "extra") or path.name.startswith("optim")
    return _holds_weights(path) or (is_sharded and not is_other_state)


def step_of(path: Path) -> RunStep:
    """The outermost step that a model's folder or file is part of, or else the model itself."""
    folders = [*_outwards(path)]
    steps = [
        RunStep(folder, int(match[2]))
        for folder in (*folders, *([folders[-1].parent] if folders[-1].name == "critic" else []))
        if (match := _STEP.fullmatch(folder.name))
    ]
    # A run may happen to be named like a step.
    steps = [s for s in steps if s is steps[0] or _parts_of(s.path) or "checkpoint-" in s.path.name]
    return steps[-1] if steps else RunStep(path, 0 if path.name == "release" else None)


def _outwards(path: Path) -> Iterator[Path]:
    """`path`, and each folder that it is a part of."""
    yield path
    while (_PART.fullmatch(path.name) or path.is_file()) and path != path.parent:
        yield (path := path.parent)


def _parts_of(step: Path) -> Parts | None:
    is_swifts = step.name.startswith("checkpoint-") or (step / "args.json").is_file()
    if is_swifts and (step / TRACKER).is_file() and _holds_weights(step):
        return Parts(step, is_huggingface=True)
    if (step / "adapter_config.json").is_file() and _holds_weights(merged := merged_copy(step)):
        return Parts(merged, is_huggingface=True)
    for role in (step / name for name in _ROLES):
        if any(role.glob("model_world_size_*_rank_0.pt")) and not _holds_weights(
            role / "huggingface"
        ):
            raise CheckpointError(f"{role} was saved by FSDP; merge it with verl's model_merger")
        if role.name == "policy" and (role / "weights").is_dir():
            merged = role / "weights/model/consolidated"
            tokenizer = role / "tokenizer" if (role / "tokenizer").is_dir() else None
            is_merged = _holds_weights(merged)
            return Parts(merged if is_merged else role / "weights", is_merged, tokenizer)
        # With its weights in Hugging Face's form, verl's dist_ckpt may hold the optimizer alone.
        described = [role / name for name in _HUGGING_FACE if (role / name).is_dir()]
        sharded = [role / name for name in ("model/dist_ckpt", "dist_ckpt")]
        sharded += [role / "model"] if any(role.glob("model/mp_rank_*/model.pt")) else []
        weights = next((folder for folder in sharded if folder.is_dir()), None)
        whole = next(filter(_holds_weights, described), None)
        if whole and (weights or role.name.startswith(("actor", "global_step_"))):
            return Parts(whole, is_huggingface=True)
        if weights and (described or role.name == "actor"):
            return Parts(weights, beside=described[0] if described else None)
    return None


def _holds_weights(folder: Path) -> bool:
    """Those of a Hugging Face model, beside its config."""
    patterns = ("model*.safetensors", "pytorch_model*.bin")
    has_config = (folder / "config.json").is_file()
    return has_config and any(any(folder.glob(pattern)) for pattern in patterns)


def is_step(path: Path) -> bool:
    return path.is_dir() and bool(_STEP.fullmatch(path.name))


def names_another_save(name: str, version: str) -> bool:
    """Whether a client's name for the model is that of a step, and not of the one at hand."""
    steps = [part for part in name.split("/") if _STEP.fullmatch(part) or _NEMO_STEP.search(part)]
    return bool(steps) and version not in (name, *steps)
