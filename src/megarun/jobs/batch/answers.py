"""Answers rows with a model that this process has loaded."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch

from megarun import __version__
from megarun.errors import MegarunError, PromptError
from megarun.frontend.requests import Frontend
from megarun.frontend.tasks import Task
from megarun.jobs.batch.fingerprint import fingerprint
from megarun.jobs.batch.output import Line, to_line
from megarun.jobs.batch.rows import Fields, Row
from megarun.jobs.batch.spec import BatchSpec, Question, is_conversation
from megarun.llm import LLM
from megarun.results import Result, Score
from megarun.settings import Settings
from megarun.text.chat import render_chat
from megarun.text.tokenizer import MissingTokenizer

# Bad rows wait in memory for the good rows before them. Past this many, we let those finish.
_MAX_WAITING_ROWS = 16384


@dataclass(frozen=True)
class Origin:
    """What answers come from."""

    model: dict[str, str]
    runtime: dict[str, Any]  # what can change an answer's last bits, and so a sample
    save: dict[str, str]  # its version and path


class Answerer(Protocol):
    def origin(self) -> Origin: ...

    def check(self, job: BatchSpec) -> None:
        """Raises if the job's own options do not suit the model, whatever the row."""

    def answer(self, job: BatchSpec, rows: Iterable[Row]) -> Generator[Line]:
        """One line for each row, in order. Only a bounded number of rows are read ahead."""


class LocalAnswerer:
    def __init__(self, llm: LLM, settings: Settings) -> None:
        self._llm = llm
        self._settings = settings

    def origin(self) -> Origin:
        settings, checkpoint = self._settings, self._llm.checkpoint
        on_gpu = settings.device != "cpu" and torch.cuda.is_available()
        saved_dtype = str(checkpoint.dtype).removeprefix("torch.")
        runtime = {
            "device": "cuda" if on_gpu else "cpu",
            "dtype": saved_dtype if settings.dtype == "auto" else settings.dtype,
            **{name: getattr(settings, name) for name in ("fp8", "tp", "pp", "ep", "cp")},
            "context": self._llm.max_length,
            "megarun": __version__,
        }
        save = {"version": checkpoint.version, "path": str(checkpoint.path)}
        return Origin(fingerprint(checkpoint), runtime, save)

    def check(self, job: BatchSpec) -> None:
        _make_task(self._llm.frontend, job, Question([0], job.options))

    def answer(self, job: BatchSpec, rows: Iterable[Row]) -> Generator[Line]:
        remaining = iter(rows)
        waiting = deque[Row | Line]()  # a row that is running, or the line of one that is bad
        while True:
            with closing(self._llm.driver.run(self._tasks(job, remaining, waiting))) as finished:
                for task in finished:
                    while isinstance(row := waiting.popleft(), Line):
                        yield row
                    yield to_line(row, self._answer(job, task))
            # Tasks stop short of the last row only just after a bad one.
            if not waiting:
                return
            yield from (line for line in waiting if isinstance(line, Line))
            waiting.clear()

    def _tasks(
        self, job: BatchSpec, rows: Iterator[Row], waiting: deque[Row | Line]
    ) -> Iterator[Task[Any]]:
        for row in rows:
            try:
                task = _make_task(self._llm.frontend, job, job.question(row))
            except MegarunError as error:
                waiting.append(to_line(row, {"error": str(error)}))
                if len(waiting) > _MAX_WAITING_ROWS:
                    return
            else:
                waiting.append(row)
                yield task

    def _answer(self, job: BatchSpec, task: Task[Any]) -> Fields:
        try:
            result = task.result()
        except MegarunError as error:
            return {"error": str(error)}
        if isinstance(result, Result):
            has_text = not isinstance(self._llm.tokenizer, MissingTokenizer)
            return _generated(result, details=job.details or not has_text)
        return result.to_json() if isinstance(result, Score) else {"rewards": result}


def _make_task(frontend: Frontend, job: BatchSpec, question: Question) -> Task[Any]:
    prompt, options, context, tools = question
    if prompt == "" and not options.add_bos:
        raise PromptError("the prompt is empty; give some text, or set add_bos")
    if is_conversation(prompt):
        if job.task == "generate":
            return frontend.chat(prompt, options, tools=tools)
        prompt = frontend.tokenizer.encode(
            render_chat(frontend.tokenizer, prompt, tools=tools, add_generation_prompt=False)
        )
    match job.task:
        case "generate":
            return frontend.generate(prompt, options)
        case "score":
            return frontend.score(prompt, context, options)
        case "reward":
            assert job.marker
            return frontend.step_rewards(prompt, job.marker, job.reward_tokens, options.add_bos)


def _generated(result: Result, details: bool) -> Fields:
    """The text alone, unless the options ask for more."""
    choice = result.choices[0]
    is_plain = len(result.choices) == 1 and choice.logprobs is None and not result.prompt_score
    if is_plain and not details:
        return {"text": result.text}
    # The record names the save, once. A row is the same whichever copy of a model made it.
    return replace(result, version=None).to_json()
