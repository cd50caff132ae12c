"""Pai-Megatron-Patch's GPTPredictor, as a script and as a class, and its generation functions."""

import json
import logging
import sys
from argparse import Namespace
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import starmap, tee
from pathlib import Path
from typing import Any

from megarun.cli.flags import output_path
from megarun.cli.terminal import note, run_program, write
from megarun.compat.megatron_lm import (
    beam_search_and_post_process,
    current_args,
    generate_and_post_process,
    get_args,
    get_patch_args,
    initialize_megatron,
    load_model,
)
from megarun.compat.megatron_lm import build_parser as build_parser
from megarun.engine.frontend.prompts import to_token_ids
from megarun.engine.launch.roles import on_rank_0
from megarun.errors import MegarunError, OptionError, PromptError
from megarun.fields import integer
from megarun.jobs.batch.answers import LocalAnswerer
from megarun.jobs.batch.job import run_batch
from megarun.jobs.batch.output import Line, to_line
from megarun.jobs.batch.record import writing
from megarun.jobs.batch.rows import Fields, Row
from megarun.jobs.batch.source import Source
from megarun.jobs.batch.spec import BatchSpec
from megarun.llm import LLM
from megarun.options import Options
from megarun.protocols.translation import named_as
from megarun.settings import Settings

logger = logging.getLogger(__name__)

_FIELD = "query"
_FLAG_NAMES = {
    "max_tokens": "--out-seq-length",
    "top_k": "--top-k",
    "top_p": "--top-p",
    "repetition_penalty": "--repetition-penalty",
}

__all__ = [
    "GPTPredictor",
    "beam_search_and_post_process",
    "generate_and_post_process",
    "get_args",
    "get_model",
    "get_patch_args",
    "initialize_megatron",
]


def run_job(args: Namespace) -> int:
    """Returns how many rows failed."""
    if not args.text_generate_input_file:
        load_model(args).close()
        return 0
    if not args.text_generate_output_file:
        raise OptionError("--text-generate-input-file needs --text-generate-output-file")
    integer(1)("--micro-batch-size", args.micro_batch_size)
    if args.seq_length is not None:
        integer(1)("--seq-length", args.seq_length)
    job, output = _describe_job(args), output_path(Path(args.text_generate_output_file))
    advice = f'each line should be like {{"{_FIELD}": "Hello"}}'
    source = Source(Path(args.text_generate_input_file), "jsonl", job, advice)
    if args.text_generate_output_format == "jsonl":
        model = _load(args, source)
        return run_batch(job, source, output, model, overwrite=args.overwrite).num_errors
    return _write_text(args, job, source, output)


def _describe_job(args: Namespace) -> BatchSpec:
    with named_as(_FLAG_NAMES):
        options = Options(
            max_tokens=args.out_seq_length,
            temperature=args.temperature,
            top_k=args.top_k,
            top_p=args.top_p,
            repetition_penalty=args.repetition_penalty,
            divide_only_penalty=True,
            seed=args.seed,
        )
    # With `max_length` on its record, a run is not resumed with prompts cut at another place.
    return BatchSpec(
        options=options, prompt_field=_FIELD, options_field="", max_length=args.seq_length
    )


def _write_text(args: Namespace, job: BatchSpec, source: Source, output: Path) -> int:
    """A row that failed is an empty line, so that the later ones keep their places."""
    if output.exists() and output.samefile(source.path):
        raise MegarunError(f"{output} is the input; name another output")
    with writing(output):
        output.open("a").close()  # fails before the wait for the model, and spoils nothing
    num_failed = 0
    with _load(args, source) as predictor:
        predictor.check(job)
        with writing(output), output.open("w", encoding="utf-8") as file:
            for _, answer in predictor.predict(job, source.rows()):
                print(answer.get("text", ""), file=file, flush=True)
                num_failed += "error" in answer
    return num_failed


@contextmanager
def _load(args: Namespace, source: Source) -> Iterator["_Predictor"]:
    with load_model(args) as llm:
        yield _Predictor(llm, args, source.num_rows)


class _Predictor(LocalAnswerer):
    """Cuts each prompt to fit, and answers with the prompt and its continuation together."""

    def __init__(self, llm: LLM, args: Namespace, num_rows: int) -> None:
        super().__init__(llm, Settings())
        self._tokenizer, self._context = llm.tokenizer, llm.max_length
        self._batch_size, self._num_rows = args.micro_batch_size, num_rows
        room = llm.max_length - args.out_seq_length
        self._max_prompt_tokens = min(room, args.seq_length or room)

    def check(self, job: BatchSpec) -> None:
        if self._max_prompt_tokens < 1:
            raise OptionError(
                f"--out-seq-length {job.options.max_tokens} leaves no room for a prompt "
                f"in a context of {self._context} tokens"
            )
        self._tokenizer.encode("")  # fails if there is no tokenizer

    def answer(self, job: BatchSpec, rows: Iterable[Row]) -> Generator[Line]:
        yield from starmap(to_line, self.predict(job, rows))

    def predict(self, job: BatchSpec, rows: Iterable[Row]) -> Generator[tuple[Row, Fields]]:
        rows, ahead = tee(rows)
        encoded = (self._encode(job, row) for row in ahead)
        with closing(super().answer(replace(job, details=True), encoded)) as lines:
            for row, line in zip(rows, lines, strict=True):
                if line.error:
                    logger.error("Row %d failed: %s", row.position, line.error)
                    yield row, {"error": line.error}
                    continue
                fields = json.loads(line.data)
                text = self._tokenizer.decode(fields["prompt_token_ids"] + fields["token_ids"])
                self._show(row.position, text)
                yield row, {"text": text.replace("<|endoftext|>", "")}

    def _encode(self, job: BatchSpec, row: Row) -> Row:
        try:
            query = job.prompt_of(row)
            if not isinstance(query, str):
                raise PromptError(f"{_FIELD} must be text")
            token_ids = to_token_ids(self._tokenizer, query, add_bos=None)
        except PromptError as error:
            return Row(row.position, {}, str(error))
        if len(token_ids) > self._max_prompt_tokens:
            logger.warning(
                "Warning: row %d is cut from %d tokens to its first %d.",
                *(row.position, len(token_ids), self._max_prompt_tokens),
            )
        return Row(row.position, {_FIELD: token_ids[: self._max_prompt_tokens]})

    def _show(self, index: int, text: str) -> None:
        """The original counts a batch's first row as it reads it, and prints texts at the last."""
        count = "" if index % self._batch_size else f"processed {index} examples\n"
        is_alone = self._batch_size == 1 or index == self._num_rows - 1
        write(f"{text}\n{count}" if is_alone else f"{count}{text}\n")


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
