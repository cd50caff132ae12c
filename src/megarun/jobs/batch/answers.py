"""Answers rows with a model that this process has loaded."""

import hashlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch

from megarun import __version__
from megarun.checkpoint.adapters import read_adapters
from megarun.engine.frontend import pooling
from megarun.engine.frontend.prompts import bounded_token_ids
from megarun.engine.frontend.requests import Frontend
from megarun.engine.frontend.tasks import Task, join_scores
from megarun.engine.scheduler.messages import Request
from megarun.errors import MegarunError, OptionError, PromptError
from megarun.fields import integer
from megarun.jobs.batch.openai_rows import start_request
from megarun.jobs.batch.output import Line, to_line, to_reply_line
from megarun.jobs.batch.rows import Fields, Row, is_conversation, size_of
from megarun.jobs.batch.spec import BatchSpec, Question
from megarun.jobs.stored import changes_since_0_2, fingerprint
from megarun.llm import LLM
from megarun.protocols.translation import count_sequences
from megarun.results import Result
from megarun.settings import Settings
from megarun.text.chat import render_chat, template_of
from megarun.text.tokenizer import MissingTokenizer

# What is read ahead, for each replica: enough batches that one long answer does not leave the
# engine idle behind it, unless their prompts and other fields come to this many tokens.
_BATCHES_AHEAD = 8
_TOKENS_AHEAD = 1 << 22
_CHARACTERS_PER_TOKEN = 4

_ANSWER_SETTINGS = ("quantize", "cache_dtype", "arithmetic")
_PARTS = ("content", "reasoning", "tool_calls")


@dataclass(frozen=True)
class Origin:
    """What answers come from."""

    model: dict[str, str]
    runtime: dict[str, Any]  # what can change an answer's last bits, and so a sample
    save: dict[str, str]  # its version and path
    settings: dict[str, Any]  # those that change answers outright
    default_options: dict[str, Any]  # the model's own
    had_other_ids: bool  # in the version that began the job


class Answerer(Protocol):
    def origin(self, record_version: int) -> Origin: ...

    def check(self, job: BatchSpec) -> None:
        """Raises if the job's own options do not suit the model, whatever the row."""

    def answer(self, job: BatchSpec, rows: Iterable[Row]) -> Generator[Line]:
        """One line for each row, in order. Only a bounded number of rows are read ahead."""


class _Started(NamedTuple):
    tasks: Sequence[Task[Any]]  # none for a bad row
    line: Callable[[], Line]  # once they are done
    num_sequences: int
    num_tokens: int


class LocalAnswerer:
    def __init__(self, llm: LLM, settings: Settings) -> None:
        self._llm = llm
        self._settings = settings

    def origin(self, record_version: int) -> Origin:
        settings, checkpoint = self._settings, self._llm.checkpoint
        on_gpu = settings.device != "cpu" and torch.cuda.is_available()
        saved_dtype = str(checkpoint.dtype).removeprefix("torch.")
        runtime = {
            "device": "cuda" if on_gpu else "cpu",
            "dtype": saved_dtype if settings.dtype == "auto" else settings.dtype,
            **{name: getattr(settings, name) for name in ("fp8", "tp", "pp", "ep", "cp")},
            **({} if settings.kernels == "auto" else {"kernels": settings.kernels}),
            "context": self._llm.max_length,
            "megarun": __version__,
        }
        save = {"version": checkpoint.version, "path": str(checkpoint.path)}
        changed = {k: v for k, v in settings.changed().items() if k in _ANSWER_SETTINGS}
        if paths := settings.adapters:
            digests = map(_digest_adapter, read_adapters(paths, checkpoint))
            changed["adapters"] = dict(zip(paths, digests, strict=True))
        return Origin(
            fingerprint(checkpoint, record_version),
            runtime,
            save,
            changed,
            dict(checkpoint.default_options),
            record_version == 2 and changes_since_0_2(checkpoint)["ids"],
        )

    def check(self, job: BatchSpec) -> None:
        if job.chat or job.system is not None:
            template_of(self._llm.tokenizer)
        plain = job.options.replace(thinking_token_budget=None)
        _make_tasks(self._llm.frontend, job, Question([0], plain))
        if job.stride is not None:
            integer(1, self._llm.max_length - 1)("--stride", job.stride)

    def answer(self, job: BatchSpec, rows: Iterable[Row]) -> Generator[Line]:
        driver, limits = self._llm.driver, self._llm.frontend.limits
        spare_sequences = _BATCHES_AHEAD * limits.max_batch_size * limits.num_replicas
        spare_tokens = _TOKENS_AHEAD * limits.num_replicas
        remaining, window = iter(rows), deque[_Started]()
        try:
            while True:
                while spare_sequences > 0 and spare_tokens > 0 and (row := next(remaining, None)):
                    window.append(started := self._start(job, row))
                    spare_sequences -= started.num_sequences
                    spare_tokens -= started.num_tokens
                    for task in started.tasks:
                        driver.submit(task)
                if not window:
                    return
                while not all(task.is_done for task in window[0].tasks):
                    driver.step()
                oldest = window.popleft()
                spare_sequences += oldest.num_sequences
                spare_tokens += oldest.num_tokens
                yield oldest.line()
        finally:
            driver.cancel(task for started in window for task in started.tasks)

    def _start(self, job: BatchSpec, row: Row) -> _Started:
        write = to_reply_line if job.is_request(row) else to_line
        num_tokens = size_of(row) // _CHARACTERS_PER_TOKEN
        try:
            tasks, answer = self._tasks(job, row)
        except MegarunError as error:
            failed = write(row, {"error": str(error)})
            return _Started((), lambda: failed, 1, num_tokens)

        def line() -> Line:
            try:
                return write(row, answer())
            except MegarunError as error:
                return write(row, {"error": str(error)})

        requests = [task.request for task in tasks]
        num_tokens += sum(_count_held(request, self._llm.vocab_size) for request in requests)
        if job.task == "embed":
            num_rows = len(requests[0].prompt) if job.pooling == "all" else 1
            num_tokens += num_rows * self._llm.checkpoint.config.hidden_size // 8
        return _Started(tasks, line, sum(map(count_sequences, requests)), num_tokens)

    def _tasks(self, job: BatchSpec, row: Row) -> tuple[Sequence[Task[Any]], Callable[[], Fields]]:
        """And what makes the answer of them."""
        if job.is_request(row):
            options = job.request_options(row)
            reply = start_request(self._llm, row.fields, options, job.reasoning is not False)
            return reply.tasks, reply.whole
        question = job.question(row, self._llm.tokenizer.chat_template is not None)
        tasks = _make_tasks(self._llm.frontend, job, question)
        return tasks, lambda: self._answer(job, question, [task.result() for task in tasks])

    def _answer(self, job: BatchSpec, question: Question, results: list[Any]) -> Fields:
        result = results[0]
        match job.task:
            case "score":
                return join_scores(results).to_json()
            case "reward":
                return {"rewards": result}
            case "embed" | "classify":
                return {"embedding" if job.task == "embed" else "scores": result.tolist()}
        has_text = not isinstance(self._llm.tokenizer, MissingTokenizer)
        is_chat = is_conversation(question.prompt)
        is_split = is_chat and (job.reasoning is not False or bool(question.tools))
        return _generated(result, job.details or not has_text, is_split)


def _count_held(request: Request, vocab_size: int) -> int:
    """Its prompt and the bulk of what it reports, in tokens. A token's id weighs as 8 floats."""
    num_rows, num_top = len(request.prompt_rows), request.prompt_report.num_top
    count = len(request.prompt) + num_rows * num_top
    if request.prompt_report.vocabulary:
        count += (num_rows + request.max_tokens * count_sequences(request)) * vocab_size // 8
    return count


def _digest_adapter(adapter: Mapping[str, Any]) -> str:
    digest = hashlib.sha256()
    for name, low_rank in sorted(adapter.items()):
        digest.update(f"{name} {low_rank.scale:.10g}".encode())
        for factor in (low_rank.up, low_rank.down):
            digest.update(factor.float().contiguous().numpy().data)
    return digest.hexdigest()


def _make_tasks(frontend: Frontend, job: BatchSpec, question: Question) -> list[Task[Any]]:
    prompt, options, context, *_ = question
    if job.stride is not None and not is_conversation(prompt):
        return list(frontend.score_windows(prompt, context, options, job.stride))
    return [_make_task(frontend, job, question)]


def _make_task(frontend: Frontend, job: BatchSpec, question: Question) -> Task[Any]:
    prompt, options, context, tools, tool_choice = question
    if prompt == "" and not options.add_bos:
        raise PromptError("the prompt is empty; give some text, or set add_bos")
    is_chat = is_conversation(prompt)
    if job.task == "generate" and job.record_version >= 3 and (is_chat or options.constraint_name):
        options = options.unlimited_by_default()
    if is_chat and job.task == "generate":
        return frontend.chat(
            prompt,
            options,
            tools=tools,
            tool_choice=tool_choice,
            split_reasoning=job.reasoning is not False,
        )
    if is_chat and job.task == "score":
        if context is not None:
            raise OptionError("--context-field does not work with a conversation")
        return frontend.score_chat(prompt, options, tools=tools)
    if is_chat:
        text = render_chat(frontend.tokenizer, prompt, tools=tools, add_generation_prompt=False)
        prompt = bounded_token_ids(frontend.tokenizer, text, False, frontend.limits.max_length)
    match job.task:
        case "generate":
            return frontend.generate(prompt, options)
        case "score":
            return frontend.score(prompt, context, options)
        case "reward":
            assert job.marker
            return frontend.step_rewards(prompt, job.marker, job.reward_tokens, options.add_bos)
        case "embed":
            return pooling.embed(frontend, prompt, job.pooling, job.normalize, options)
        case "classify":
            return pooling.classify(frontend, prompt, job.pooling, options)


def _generated(result: Result, details: bool, is_split: bool) -> Fields:
    """The text and why it ended, unless the options ask for more."""
    choice = result.choices[0]
    extras = choice.logprobs, choice.expert_routes, result.prompt_score
    if details or len(result.choices) > 1 or any(extra is not None for extra in extras):
        # The record names the save, once. A row is the same whichever copy of a model made it.
        fields = replace(result, version=None).to_json()
    else:
        fields = {"text": result.text, "finish_reason": result.finish_reason}
    for each in (fields, *fields.get("choices", ())):  # a row's columns are a stored format
        for name in ("stop_reason",) if is_split else ("stop_reason", *_PARTS):
            each.pop(name, None)
    if not is_split:
        return fields
    # Every row has all three, so that a reader need not test for them.
    parts = choice.content, choice.reasoning, [vars(call) for call in choice.tool_calls]
    return fields | dict(zip(_PARTS, parts, strict=True))
