"""A checkpoint's settings, read by name from several sources that overrule one another."""

import json
import math
import re
import reprlib
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import translate
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, overload

from megarun.errors import CheckpointError, OptionError, summarize

T = TypeVar("T")
Default = TypeVar("Default")


# A name with one of these is about training, whatever else it says.
_TRAINING_WORDS = frozenset(
    """adam checkpoint checkpointing ckpt comet dataloader dataset datasets ddp debug disagg
    distillation dropout dump fsdp grad gradient gradients logger logging loss lr metrics mlflow
    muon nccl nvtx offload offloading optim optimizer otel profile profiler profiling recompute sgd
    swanlab telemetry tensorboard timer timers timing trace verbose wandb warmup""".split()
)
# A name with one of these is too, unless it also names a part of the model.
_PLUMBING_WORDS = frozenset(
    """allreduce async backend batch bucket buffer cache comm communication cp cpu cuda data device
    dir dp epoch epochs eval exit fused fusion gather gpu graph host impl init load log memory
    overlap path port prefetch ranks report resume rl sample samples save schedule scheduler seed
    shard sharding shards shuffle sync teacher threads timeout train training transport url valid
    validation workers""".split()
)
_MATHS_WORDS = frozenset(
    """activation alibi attention attn bias clamp clip conv decay embed embedding embeddings expert
    experts ffn gate head heads hidden kv layer layernorm layers logit logits loop lora mamba mlp
    moe multiplier nope norm position positions qk recurrent residual rmsnorm rope rotary router
    scale scaling sliding softcap softmax swa theta window""".split()
)


class SettingsSource(NamedTuple):
    source: str  # as shown to the user
    values: Mapping[str, Any]
    is_explicit: bool = False  # typed one by one, so a name that nothing reads is a mistake
    is_override: bool = False  # from the user, not from the checkpoint
    written_as: Mapping[str, str] = {}  # for each respelled name, the one in the source
    is_lenient: bool = False  # a training command line, whose unused names are only reported
    # For a file that a trainer wrote: the packages whose known_settings.txt cover it.
    writers: tuple[str, ...] = ()

    def respelled(self, changes: Mapping[str, tuple[str, Any]]) -> "SettingsSource":
        """With more settings, each given as `new name: (the name it comes from, value)`."""
        values = {name: value for name, (_, value) in changes.items()}
        names = {name: self.written_as.get(old, old) for name, (old, _) in changes.items()}
        return self._replace(
            values={**self.values, **values}, written_as={**self.written_as, **names}
        )


class Origin(NamedTuple):
    value: Any
    source: str


class Doubt(NamedTuple):
    """A question about the maths that the save leaves open."""

    name: str  # of the setting, as `--ignore-settings` takes it
    problem: str
    choices: Sequence[str]  # each a flag, with when it is the right one

    def __str__(self) -> str:
        return "\n  ".join([f"{self.problem}. Add one of:", *self.choices])


@dataclass(frozen=True)
class Average:
    weights: tuple[float, ...]  # oldest first, ending with that of the save which is opened
    earlier: tuple[str, ...]  # the paths of the others; empty until they are found in its run
    slides: bool  # the user gave a count, which holds for the run's next save too
    is_rounded: bool  # to the saved type; else it stays fp32, for a caller that has its own

    def for_update(self) -> "Average | None":
        return Average(self.weights, (), True, self.is_rounded) if self.slides else None


@dataclass(frozen=True)
class Overrides:
    """What the user said, which beats what was saved."""

    tokenizer: str | None = None
    settings: Sequence[SettingsSource] = ()  # the first wins
    base: str | None = None  # the model under a LoRA adapter
    ignored_settings: frozenset[str] = frozenset()  # that the user vouches for
    loaded_base: Path | None = None  # `base`, should the save prove to be an adapter
    beside: Path | None = None  # where the trainer put the model's config.json, if elsewhere
    average: Average | None = None


class SettingError(CheckpointError):
    """The model cannot be run as one of its settings says, or it lacks one."""

    def __init__(self, message: str, settings: "SavedSettings | None" = None) -> None:
        super().__init__(message)
        self.settings = settings

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args


def set_flag(name: str, value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    return f"--set {shlex.quote(f'{name}={text}')}"


class SavedSettings:
    """Earlier layers win. A null counts as absent, and hides the layers below it."""

    def __init__(self, layers: Sequence[SettingsSource]) -> None:
        self.layers = layers
        self.origins: dict[str, Origin] = {}  # of the settings that have been read
        self.assumed: dict[str, Any] = {}  # absent, though the writer always saves them
        self.notes: list[str] = []  # warnings, for what leaves every answer right
        self.doubts: list[Doubt] = []
        self._asked: set[str] = set()

    @overload
    def get(self, kind: type[T], *names: str) -> T | None: ...
    @overload
    def get(self, kind: type[T], *names: str, default: Default) -> T | Default: ...
    def get(self, kind: type[T], *names: str, default: Any = None) -> Any:
        """The value under any of `names`, which are spellings of one setting."""
        self._asked.update(names)
        if found := self._find(names):
            layer, name = found
            written = layer.written_as.get(name, name)
            self.origins[written] = Origin(layer.values.get(written), layer.source)
            return _as_kind(kind, layer.values[name], f"{written} in {layer.source}")
        if default is not None:
            self.origins[names[0]] = Origin(default, "default")
        return default

    def require(self, kind: type[T], *names: str) -> T:
        value = self.get(kind, *names)
        if value is None:
            raise SettingError(
                f"the checkpoint does not say its {names[0]}; "
                f"give a --config file, or --set {names[0]}=VALUE",
                self,
            )
        return value

    def refuse(self, *names: str, harmless: Sequence[Any] = ()) -> None:
        """Fail if any of these settings, which megarun does not implement, is switched on."""
        for name in names:
            self._asked.add(name)
            value = self.peek(name)
            if value and value not in harmless:
                raise self.unsupported(name)

    def peek(self, name: str) -> Any:
        """A value as it was saved, without counting it among the model's settings."""
        found = self._find([name])
        return found[0].values[name] if found else None

    def mentions(self, name: str) -> bool:
        """Even as a null. Which fields a save has is the only sign of its writer's version."""
        return any(name in layer.values for layer in self.layers)

    def unsupported(self, name: str, reason: str = "is not supported") -> CheckpointError:
        layer, _ = self._find([name]) or (SettingsSource("the defaults", {}), name)
        written = layer.written_as.get(name, name)
        value = reprlib.repr(layer.values.get(written))
        return SettingError(f"{written}={value} in {layer.source} {reason}", self)

    def overrule_saved(self, layer: SettingsSource) -> None:
        """Add a layer that beats what was saved, but not what the user said."""
        said = [other for other in self.layers if other.is_override]
        self.layers = [*said, layer, *(other for other in self.layers if not other.is_override)]

    def source_of(self, name: str) -> str | None:
        found = self._find([name])
        return found[0].source if found else None

    def is_overridden(self, name: str) -> bool:
        return any(layer.is_override and name in layer.values for layer in self.layers)

    def expect(self, names: Sequence[str]) -> None:
        """After reading: those of `names` that mattered and were absent count as assumed."""
        stated = [layer for layer in self.layers if layer.source != "default"]
        for name in names:
            if name in self._asked and not any(name in layer.values for layer in stated):
                usual = self.origins[name].value if name in self.origins else None
                self.assumed[name] = usual
                choices = [
                    f"{set_flag(name, usual)}  if it was trained with the default",
                    f"--set {name}=VALUE  if not",
                ]
                self.doubts.append(Doubt(name, f"The save lacks its {name}", choices))

    def expect_agreement(self, names: Iterable[str]) -> None:
        """After reading: the files that the trainer wrote must give each of `names` one value."""
        for name in names:
            saved = [it for it in self.layers if it.writers and it.values.get(name) is not None]
            if name not in self._asked or self.is_overridden(name):
                continue
            for other in saved[1:]:
                first, second = (Origin(it.values[name], it.source) for it in (saved[0], other))
                self.doubt_unless_equal(name, first, second)

    def doubt_unless_equal(self, name: str, first: Origin, second: Origin) -> None:
        values = first.value, second.value
        are_numbers = all(isinstance(value, int | float) for value in values)
        if math.isclose(*values, rel_tol=1e-6) if are_numbers else values[0] == values[1]:
            return
        problem = f"{name} is {values[0]} in {first.source}, but {values[1]} in {second.source}"
        choices = [f"{set_flag(name, it.value)}  to follow {it.source}" for it in (first, second)]
        self.doubts.append(Doubt(name, problem, choices))

    def unknown(self) -> dict[str, Any]:
        """Saved, switched on, and neither read nor known to be harmless."""
        found: dict[str, Any] = {}
        for layer in self.layers:
            used = self._used_in(layer)
            for name, value in layer.values.items() if layer.writers else ():
                is_read = name in used or name in layer.written_as
                if not (is_read or is_off(value) or is_known(layer.writers, str(name), value)):
                    found.setdefault(str(name), value)
        return found

    def refusals(self, ignored: Collection[str]) -> list[str]:
        """After reading: why the model may not be the one that was trained."""
        lines = [str(doubt) for doubt in self.doubts if doubt.name not in ignored]
        unknown = {name: value for name, value in self.unknown().items() if name not in ignored}
        return list(dict.fromkeys([*lines, *([describe_unknown(unknown)] if unknown else [])]))

    def warnings(self) -> list[str]:
        """After reading. Nothing that the user said is dropped in silence."""
        return [*dict.fromkeys(self.notes), *self._unused_overrides()]

    def _used_in(self, layer: SettingsSource) -> set[str]:
        return {layer.written_as.get(name, name) for name in self._asked} | self._asked

    def _unused_overrides(self) -> Iterator[str]:
        for layer in (layer for layer in self.layers if layer.is_override or layer.is_explicit):
            used = self._used_in(layer)
            given = dict.fromkeys(layer.written_as.get(name, name) for name in layer.values)
            unused = [str(name) for name in given if name not in used]
            # A whole config also holds the settings of training, whose names we do not all know.
            is_whole = "model_type" in given or {"hidden_size", "num_attention_heads"} <= set(given)
            if layer.is_explicit and not layer.is_lenient:
                self._refuse_typos(unused, used - set(given), is_whole)
            if unused and (layer.is_explicit or layer.is_lenient or not is_whole):
                names = ", ".join(unused) if layer.is_lenient else summarize(unused)
                yield f"No effect on this model: {names} in {layer.source}."

    def _refuse_typos(self, unused: Sequence[str], known: set[str], is_whole: bool) -> None:
        saved = {name for layer in self.layers if not layer.is_override for name in layer.values}
        for name in unused:
            close = get_close_matches(name, known, 1, 0.94 if is_whole else 0.8)
            if name not in saved and (close or not is_whole):
                hint = f"; did you mean {close[0]}?" if close else ""
                raise OptionError(f"this model has no setting named {name}{hint}")

    def _find(self, names: Sequence[str]) -> tuple[SettingsSource, str] | None:
        for layer in self.layers:
            if present := [name for name in names if name in layer.values]:
                given = (name for name in present if layer.values[name] is not None)
                return next(((layer, name) for name in given), None)
        return None


def is_known(writers: tuple[str, ...], name: str, value: Any) -> bool:
    """Each known_settings.txt lists names, in which `*` is any text, and `name=value` pairs."""
    names, pattern = _known_settings(writers)
    pair = f"{name}={value}" if isinstance(value, str | bool) else name
    is_listed = name in names or pair in names or bool(pattern.match(name))
    return is_listed or is_about_training(name)


def is_about_training(name: str) -> bool:
    """By its words alone, so that the arguments of a new release or a fork need no list."""
    words = set(re.split(r"[\W_]+", name.lower()))
    if words & _TRAINING_WORDS or re.fullmatch(r"log_.*|(max|num|total)_(steps|iters)", name):
        return True
    return bool(words & _PLUMBING_WORDS) and not words & _MATHS_WORDS


def is_off(value: Any) -> bool:
    if isinstance(value, str):
        return value.lower() in ("", "none", "null", "off", "false", "disabled")
    return value is None or (isinstance(value, int | float | list | tuple | dict) and not value)


def describe_unknown(values: Mapping[str, Any]) -> str:
    shown = summarize(f"{name[:80]}={reprlib.repr(value)}" for name, value in values.items())
    return (
        f"These saved settings are switched on, and megarun does not know them: {shown}. If they "
        f"leave the model's maths alone, add:\n  --ignore-settings {shlex.quote(','.join(values))}"
    )


@cache
def _known_settings(writers: tuple[str, ...]) -> tuple[set[str], re.Pattern[str]]:
    files = (Path(__file__).parent / writer / "known_settings.txt" for writer in writers)
    words = {word for file in files for word in re.sub("#.*", "", file.read_text()).split()}
    return words, re.compile("|".join(translate(word) for word in words if "*" in word))


def _as_kind(kind: type, value: Any, what: str) -> Any:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if kind in (int, float):
        if is_number and abs(value) < 2**62 and (kind is float or value == int(value)):
            return kind(value)
    elif kind is bool and value in (0, 1):
        return bool(value)
    elif isinstance(value, kind):
        return value
    raise CheckpointError(f"{what} should be of type {kind.__name__}, not {reprlib.repr(value)}")
