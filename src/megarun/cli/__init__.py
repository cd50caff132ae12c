"""The `megarun` command. Each subcommand imports what is heavy only when it runs."""

import re
import sys
from difflib import get_close_matches
from itertools import pairwise, takewhile

import typer

from megarun import __version__
from megarun.cli import batch, checkpoint, diff, eval, generate, machine, score, serve
from megarun.cli.help import ShortHelp
from megarun.cli.serve import TakesVllmFlags
from megarun.cli.terminal import run_program
from megarun.errors import OptionError
from megarun.settings import FP8_RECIPES

_TRUTH_VALUES = "true false True False TRUE FALSE yes no on off 0 1".split()
_LIKE_AN_FP8_RECIPE = re.compile(
    rf"\S*(wise|fp[48]|e\dm\d)|per.?\w+|hybrid|dynamic|static|block|current|auto|none"
    rf"|{'|'.join(_TRUTH_VALUES)}",
)

app = typer.Typer(
    help="Generate, score and serve from Megatron-LM and NeMo checkpoints, as training left them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help", "--help-all"]},
)
for command in (
    generate.generate,
    generate.chat,
    score.score,
    batch.batch,
    eval.evaluate,
    eval.audit,
    serve.serve,
    checkpoint.inspect,
    checkpoint.export,
    checkpoint.verify,
    diff.diff,
    machine.bench,
):
    app.command(
        "eval" if command is eval.evaluate else None,
        cls=TakesVllmFlags if command is serve.serve else ShortHelp,
        no_args_is_help=True,
    )(command)
app.command(cls=ShortHelp)(machine.doctor)  # it runs with no arguments


@app.callback(invoke_without_command=True)
def _start(version: bool = typer.Option(False, "--version", help="Print the version.")) -> None:
    if version:
        print(__version__)
        raise typer.Exit


def _with_fp8_recipe(arguments: list[str]) -> list[str]:
    """`--fp8` may come without a value, which Typer cannot express."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    return [
        f"--fp8={FP8_RECIPES[0]}"
        if index < end and word == "--fp8" and following not in FP8_RECIPES
        else word
        for index, (word, following) in enumerate(pairwise([*arguments, ""]))
    ]


def _refuse_stray_values(arguments: list[str]) -> None:
    """After a flag that takes no such value, it would be read as a prompt or a path."""
    command = getattr(typer.main.get_command(app), "commands", {}).get(next(iter(arguments), ""))
    switches = {
        spelling
        for parameter in (command.params if command else ())
        if getattr(parameter, "is_flag", False)
        for spelling in (*parameter.opts, *parameter.secondary_opts)
    }
    for word, following in pairwise(takewhile("--".__ne__, arguments)):
        as_prompt = "if that is a prompt, put it before the flag"
        if word in switches and following in _TRUTH_VALUES:
            raise OptionError(f"{word} takes no value, and {following!r} follows it; {as_prompt}")
        is_recipe_like = _LIKE_AN_FP8_RECIPE.fullmatch(following) or get_close_matches(
            following, FP8_RECIPES
        )
        if word == "--fp8" and following not in FP8_RECIPES and is_recipe_like:
            recipes = ", ".join(FP8_RECIPES)
            raise OptionError(f"--fp8 takes one of {recipes}, not {following!r}; {as_prompt}")


def _run(arguments: list[str]) -> None:
    if any(word in _TRUTH_VALUES or word == "--fp8" for word in arguments):
        _refuse_stray_values(arguments)
    app(_with_fp8_recipe(arguments), prog_name="megarun")


def main() -> None:
    run_program(lambda: _run(sys.argv[1:]))
