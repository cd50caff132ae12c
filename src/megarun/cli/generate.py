"""`megarun generate` and `megarun chat`."""

import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING, Annotated

import typer

from megarun.cli.flags import Model, ModelFlags, with_shared_flags
from megarun.cli.terminal import (
    AsIds,
    AsJson,
    System,
    decode_text,
    message,
    note,
    opening_messages,
    read_text,
    report_error,
    speed,
    to_prompt,
    write,
    write_faint,
    write_json,
)
from megarun.errors import OptionError, PromptError
from megarun.options import DEFAULT_MAX_TOKENS, Options
from megarun.results import Choice, Delta, Result
from megarun.text.tokenizer import MissingTokenizer

if TYPE_CHECKING:
    from megarun.engine.frontend.tasks import Generation
    from megarun.llm import LLM

_HELP = "/reset starts again, /exit or Ctrl-D leaves, and Ctrl-C cuts an answer short."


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
    from megarun.engine.frontend.prompts import for_each_prompt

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
    with llm._naming_fault(), closing(llm.driver.run(tasks)) as finished:
        yield from (task.result() for task in finished)


def _stream(llm: "LLM", task: "Generation") -> None:
    with llm._naming_fault(), closing(llm.driver.stream(task)) as deltas:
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


@with_shared_flags
def chat(
    model: Model,
    *,
    system: System = None,
    as_json: AsJson = False,
    options: Options,
    flags: ModelFlags,
) -> None:
    """Talk to a model through its chat template. Each line of input is one turn."""
    from megarun.text.chat import template_of

    if options.n > 1:
        raise OptionError("a conversation goes on from one answer; for --n, use generate --chat")
    flags.require_picked_adapter(options.adapter)
    with flags.load(model) as llm:
        template_of(llm.tokenizer)
        as_json = as_json or options.asks_for_logprobs or options.expert_routes
        session = _Session(llm, options, system, as_json)
        for line in filter(str.strip, _typed_lines() if sys.stdin.isatty() else _piped_lines()):
            if line.strip() in ("/exit", "/quit"):
                return
            if line.strip() == "/reset":
                session.turns = []
                continue
            try:
                session.answer(line)
            except PromptError as error:
                if not sys.stdin.isatty():
                    raise
                report_error(error)


class _Session:
    """Each turn sends the whole conversation, whose start the prefix cache still holds."""

    def __init__(self, llm: "LLM", options: Options, system: str | None, as_json: bool) -> None:
        self.turns: list[dict[str, str]] = []
        self._llm = llm
        self._options = options
        self._opening = opening_messages(system)
        self._as_json = as_json

    def answer(self, line: str) -> None:
        task, turns = self._fit([*self.turns, message("user", line)])
        if len(turns) <= len(self.turns):
            num_dropped = len(self.turns) + 1 - len(turns)
            note(f"The context is full: forgetting the oldest {num_dropped} messages.")
        start, hits_before = time.perf_counter(), self._llm.stats.num_cache_hit_tokens
        text, num_tokens = self._stream(task)
        self.turns = [*turns, message("assistant", text)]

        num_hits = self._llm.stats.num_cache_hit_tokens - hits_before
        is_cut = task.is_done and task.result().finish_reason == "length"
        note(
            f"{speed(num_tokens, time.perf_counter() - start)}; {num_hits} of "
            f"{len(task.request.prompt)} prompt tokens were cached"
            + ("; stopped at the token limit" if is_cut else "")
        )

    def _fit(self, turns: list[dict[str, str]]) -> tuple["Generation", list[dict[str, str]]]:
        """A task for as many of the last turns as leave room for an answer, and those turns."""
        from megarun.text.chat import render_chat

        llm, options, encode = self._llm, self._options, self._llm.tokenizer.encode
        usual_room = max(options.min_tokens, min(DEFAULT_MAX_TOKENS, llm.max_length // 4))
        longest = llm.max_length - (options.max_tokens or usual_room) - bool(options.add_bos)
        while True:
            messages = self._opening + turns
            if len(turns) == 1 or len(encode(render_chat(llm.tokenizer, messages))) <= longest:
                return llm.frontend.chat(messages, options.unlimited_by_default()), turns
            turns = turns[2:]

    def _stream(self, task: "Generation") -> tuple[str, int]:
        text, num_tokens = "", 0
        with _deferred_interrupt() as interrupted, closing(self._llm.driver.stream(task)) as deltas:
            for delta in deltas:
                text, num_tokens = text + delta.text, num_tokens + len(delta.token_ids)
                write("" if self._as_json else delta.text)
                if interrupted.is_set():
                    break
        if not self._as_json:
            write("\n")
        elif task.is_done:
            write_json(task.result().to_json())
        return text, num_tokens


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C only sets the event, since one in mid-step would cost the cache."""
    interrupted = threading.Event()

    def defer(*_: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, usual)

    usual = signal.signal(signal.SIGINT, defer)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, usual)


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` editing and history)
    note(_HELP)
    while True:
        try:
            yield input("\n> " if sys.stdout.isatty() else "")
        except KeyboardInterrupt:
            note(f"\n{_HELP}")
        except EOFError:
            note("")
            return


def _piped_lines() -> Iterator[str]:
    """Each as it arrives, so that a program can wait for one answer before it asks again."""
    for line in sys.stdin.buffer:
        yield from decode_text(line, "standard input").split("\n")
