"""The flags that commands share, made from the same declarations as the Python API.

A command declares a parameter of type `ModelFlags`, `CheckpointFlags`, `Options` or
`PickedAdapter`, and `with_shared_flags` replaces it with the flags that it stands for.
"""

import dataclasses
import functools
import inspect
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args, get_origin

import typer

import megarun
from megarun.cli.terminal import read_text
from megarun.errors import OptionError
from megarun.fields import CheckedFields
from megarun.options import Options
from megarun.settings import Settings
from megarun.urls import Url, as_path

if TYPE_CHECKING:
    from megarun.checkpoint.types import Checkpoint
    from megarun.llm import LLM

Model = Annotated[
    str, typer.Argument(help="A checkpoint's path, or a Hugging Face hub id.", show_default=False)
]


PickedAdapter = Annotated[str | None, "what --adapter NAME picks, where there are no Options"]

_ADAPTER_FIELDS = ("adapters", "adapter")  # a setting and an option, which share one flag
_TEXT_OR_FILE = ("json_schema", "grammar")
_LIKE_A_PATH = re.compile(r"[\w~./-]*(/[\w.-]*|\.\w+)")


@dataclass(frozen=True)
class CheckpointFlags:
    """How to read a checkpoint. Its fields are keywords of `megarun.load`."""

    tokenizer: str | None
    config: list[Any]
    base: str | None
    chat_template: str | None = None
    model_defaults: bool = False
    revision: str | None = None
    ignore_settings: list[str] | None = None
    average: int | None = None
    average_weights: list[float] | None = None

    def open(self, model: str, **how: Any) -> "Checkpoint":
        from megarun.checkpoint.loader import open_checkpoint

        return open_checkpoint(model, **vars(self), **how)


@dataclass(frozen=True)
class ModelFlags:
    """How to read a checkpoint and run it."""

    checkpoint: CheckpointFlags
    settings: Settings

    @property
    def keywords(self) -> dict[str, Any]:
        """For `megarun.load`."""
        return vars(self.checkpoint) | self.settings.changed()

    def require_picked_adapter(self, picked: str | None) -> None:
        """For a command in which nothing else picks one, so that the base would answer."""
        if self.settings.adapters and picked is None:
            name = next(iter(self.settings.adapters))
            raise OptionError(
                f"an adapter is loaded, but none is picked. To answer with it, add "
                f"--adapter {name}; for the base model, leave out --adapter {name}=..."
            )

    def load(self, model: str) -> "LLM":
        return megarun.load(model, **self.keywords)


def _flag(name: str, kind: Any, panel: str, description: str, *spellings: str) -> inspect.Parameter:
    option = typer.Option(*spellings, help=description, rich_help_panel=panel, show_default=False)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, option]
    )


def _field_flags(owner: type[CheckedFields], panel: str) -> list[inspect.Parameter]:
    fields = owner.__dataclass_fields__.values()
    return [_field_flag(field, panel) for field in fields if field.name not in _ADAPTER_FIELDS]


def _field_flag(field: dataclasses.Field[Any], panel: str) -> inspect.Parameter:
    description, spelling = field.metadata["help"], "--" + field.name.replace("_", "-")
    kind: Any = get_args(field.type)[0] if get_args(field.type) else field.type
    if get_origin(field.type) is tuple:
        kind, description = list[kind], f"{description} May be repeated."
    elif get_origin(kind):
        kind, description = list[str], f"{description} As ID=VALUE; may be repeated."
    elif kind is bool and field.default is not False:
        spelling += f"/--no-{spelling[2:]}"
    elif field.name in _TEXT_OR_FILE:
        description += " Its text, or a file."
    elif field.default:
        description += f" Default: {field.default}."
    return _flag(field.name, kind | None, panel, description, spelling)


def text_or_file(flag: str, value: str) -> str:
    # Unlike Path's, this test does not raise on a text that is too long to be a name.
    if os.path.exists(path := os.path.expanduser(value)):  # noqa: PTH110, PTH111
        return read_text(path)
    if _LIKE_A_PATH.fullmatch(value):
        raise OptionError(f"{flag} takes text or a file, and there is no file {value}")
    return value


def output_path(path: Path) -> Path:
    """A URL would otherwise become a local folder named after its scheme."""
    if isinstance(path := as_path(path), Url):
        raise OptionError(f"{path} is a URL; the output must be a local path")
    return path.expanduser()


def parse_pairs(flag: str, pairs: list[str] | None) -> dict[str, Any]:
    values = {}
    for pair in pairs or []:
        key, equals, text = pair.partition("=")
        if not equals:
            raise OptionError(f"{flag} takes KEY=VALUE, not {pair!r}")
        values[key.strip()] = _parse_value(text.strip())
    return values


def _parse_value(text: str) -> Any:
    """JSON, or Python's spelling of a constant, or else the text itself."""
    constants = {"true": True, "false": False, "none": None, "-inf": float("-inf")}
    try:
        return constants[text.lower()] if text.lower() in constants else json.loads(text)
    except ValueError:
        return text


def _to_checkpoint_flags(values: dict[str, Any]) -> CheckpointFlags:
    sources = [values["config"], parse_pairs("--set", values["set"])]
    names = "tokenizer", "base", "chat_template", "revision", "ignore_settings", "average"
    plain = {name: values[name] for name in names}
    if weights := values["average_weights"]:
        plain["average_weights"] = [_parse_value(word.strip()) for word in weights.split(",")]
    config = list(filter(None, sources))
    return CheckpointFlags(**plain, config=config, model_defaults=bool(values["model_defaults"]))


def _to_model_flags(values: dict[str, Any]) -> ModelFlags:
    given = {name: values[name] for name in Settings.__dataclass_fields__}
    given["adapters"] = _defined_adapters(values["adapters"] or [])
    return ModelFlags(_to_checkpoint_flags(values), Settings(**given))


def _defined_adapters(words: list[str]) -> dict[str, str]:
    paths: dict[str, str] = {}
    for name, _, path in (word.partition("=") for word in words if "=" in word):
        if not (name and path) or paths.setdefault(name, path) != path:
            raise OptionError(f"--adapter {name}={path} needs a path, and a name of its own")
    return {name: str(as_path(path).expanduser()) for name, path in paths.items()}


def _picked_adapter(words: list[str]) -> str | None:
    defined = _defined_adapters(words)
    picked = list(dict.fromkeys(word for word in words if "=" not in word))
    if unknown := [name for name in picked if name not in defined]:
        raise OptionError(
            f"no adapter is named {unknown[0]!r}; load one with --adapter NAME=PATH, and pick it "
            "with --adapter NAME"
        )
    if len(picked) > 1:
        raise OptionError(f"--adapter picks one adapter, not {' and '.join(picked)}")
    return picked[0] if picked else None


def _to_options(values: dict[str, Any]) -> Options:
    for name in _TEXT_OR_FILE:
        if values[name] is not None:
            values[name] = text_or_file("--" + name.replace("_", "-"), values[name])
    return Options(**values | {"logit_bias": parse_pairs("--logit-bias", values["logit_bias"])})


_CHECKPOINT_FLAGS = [
    _flag("tokenizer", str | None, "Model", "A tokenizer's file, folder or hub id to use instead."),
    _flag("config", str | None, "Model", "A JSON or YAML file that overrules saved settings."),
    _flag("set", list[str] | None, "Model", "Overrule one setting, as KEY=VALUE. May be repeated."),
    _flag("base", str | None, "Model", "The model under a LoRA adapter."),
    _flag("chat_template", str | None, "Model", "A chat template's file, or its text."),
    _flag(
        "model_defaults",
        bool | None,
        "Model",
        "Sample as generation_config.json says, unless told otherwise.",
        "--model-defaults",
    ),
    _flag("average", int | None, "Model", "Use the mean of this many saves, ending at the model."),
    _flag("average_weights", str | None, "Model", "A weight for each, oldest first: 1,2,3."),
    _flag("revision", str | None, "Model", "A branch, tag or commit on the hub."),
    _flag(
        "ignore_settings",
        list[str] | None,
        "Model",
        "Saved settings that leave the maths alone, as A,B. Also MEGARUN_IGNORE_SETTINGS.",
    ),
]
_ADAPTER_FLAG = _flag(
    "adapters",
    list[str] | None,
    "Model",
    "NAME=PATH loads a LoRA adapter, and NAME alone answers with it. May be repeated.",
    "--adapter",
)
_MODEL_FLAGS = [*_CHECKPOINT_FLAGS, _ADAPTER_FLAG, *_field_flags(Settings, "Engine")]
_GROUPS: dict[Any, tuple[list[inspect.Parameter], Callable[[dict[str, Any]], Any]]] = {
    CheckpointFlags: (_CHECKPOINT_FLAGS, _to_checkpoint_flags),
    ModelFlags: (_MODEL_FLAGS, _to_model_flags),
    Options: (_field_flags(Options, "Decoding"), _to_options),
    PickedAdapter: ([], lambda values: values["adapter"]),
}


def with_shared_flags(command: Callable[..., None]) -> Callable[..., None]:
    parameters = inspect.signature(command).parameters.values()
    groups = {
        parameter.name: _GROUPS[kind]
        for parameter in parameters
        for kind in _GROUPS
        if parameter.annotation is kind
    }

    @functools.wraps(command)
    def run(**values: Any) -> None:
        adapter = _picked_adapter(values.get("adapters") or [])
        if adapter and not any(each.annotation in (Options, PickedAdapter) for each in parameters):
            raise OptionError("this command takes --adapter only as NAME=PATH")
        for name, (flags, convert) in groups.items():
            given = {flag.name: values.pop(flag.name) for flag in flags}
            values[name] = convert(given | {"adapter": adapter})
        command(**values)

    own = [parameter for parameter in parameters if parameter.name not in groups]
    expanded = own + [flag for flags, _ in groups.values() for flag in flags]
    run.__signature__ = inspect.Signature(expanded)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in expanded}
    return run
