"""Pai-Megatron-Patch's GPTPredictor, as a script and as a class, and its generation functions."""

import sys
from typing import Any

from megarun.cli.running import run_program
from megarun.cli.terminal import note
from megarun.compat.megatron.arguments import build_parser as build_parser
from megarun.compat.megatron.arguments import (
    current_args,
    get_args,
    get_patch_args,
    initialize_megatron,
)
from megarun.compat.megatron.generation import (
    beam_search_and_post_process,
    generate_and_post_process,
)
from megarun.compat.megatron.loading import load_model
from megarun.compat.pai.job import run_job
from megarun.errors import PromptError
from megarun.launch.cluster.roles import on_rank_0
from megarun.llm import LLM

__all__ = [
    "GPTPredictor",
    "beam_search_and_post_process",
    "generate_and_post_process",
    "get_args",
    "get_model",
    "get_patch_args",
    "initialize_megatron",
]


class GPTPredictor:
    """A subclass's `model_provider` is never called: the checkpoint and flags name the model."""

    def predict(self) -> None:
        """Does the file job of the global arguments. If rows fail, it raises once all are done."""
        if num_failed := on_rank_0(lambda: run_job(current_args())):
            raise PromptError(_describe_failures(num_failed))


def get_model(model_provider: Any = None, *settings: Any, **keywords: Any) -> list[LLM]:
    """The model that `--load` names, with its weights already in it."""
    return [load_model(current_args())]


def _describe_failures(count: int) -> str:
    return f"{count} of the rows failed; the others have been written"


def _run_script() -> None:
    if num_failed := run_job(current_args()):
        note(_describe_failures(num_failed))
        sys.exit(1)


def main() -> None:
    run_program(_run_script)


if __name__ == "__main__":
    main()
