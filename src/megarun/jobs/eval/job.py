"""Measures each save once, on one engine whose weights are swapped."""

import hashlib
import json
import logging
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from time import sleep
from typing import TYPE_CHECKING, Any, NamedTuple

from megarun import __version__
from megarun.checkpoint import runs
from megarun.checkpoint.average import plan_average
from megarun.checkpoint.divergence import name_fault
from megarun.checkpoint.loader import open_checkpoint
from megarun.checkpoint.nemo import files as nemo_files
from megarun.checkpoint.storage.files import IncompleteError, stamps_under
from megarun.checkpoint.types import Checkpoint
from megarun.errors import CheckpointError, DivergedError, EngineError, MegarunError, OptionError
from megarun.jobs.batch.spec import Question
from megarun.jobs.eval import loss
from megarun.jobs.eval.data import DataSet, TokenFile
from megarun.jobs.eval.loss import (
    SamplePacking,
    consumed_tokens,
    ignores_attention_mask,
    packing_of,
)
from megarun.jobs.eval.results import Results, Row, new_row, put_measurement, set_aside, take_back
from megarun.jobs.eval.samples import draw_samples
from megarun.jobs.stored import changes_since_0_2
from megarun.llm import LLM
from megarun.loader import load
from megarun.options import Options
from megarun.text.loader import OPTIONAL_FILES, TOKENIZER_FILES
from megarun.text.tokenizer import MissingTokenizer, Tokenizer
from megarun.urls import Url, as_path, listings_kept
from megarun.util import progress_bar

if TYPE_CHECKING:
    from megarun.jobs.eval.benchmarks import Benchmarks

logger = logging.getLogger(__name__)

# These change a result's last bits at most, so a job may resume with others.
_HOW_IT_RUNS = (
    "device tp pp ep cp dp rank_timeout max_batch_size max_step_tokens cache_tokens "
    "memory_fraction prefix_cache speculate kernels graphs dependent_launch self_check "
    "ignore_settings"
).split()
_IN_THE_ROW = "average", "average_weights"  # so means can be drawn beside single saves
_MAY_NAME_FILES = "config", "chat_template", "tokenizer"


@dataclass(frozen=True)
class Selection:
    """Which iterations of a run to measure."""

    first: int = 0
    last: int | None = None
    stride: int = 1

    @classmethod
    def parse(cls, text: str) -> "Selection":
        """FIRST:LAST:STRIDE, of which any may be left out, or one iteration."""
        match = re.fullmatch(r"(\d{0,18})(?:(:)(\d{0,18})(?::([1-9]\d{0,17})?)?)?", text.strip())
        if not match:
            raise OptionError(
                f"--iterations takes FIRST:LAST:STRIDE, as in 1000::500, not {text!r}"
            )
        last = match[3] if match[2] else match[1]
        return cls(int(match[1] or 0), int(last) if last else None, int(match[4] or 1))

    def __contains__(self, iteration: int | None) -> bool:
        """Strides count iterations and not saves, so that deleting a save moves no other."""
        if iteration is None:
            return True
        is_within = self.first <= iteration and (self.last is None or iteration <= self.last)
        return is_within and (iteration - self.first) % self.stride == 0


@listings_kept()
def steps_of(run: Path) -> list[runs.RunStep]:
    """Oldest first. A step with a `problem` is one that the trainer has not vouched for yet."""
    try:
        if found := nemo_files.find_saves(run):
            steps = [runs.RunStep(path, nemo_files.step_number(path)) for path in found]
        else:
            steps = [] if runs.find_parts(run) else runs.list_steps(run)
    except (FileNotFoundError, IncompleteError):  # the trainer is changing the folder right now
        return []
    return sorted(steps, key=lambda step: step.iteration or 0)


def stamp_of(save: Path) -> str:
    """Changes when a file of the save does, as when training is rolled back and saves it again."""
    if isinstance(save, Url):
        versions = sorted((file.name, stamp) for file, stamp in stamps_under(save).items())
        return hashlib.sha256(ascii(versions).encode()).hexdigest()[:16]
    files = [Path(folder, name) for folder, _, names in os.walk(save) for name in names]
    digest = hashlib.sha256()
    for file in sorted(files) or [save]:
        with suppress(OSError):
            status = file.stat()
            digest.update(ascii((file.name, status.st_size, int(status.st_mtime))).encode())
    return digest.hexdigest()[:16]


def modified_at(path: Path) -> int | None:
    if isinstance(path, Url):  # a store's folder has no time of its own
        return int(stamp_of(path), 16) if path.exists() else None
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return None


@dataclass(frozen=True)
class EvalSpec:
    runs: Sequence[Path]
    selection: Selection = field(default_factory=Selection)
    sets: Sequence[DataSet] = ()
    packing: Mapping[str, Any] = field(default_factory=dict)  # overrules what was saved
    questions: list[Question] = field(default_factory=list)
    benchmarks: "Benchmarks | None" = None
    opening: Mapping[str, Any] = field(default_factory=dict)  # for `open_checkpoint`
    settings: Mapping[str, Any] = field(default_factory=dict)
    adapter: str | None = None

    def inputs(self) -> dict[str, str]:
        """For each column of the results, a digest of all that decides it besides the save."""
        columns: dict[str, Any] = {
            f"data/{data.name}": (data.digest, data.max_tokens, self.packing) for data in self.sets
        }
        if self.questions:
            # Against the model's own defaults, even an option at megarun's default counts.
            values = Options.given if self.opening.get("model_defaults") else Options.changed
            columns["samples"] = [(q.prompt, q.tools, values(q.options)) for q in self.questions]
        if tasks := self.benchmarks:
            columns |= {f"tasks/{name}": (tasks.choices, it) for name, it in tasks.recipes.items()}
        given = {**self.opening, **self.settings}
        model = {
            name: value
            for name, value in given.items()
            if value and name not in (*_HOW_IT_RUNS, *_IN_THE_ROW)
        }
        model |= {name: _with_contents(model[name]) for name in _MAY_NAME_FILES if name in model}
        if paths := self.settings.get("adapters"):
            model["adapters"] = (
                self.adapter,
                {name: stamp_of(as_path(paths[name])) for name in paths},
            )
        texts = {
            key: json.dumps([model, v], sort_keys=True, default=str) for key, v in columns.items()
        }
        return {key: hashlib.sha256(text.encode()).hexdigest()[:16] for key, text in texts.items()}


def _with_contents(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_with_contents, value))
    with suppress(OSError, TypeError, RuntimeError):  # it is a name, or the thing itself
        path = as_path(value).expanduser()
        names = *TOKENIZER_FILES, *OPTIONAL_FILES
        files = sorted(f for name in names for f in path.glob(name)) if path.is_dir() else [path]
        return [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]
    return value


class _Pending(NamedTuple):
    run: Path
    step: runs.RunStep
    stamp: str
    may_be_growing: bool


class Evaluation:
    """`on_row` hears of each save that has been measured, or has failed."""

    def __init__(
        self, spec: EvalSpec, results: Results, scratch: Path, on_row: Callable[[Row], object]
    ) -> None:
        self._spec, self._results, self._scratch, self._on_row = spec, results, scratch, on_row
        self._inputs = spec.inputs()
        average = plan_average((), spec.opening.get("average"), spec.opening.get("average_weights"))
        self._window = len(average.weights) if average else 1
        self._average = _name_of(average.weights) if average else None
        self._tried: set[_Pending] = set()
        self._done_at: dict[Path, int | None] = {}
        self._token_files: dict[tuple[Any, ...], TokenFile] = {}
        self._llm: LLM | None = None
        self._loaded_for: tuple[Any, ...] = ()
        self.failed: set[Path] = set()

    def run(self) -> None:
        steps = [step for run in self._spec.runs for step in self._steps(run, may_wait=False)]
        for step in steps:
            if step.problem:
                logger.warning("Skipped %s: %s.", step.path.name, step.problem)
        if all(step.problem for step in steps):
            raise MegarunError("there is no whole save to measure among the chosen iterations")
        self._measure_pending(may_wait=False)

    def watch(self, poll_seconds: float) -> None:
        """Until the last chosen iteration of every run is done, if there is a last."""
        last, is_waiting = self._spec.selection.last, False
        while True:
            has_ended = last is not None and all(_has_reached(run, last) for run in self._spec.runs)
            if self._measure_pending(may_wait=True):
                is_waiting = False
            elif has_ended and self._has_rows_up_to_date():
                return
            else:
                if not is_waiting:
                    logger.info("Waiting for new saves. Ctrl-C ends it.")
                is_waiting = True
                sleep(poll_seconds)

    def close(self) -> None:
        llm, self._llm = self._llm, None
        if llm:
            llm.close()

    def _has_rows_up_to_date(self) -> bool:
        steps = [step for run in self._spec.runs for step in self._steps(run, may_wait=True)]
        return all(
            self._results.get(step.path, self._average) for step in steps if not step.problem
        )

    def _steps(self, run: Path, may_wait: bool) -> list[runs.RunStep]:
        steps = steps_of(run)
        if not steps and not (may_wait and _could_become_a_run(run)):
            if not run.exists():
                raise CheckpointError(f"{str(run)!r} does not exist")
            steps = [runs.step_of(run)._replace(path=run)]
        if [step.path for step in steps] != [run]:
            steps = steps[self._window - 1 :]  # the first have too few before them
        return [step for step in steps if step.iteration in self._spec.selection]

    def _pending(self, run: Path, may_wait: bool) -> Iterator[_Pending]:
        newest = steps_of(run)[-1:]
        owner = run.parent if runs.is_step(run) else run
        for step in (step for step in self._steps(run, may_wait) if not step.problem):
            # A run has too many files to look at each one at every poll.
            folder_time = modified_at(step.path)
            if folder_time and self._done_at.get(step.path) == folder_time:
                continue
            stamp, row = stamp_of(step.path), self._results.get(step.path, self._average)
            is_current = bool(row and (row.get("stamp") == stamp or not folder_time))
            pending = _Pending(owner, step, stamp, may_wait and newest in ([step], []))
            is_current = is_current and bool(row and ("megarun" in row or not folder_time))
            if row and is_current and not self._missing(row) and "error" not in row:
                self._done_at[step.path] = folder_time
            elif pending not in self._tried:
                yield pending

    def _missing(self, row: Row) -> list[str]:
        return [key for key, digest in self._inputs.items() if row["inputs"].get(key) != digest]

    def _measure_pending(self, may_wait: bool) -> bool:
        """Whether there was any."""
        of_each_run = [list(self._pending(run, may_wait)) for run in self._spec.runs]
        for pending in of_each_run:
            self._check_early(pending)
        everything = [each for pending in of_each_run for each in pending]
        for number, each in enumerate(everything, 1):
            self._tried.add(each)
            self._measure(each, f"{number}/{len(everything)} {each.step.path.name}")
        return bool(everything)

    def _check_early(self, pending: list[_Pending]) -> None:
        """Data that does not suit a run ends the job before any model has loaded."""
        for each in pending if self._llm is None else ():
            with suppress(CheckpointError):
                self._prepare(each.run, open_checkpoint(each.step.path, **self._spec.opening))
                return

    def _measure(self, pending: _Pending, title: str) -> None:
        run, step, stamp, may_be_growing = pending
        path, iteration = step.path, step.iteration
        row = self._results.get(path, self._average)
        if row is None:
            row = new_row(run, path, iteration, stamp)
            row |= {"average": self._average} if self._average else {}
        elif row.get("stamp") != stamp and path.exists():
            row = deepcopy(row)
            for key in list(row["inputs"]):
                set_aside(row, key)
            row |= {"stamp": stamp, "megarun": __version__}
        row = {name: value for name, value in row.items() if name != "error"}
        self.failed.discard(path)
        try:
            checkpoint = open_checkpoint(path, **self._spec.opening)
            if may_be_growing and stamp_of(path) != stamp:
                return  # it was listed half written, and the next poll lists it as it is now
            row["consumed_tokens"] = consumed_tokens(checkpoint)
            packing, files = self._prepare(run, checkpoint)
            if "megarun" not in row:
                self._review_old_rows(row, checkpoint, packing, files)
            llm = None
            for key in self._missing(row):
                if not take_back(row, key, self._inputs[key]):
                    llm = llm or self._model_of(run, path, checkpoint)
                    padding_ids = range(checkpoint.config.vocab_size, llm.vocab_size)
                    llm.frontend.may_sample_padding = checkpoint.may_have_padding
                    bar = partial(progress_bar, f"{title}: {key}".replace("[", "\\["))
                    value = self._measure_one(key, llm, padding_ids, packing, files, bar)
                    put_measurement(row, key, self._inputs[key], value)
                self._results.put(row)
        except (CheckpointError, EngineError, OSError) as error:
            if not isinstance(error, IncompleteError):
                self.close()
            if isinstance(error, DivergedError):
                name_fault(error, checkpoint)
            if may_be_growing and isinstance(error, IncompleteError):
                logger.info("Waiting for %s, since %s.", path.name, error)
                return  # it is tried again when its files change
            row["error"] = str(error) if path.exists() else f"{path} is missing, or was deleted"
            self.failed.add(path)
        self._results.put(row)
        self._on_row(row)

    def _review_old_rows(
        self,
        row: Row,
        checkpoint: Checkpoint,
        packing: SamplePacking,
        files: Mapping[str, TokenFile],
    ) -> None:
        """Sets aside what 0.2.0 measured in another way, in all the rows of this run."""
        changed = changes_since_0_2(checkpoint)
        indexed = {f"data/{data.name}" for data in self._spec.sets if data.indexed}
        is_masked = self._spec.packing.get("reset_attention_mask") is not None

        def is_outdated(old: Row, key: str) -> bool:
            name = key.removeprefix("data/")
            was_masked = bool(old["data"].get(name, {}).get("reset_attention_mask"))
            lost_mask = was_masked and not is_masked and ignores_attention_mask(checkpoint)
            # A packed set that is not named now cannot be searched for them.
            has_pads = packing.pad_id is not None and "seq_length" in old["data"].get(name, {})
            if name in files:
                has_pads = loss.holds_token(files[name], packing.pad_id)
            has_other_ids = changed["ids"] and key not in indexed
            return changed["maths"] or has_other_ids or lost_mask or has_pads

        others = [it for it in self._results.rows() if it["path"] != row["path"]]
        for old in (row, *(it for it in others if it["run"] == row["run"] and "megarun" not in it)):
            for key in [key for key in old["inputs"] if is_outdated(old, key)]:
                old["inputs"][key] += " in 0.2.0"
                set_aside(old, key)
                if old is row:
                    logger.info("Measuring %s again, since 0.2.0 did not follow training.", key)
            old["megarun"] = __version__

    def _measure_one(
        self,
        key: str,
        llm: LLM,
        padding_ids: range,
        packing: SamplePacking,
        files: Mapping[str, TokenFile],
        bar: Callable[..., Any],
    ) -> Any:
        spec, (section, _, name) = self._spec, key.partition("/")
        if section == "samples":
            with bar(len(spec.questions)) as advance:
                return draw_samples(llm, spec.questions, padding_ids, advance)
        if section == "tasks":
            assert spec.benchmarks
            with bar(None):
                scores = spec.benchmarks.run(llm, name, padding_ids, spec.adapter)
            return {task: _finite(values) for task, values in scores.items()}
        if name in files:
            with bar(loss.count_samples(files[name], packing) * packing.seq_length) as advance:
                return loss.packed_loss(llm, name, files[name], packing, spec.adapter, advance)
        (data,) = (data for data in spec.sets if data.name == name)
        with bar(data.max_tokens) as advance:
            return loss.conversation_loss(llm, data, spec.adapter, advance)

    def _prepare(
        self, run: Path, checkpoint: Checkpoint
    ) -> tuple[SamplePacking, dict[str, TokenFile]]:
        spec, tokenizer = self._spec, checkpoint.tokenizer
        needs_text = spec.benchmarks or any(data.indexed is None for data in spec.sets)
        needs_text = needs_text or any(isinstance(q.prompt, str) for q in spec.questions)
        if needs_text and isinstance(tokenizer, MissingTokenizer):
            raise MegarunError(f"{checkpoint.path} has {tokenizer.problem}")
        packing, files = packing_of(checkpoint, spec.packing), {}
        for data in (data for data in spec.sets if not data.has_conversations):
            key = data.name, run, *_traits_of(tokenizer)
            if key not in self._token_files:
                self._token_files[key] = data.tokens(tokenizer, self._scratch)
            files[data.name] = self._token_files[key]
            loss.check_packing(data, files[data.name], packing, checkpoint)
        return packing, files

    def _model_of(self, run: Path, path: Path, checkpoint: Checkpoint) -> LLM:
        """An update keeps the context and the tokenizer, which a later stage may change."""
        needs = run, checkpoint.config.context_length, *_traits_of(checkpoint.tokenizer)
        if self._llm and needs == self._loaded_for:
            with suppress(MegarunError):  # the model differs, or loading will name the fault
                self._llm.update(path)
                return self._llm
        self.close()
        keywords = {**self._spec.opening, **self._spec.settings}
        if self._spec.sets:
            keywords["config"] = [*keywords.get("config", ()), {"keep_padding_rows": True}]
        self._llm, self._loaded_for = load(path, **keywords), needs
        return self._llm


def _name_of(weights: Sequence[float]) -> str:
    shares = "" if len(set(weights)) == 1 else " by " + ",".join(f"{it:g}" for it in weights)
    return f"mean of {len(weights)}{shares}"


def _traits_of(tokenizer: Tokenizer) -> tuple[Any, ...]:
    ends = tokenizer.eos_id, *sorted(tokenizer.end_ids)
    return tokenizer.kind, tokenizer.vocab_size, tokenizer.chat_template, tokenizer.bos_id, ends


@listings_kept()
def _could_become_a_run(path: Path) -> bool:
    is_model = runs.is_step(path) or runs.find_parts(path) or (path / "config.json").is_file()
    return not (path.is_file() or is_model)


def _has_reached(run: Path, iteration: int) -> bool:
    return any((s.iteration or 0) >= iteration and not s.problem for s in steps_of(run))


def _finite(values: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN or infinity."""
    return {name: value if math.isfinite(value) else None for name, value in values.items()}
