"""Answers to fixed prompts with fixed seeds, so that two saves differ only by their weights."""

from contextlib import closing
from pathlib import Path
from typing import Any

from megarun.engine.frontend.tasks import Task
from megarun.errors import MegarunError, OptionError, PromptError, summarize
from megarun.jobs.batch.readers import read_rows
from megarun.jobs.batch.rows import is_conversation
from megarun.jobs.batch.spec import BatchSpec, Question
from megarun.llm import LLM
from megarun.options import Options
from megarun.results import Result
from megarun.util import Advance

_DEFAULT_TOKENS = 64


def read_prompts(path: Path, options: Options) -> list[Question]:
    """The rows of `megarun batch`, each with a seed of its own."""
    spec, questions = BatchSpec(options=options.replace(seed=options.seed or 0)), []
    for row in read_rows(path):
        try:
            if loose := spec.loose_options(row):
                raise OptionError(f"move {summarize(loose)} into the row's `options`")
            questions.append(question := spec.question(row))
            if question.options.n > 1:
                raise OptionError("n is not for samples; repeat the prompt instead")
            if not question.prompt and not question.options.add_bos:
                raise PromptError("the prompt is empty; give some text, or set add_bos")
        except MegarunError as error:
            raise PromptError(f"{path}, row {row.position + 1}: {error}") from error
    if not questions:
        raise PromptError(f"{path} has no prompts")
    return questions


def draw_samples(
    llm: LLM, questions: list[Question], padding_ids: range, advance: Advance
) -> list[dict[str, Any]]:
    tasks = []
    for number, question in enumerate(questions, 1):
        try:
            tasks.append(_to_task(llm, question, padding_ids))
        except PromptError as error:
            raise PromptError(f"prompt {number}: {error}") from error
    samples = []
    with closing(llm.driver.run(tasks)) as finished:
        for question, task in zip(questions, finished, strict=True):
            result = task.result()
            answer = {
                name: getattr(result, name) for name in ("text", "token_ids", "finish_reason")
            }
            samples.append({"prompt": question.prompt, "seed": question.options.seed} | answer)
            advance(1)
    return samples


def without_padding(options: Options, padding_ids: range) -> Options:
    """Draws what a model without those rows would."""
    if not padding_ids:
        return options
    bans = dict.fromkeys(padding_ids, float("-inf"))
    return options.replace(logit_bias={**(options.logit_bias or {}), **bans})


def _to_task(llm: LLM, question: Question, padding_ids: range) -> Task[Result]:
    options = without_padding(question.options, padding_ids)
    if options.max_tokens is None:
        most = max(_DEFAULT_TOKENS, options.min_tokens)
        options = options.replace(max_tokens=most, clamp_max_tokens=True)
    if is_conversation(question.prompt):
        return llm.frontend.chat(question.prompt, options, tools=question.tools)
    return llm.frontend.generate(question.prompt, options)
