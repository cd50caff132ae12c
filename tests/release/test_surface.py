"""The names that the manual shows, against the recorded list."""

import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path

import typer
from omegaconf import OmegaConf

import megarun
from megarun.cli import app
from megarun.server.app import build_app
from megarun.server.service import Service
from megarun.server.settings import ServerSettings
from megarun.settings import Settings
from megarun.text.tokenizer import Tokenizer
from support.fixtures import LLAMA3

RECORD = Path(__file__).with_name("surface.txt")
MANUAL = " ".join(page.read_text() for page in Path(__file__).parents[2].glob("docs/*.md"))
MANUAL_WORDS = set(re.findall(r"(?:no_)?([^\W_]\w*)", MANUAL.replace("-", "_")))
REPLACEMENTS = ("nemo_generate", "megatron_gpt_eval", "triton_deploy", "pai_predict", "mindspeed")


def arguments(name, function):
    """A line for each, so that adding one changes no other's."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for index, parameter in enumerate(parameters):
        place = f"{index}: " if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD else ""
        yield f"{name}({place}{parameter.replace(annotation=parameter.empty)})"


def members(name, value):
    yield name
    if inspect.isfunction(value) or inspect.ismethod(value):
        yield from arguments(name, value)
    if not inspect.isclass(value):
        return
    own_classes = [each for each in value.__mro__ if each.__module__.startswith("megarun")]
    if dataclasses.is_dataclass(value):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))
    if value is not megarun.LLM and any("__init__" in vars(each) for each in own_classes):
        yield from arguments(name, value.__init__)
    for member in {member for each in own_classes for member in vars(each)}:
        if not member.startswith("_"):
            yield from members(f"{name}.{member}", getattr(value, member))


def python_names():
    for module in (megarun, *(import_module(f"megarun.compat.{name}") for name in REPLACEMENTS)):
        for name in module.__all__:
            yield from members(f"{module.__name__}.{name}", getattr(module, name))
    for method in (Tokenizer.encode, Tokenizer.decode):
        yield from members(f"megarun.LLM.tokenizer.{method.__name__}", method)
    for name, kind in (("megarun.Options", megarun.Options), ("megarun.load", Settings)):
        yield from (f"{name}({field.name}={field.default!r})" for field in dataclasses.fields(kind))


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        for parameter in command.params:
            for spelling in (*parameter.opts, *parameter.secondary_opts):
                yield f"megarun {name} {spelling}"
    for name in ("nemo_generate", "triton_deploy", "pai_predict"):
        parser = import_module(f"megarun.compat.{name}").build_parser()
        yield from (f"{name} {flag}" for flag in parser._option_string_actions)
    (defaults,) = Path(megarun.__file__).parent.rglob("megatron_gpt_inference.yaml")
    yield from keys("megatron_gpt_eval ", OmegaConf.to_container(OmegaConf.load(defaults)))


def keys(prefix, config):
    for key, value in config.items():
        yield from keys(f"{prefix}{key}.", value) if isinstance(value, dict) else [prefix + key]


def routes():
    with megarun.load(LLAMA3.path) as llm:
        service = Service(llm, ServerSettings())
        document = build_app(service, {}).openapi()
        names = [each.name for each in service.metrics.registry.collect()]
    yield from (f"metric {name}" for name in names if name.startswith("megarun_"))
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            yield (route := f"{method.upper()} {path}")
            for content in operation.get("requestBody", {}).get("content", {}).values():
                yield from (f"{route} {field}" for field in content["schema"].get("properties", ()))


def is_shown(line):
    """Routes and replaced tools have their originals' manuals, which ours points to."""
    if not re.match(r"megarun(\.(?!compat)\w+[.(]| \w+ -)", line):
        return True
    name = re.sub(r"=.*|\)$", "", line).replace("-", "_")
    return re.findall(r"\w+", name)[-1].lstrip("_").removeprefix("no_") in MANUAL_WORDS


def surface():
    return set(filter(is_shown, (*python_names(), *commands(), *routes())))


def test_the_public_surface_is_the_recorded_one():
    recorded, present = set(RECORD.read_text().splitlines()), surface()
    assert not sorted(recorded - present), "programs use these: keep them, or see CHANGELOG.md"
    assert not sorted(present - recorded), f"add these lines to {RECORD.name}, or make them private"
