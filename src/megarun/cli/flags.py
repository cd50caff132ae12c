"""The flags that commands share, made from the same declarations as the Python API.

A command declares a parameter of type `ModelFlags`, `CheckpointFlags` or `Options`, and
`with_shared_flags` replaces it with the flags that it stands for.
"""

import dataclasses
import functools
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, get_args, get_origin

import typer

import megarun
from megarun.errors import OptionError
from megarun.options import Options
from megarun.settings import Settings
from megarun.util.fields import CheckedFields

if TYPE_CHECKING:
    from megarun.checkpoint.types import Checkpoint
    from megarun.llm import LLM

Model = Annotated[
    str, typer.Argument(help="A checkpoint's path, or a Hugging Face hub id.", show_default=False)
]


@dataclass(frozen=True)
class CheckpointFlags:
    """How to read a checkpoint. Its fields are keywords of `megarun.load`."""

    tokenizer: str | None
    config: list[Any]
    base: str | None
    chat_template: str | None = None
    model_defaults: bool = False
    revision: str | None = None

    def open(self, model: str, download: bool = True) -> "Checkpoint":
        from megarun.checkpoint.opening import open_checkpoint

        return open_checkpoint(model, **vars(self), download=download)


@dataclass(frozen=True)
class ModelFlags:
    """How to read a checkpoint and run it."""

    checkpoint: CheckpointFlags
    settings: Settings

    @property
    def keywords(self) -> dict[str, Any]:
        """For `megarun.load`."""
        return vars(self.checkpoint) | self.settings.changed()

    def load(self, model: str) -> "LLM":
        return megarun.load(model, **self.keywords)


def _flag(name: str, kind: Any, panel: str, description: str, *spellings: str) -> inspect.Parameter:
    option = typer.Option(*spellings, help=description, rich_help_panel=panel, show_default=False)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, option]
    )


def _field_flags(owner: type[CheckedFields], panel: str) -> list[inspect.Parameter]:
    return [_field_flag(field, panel) for field in owner.__dataclass_fields__.values()]


def _field_flag(field: dataclasses.Field[Any], panel: str) -> inspect.Parameter:
    description, spelling = field.metadata["help"], "--" + field.name.replace("_", "-")
    kind: Any = get_args(field.type)[0] if get_args(field.type) else field.type
    if get_origin(field.type) is tuple:
        kind, description = list[kind], f"{description} May be repeated."
    elif get_origin(kind):
        kind, description = list[str], f"{description} As ID=VALUE; may be repeated."
    elif kind is bool and field.default is not False:
        spelling += f"/--no-{spelling[2:]}"
    elif field.default:
        description += f" Default: {field.default}."
    return _flag(field.name, kind | None, panel, description, spelling)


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
    plain = {name: values[name] for name in ("tokenizer", "base", "chat_template", "revision")}
    config = list(filter(None, sources))
    return CheckpointFlags(**plain, config=config, model_defaults=bool(values["model_defaults"]))


def _to_model_flags(values: dict[str, Any]) -> ModelFlags:
    settings = Settings(**{name: values[name] for name in Settings.__dataclass_fields__})
    return ModelFlags(_to_checkpoint_flags(values), settings)


def _to_options(values: dict[str, Any]) -> Options:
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
    _flag("revision", str | None, "Model", "A branch, tag or commit on the hub."),
]
_GROUPS: dict[Any, tuple[list[inspect.Parameter], Callable[[dict[str, Any]], Any]]] = {
    CheckpointFlags: (_CHECKPOINT_FLAGS, _to_checkpoint_flags),
    ModelFlags: (_CHECKPOINT_FLAGS + _field_flags(Settings, "Engine"), _to_model_flags),
    Options: (_field_flags(Options, "Decoding"), _to_options),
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
        for name, (flags, convert) in groups.items():
            values[name] = convert({flag.name: values.pop(flag.name) for flag in flags})
        command(**values)

    own = [parameter for parameter in parameters if parameter.name not in groups]
    expanded = own + [flag for flags, _ in groups.values() for flag in flags]
    run.__signature__ = inspect.Signature(expanded)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in expanded}
    return run
