"""`megarun generate`."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Annotated

import typer

from megarun.cli.flags import Model, ModelFlags, with_shared_flags
from megarun.cli.prompts import AsIds, AsJson, System, message, opening_messages, to_prompt
from megarun.cli.terminal import note, read_text, speed, write, write_faint, write_json
from megarun.errors import OptionError
from megarun.options import Options
from megarun.results import Choice, Delta, Result
from megarun.text.tokenizer import MissingTokenizer

if TYPE_CHECKING:
    from megarun.frontend.generation import Generation
    from megarun.llm import LLM


@with_shared_flags
def generate(
    model: Model,
    prompts: Annotated[
        list[str] | None,
        typer.Argument(help="The texts to continue. With none, or -, all of stdin is one."),
    ] = None,
    *,
    chat: Annotated[bool, typer.Option("--chat", help="Ask through the chat template.")] = False,
    system: System = None,
    as_ids: AsIds = False,
    as_json: AsJson = False,
    options: Options,
    flags: ModelFlags,
) -> None:
    """Continue each prompt."""
    from megarun.frontend.prompts import for_each_prompt

    chat = chat or system is not None
    if chat and as_ids:
        raise OptionError("--ids does not work with --chat or --system, which take text")
    texts = [read_text("-") if text == "-" else text for text in prompts or ["-"]]
    flags.require_picked_adapter(options.adapter)
    if chat or options.constraint_name:
        options = options.unlimited_by_default()
    with flags.load(model) as llm:

        def make_task(text: str) -> "Generation":
            if chat:
                conversation = [*opening_messages(system), message("user", text)]
                return llm.frontend.chat(conversation, options)
            return llm.frontend.generate(to_prompt(text, as_ids, llm.tokenizer), options)

        tasks = for_each_prompt(make_task, texts)
        start = time.perf_counter()
        if as_json or options.asks_for_logprobs or options.expert_routes:
            for index, result in enumerate(_finished(llm, tasks)):
                write_json({"index": index, "prompt": texts[index]} | result.to_json())
        elif len(tasks) == options.n == 1:
            write_faint("" if chat or as_ids else texts[0])
            _stream(llm, tasks[0])
        else:
            for text, result in zip(texts, _finished(llm, tasks), strict=True):
                _show(llm, f"{text}\n" if chat or as_ids else text, result)
        seconds = time.perf_counter() - start
    choices = [choice for task in tasks for choice in task.result().choices]
    note(speed(sum(len(choice.token_ids) for choice in choices), seconds))
    if options.max_tokens is None and any(choice.finish_reason == "length" for choice in choices):
        note("The text was stopped at the default length; --max-tokens allows more.")


def _finished(llm: "LLM", tasks: Sequence["Generation"]) -> Iterator[Result]:
    with closing(llm.driver.run(tasks)) as finished:
        yield from (task.result() for task in finished)


def _stream(llm: "LLM", task: "Generation") -> None:
    with closing(llm.driver.stream(task)) as deltas:
        for index, delta in enumerate(deltas):
            write(_visible(llm, delta, is_first=index == 0))
    write("\n")


def _show(llm: "LLM", prompt: str, result: Result) -> None:
    for choice in result.choices:
        write_faint(prompt)
        write(_visible(llm, choice, is_first=True))
        write_faint("" if choice.score is None else f"  [score {choice.score:.4f}]")
        write("\n\n" if sys.stdout.isatty() else "\n")


def _visible(llm: "LLM", answer: Choice | Delta, is_first: bool) -> str:
    """Its text, or its ids if there is no tokenizer."""
    if not isinstance(llm.tokenizer, MissingTokenizer):
        return answer.text
    spelt = "".join(f" {token_id}" for token_id in answer.token_ids)
    return spelt.lstrip() if is_first and not sys.stdout.isatty() else spelt
