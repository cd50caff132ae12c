"""The `megarun` command. Each subcommand imports what is heavy only when it runs."""

import sys
from itertools import pairwise

import typer

from megarun import __version__
from megarun.cli import (
    audit,
    batch,
    bench,
    chat,
    doctor,
    export,
    generate,
    inspect,
    score,
    serve,
    verify,
)
from megarun.cli.eval import evaluate
from megarun.cli.running import run_program
from megarun.cli.vllm_flags import TakesVllmFlags
from megarun.settings import FP8_RECIPES

app = typer.Typer(
    help="Generate, score and serve from Megatron-LM and NeMo checkpoints, as training left them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    generate.generate,
    chat.chat,
    score.score,
    batch.batch,
    evaluate,
    audit.audit,
    serve.serve,
    inspect.inspect,
    export.export,
    verify.verify,
    bench.bench,
):
    app.command(
        "eval" if command is evaluate else None,
        cls=TakesVllmFlags if command is serve.serve else None,
        no_args_is_help=True,
    )(command)
app.command()(doctor.doctor)  # it runs with no arguments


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


def main() -> None:
    run_program(lambda: app(_with_fp8_recipe(sys.argv[1:]), prog_name="megarun"))
