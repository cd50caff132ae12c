"""OpenAI's replies. A whole choice is written by the same code as each piece of a stream."""

import time
import uuid
from abc import abstractmethod
from dataclasses import replace
from itertools import islice
from typing import Any, ClassVar

from megarun.engine.frontend.tasks import Generation
from megarun.engine.scheduler.messages import LogprobRow
from megarun.errors import OptionError, refuse_unknown
from megarun.protocols.openai import ChatRequest, CompletionRequest, GenerationRequest
from megarun.protocols.replies import (
    DONE,
    Event,
    Json,
    Reply,
    Served,
    Speller,
    by_label,
    call_pieces,
    finite,
    label,
    new_call_id,
    token_bytes,
)
from megarun.protocols.translation import assistant_call, joined_text
from megarun.protocols.wire import Problem
from megarun.results import Alternatives, Choice, Delta
from megarun.text.tokenizer import Tokenizer


def start_reply(served: Served, route: str, body: Any) -> Reply:
    """For a line of a batch file. Run its `tasks`, then take its `whole()`."""
    refuse_unknown("route", [route], ("/v1/chat/completions", "/v1/completions"))
    reply: Reply = (
        CompletionReply(served, CompletionRequest.parse(body))
        if route == "/v1/completions"
        else ChatReply(served, ChatRequest.parse(body))
    )
    if reply.is_streamed:
        raise OptionError("stream does not work in a batch")
    return reply


class ChoicesReply(Reply):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    tells_abort = True

    def __init__(self, served: Served, body: GenerationRequest) -> None:
        super().__init__(served, body.tasks(served), body.stream)
        self._tokenizer = served.llm.tokenizer
        self._stream_options = body.stream_options
        self._returns_prompt_ids = body.return_token_ids
        self._labels_by_id = body.return_tokens_as_token_ids
        self._num_prompt_alternatives = body.prompt_logprobs
        self._id = f"{self.id_prefix}-{body.request_id or uuid.uuid4().hex}"
        self._created = int(time.time())
        for task in self.tasks if body.prompt_logprobs is not None else ():
            task.request.prompt_report = replace(task.request.prompt_report, ranks=True)

    def whole(self) -> Json:
        choices = [
            self._choice(row, choice)
            for row, task in enumerate(self.tasks)
            for choice in task.result().choices
        ]
        return self._envelope(self.whole_object, choices) | self._usage()

    def events(self, row: int, delta: Delta) -> list[Event]:
        chunk = self._envelope(self.chunk_object, [self._choice(row, delta)], row)
        chunk["weights_version"] = delta.version  # the task may have moved on to newer weights
        has_usage = self._stream_options.get("continuous_usage_stats")
        return [Event(None, chunk | (self._usage() if has_usage else {}))]

    def last_events(self) -> list[Event]:
        if not self._stream_options.get("include_usage"):
            return [DONE]
        return [Event(None, self._envelope(self.chunk_object, []) | self._usage()), DONE]

    def failure_events(self, problem: Problem) -> list[Event]:
        return [Event(None, problem.for_openai()), DONE]

    def _envelope(self, kind: str, choices: list[Json], row: int = 0) -> Json:
        header = {"id": self._id, "created": self._created, "model": self._model, "object": kind}
        return header | {"choices": choices, "weights_version": self.tasks[row].version}

    def _usage(self) -> Json:
        usage = {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": self._num_new_tokens,
            "total_tokens": self._num_prompt_tokens + self._num_new_tokens,
            "prompt_tokens_details": {"cached_tokens": self._num_cached_tokens},
        }
        return {"usage": usage}

    def _choice(self, row: int, piece: Choice | Delta) -> Json:
        task = self.tasks[row]
        index = row * task.options.n + piece.index
        self._num_new_tokens += len(piece.token_ids)
        fields: Json = {"index": index, "finish_reason": piece.finish_reason}
        fields |= self._content(task, index, piece) | {"token_ids": piece.token_ids}
        # As in vLLM, the model's own end token is no reason.
        if piece.stop_reason is not None and piece.stop_reason not in self._tokenizer.end_ids:
            fields["stop_reason"] = piece.stop_reason
        if isinstance(piece, Choice):
            asked = {"score": piece.score, "expert_routes": piece.expert_routes}
            if len(piece.versions) > 1:
                fields["weights_versions"] = piece.versions
            fields |= {name: value for name, value in asked.items() if value is not None}
        return fields

    def _prompt_fields(self, task: Generation) -> Json:
        """vLLM's."""
        fields: Json = {"prompt_token_ids": task.request.prompt} if self._returns_prompt_ids else {}
        if self._num_prompt_alternatives is not None and (score := task.prompt_score()):
            ranked = map(self._ranked, score.token_ids[1:], task.prompt_logprob_rows)
            fields["prompt_logprobs"] = [None, *ranked]
        return fields

    def _ranked(self, token_id: int, row: LogprobRow) -> Json:
        """The token comes first."""
        ranks = {token_id: row.rank} | {each: rank for rank, each in enumerate(row.top, 1)}
        top = islice(row.top.items(), self._num_prompt_alternatives)
        shown = {token_id: row.logprob} | dict(top)
        return {
            str(each): {
                "logprob": finite(value),
                "rank": ranks[each],
                "decoded_token": label(self._tokenizer, each),
            }
            for each, value in shown.items()
        }

    @abstractmethod
    def _content(self, task: Generation, index: int, piece: Choice | Delta) -> Json: ...


class CompletionReply(ChoicesReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, served: Served, body: CompletionRequest) -> None:
        super().__init__(served, body)
        self.repeats_prompt = body.echo
        self._choices: dict[int, _CompletionChoice] = {}

    def _content(self, task: Generation, index: int, piece: Choice | Delta) -> Json:
        if index in self._choices:
            return self._choices[index].write(piece)
        choice = _CompletionChoice(self._tokenizer, task, self.repeats_prompt, self._labels_by_id)
        self._choices[index] = choice
        return choice.write(piece) | self._prompt_fields(task)


class _CompletionChoice:
    """`text_offset` indexes the choice's text, in which a hidden special token takes no room."""

    def __init__(self, tokenizer: Tokenizer, task: Generation, echo: bool, by_id: bool) -> None:
        options, prompt = task.options, task.request.prompt
        self._tokenizer, self._task = tokenizer, task
        self._owes_prompt, self._labels_by_id = echo, by_id
        self._hidden = frozenset() if options.keep_special_tokens else tokenizer.special_ids
        self._speller = Speller(tokenizer, () if echo else prompt, special=not self._hidden)
        self._offset = 0

    def write(self, piece: Choice | Delta) -> Json:
        prompt = self._task.request.prompt if self._owes_prompt else []
        self._owes_prompt = False
        prompt_texts = self._speller.spell(prompt)
        text = "".join(prompt_texts) + piece.text
        if piece.logprobs is None:
            return {"text": text, "logprobs": None}
        score = self._task.prompt_score() if prompt else None  # or it was aborted too soon
        tokens = zip(
            prompt + piece.token_ids,
            prompt_texts + self._speller.spell(piece.token_ids, bool(piece.finish_reason)),
            [*(score.logprobs if score else [None] * len(prompt)), *piece.logprobs],
            [
                *((score and score.top_logprobs) or [None] * len(prompt)),
                *(piece.top_logprobs or ()),
            ],
            strict=True,
        )
        rows = [self._describe(*token) for token in tokens]
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {"text": text, "logprobs": {n: [r[i] for r in rows] for i, n in enumerate(names)}}

    def _describe(
        self, token_id: int, text: str, logprob: float | None, top: Alternatives | None
    ) -> tuple[Any, ...]:
        offset = self._offset
        self._offset += len(text)
        if self._labels_by_id:
            text = f"token_id:{token_id}"
        elif token_id in self._hidden:
            text = label(self._tokenizer, token_id)
        if logprob is None:
            return text, None, None, offset
        # As at OpenAI, the alternatives always include the token itself.
        num_top = self._task.options.logprobs
        alternatives = dict(islice((top or {}).items(), num_top)) | {token_id: logprob}
        known = {each: f"token_id:{each}" for each in alternatives} if self._labels_by_id else {}
        labelled = by_label(self._tokenizer, alternatives, known | {token_id: text})
        return text, finite(logprob), labelled, offset


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, served: Served, body: ChatRequest) -> None:
        super().__init__(served, body)
        self._shows_reasoning = body.include_reasoning is not False
        last = body.messages[-1]
        is_echoed = body.echo and last["role"] == "assistant"
        self._echo = joined_text(last.get("content") or "", "a message") if is_echoed else ""
        self._owes_prompt_fields = True
        self._begun: set[int] = set()
        self._begun_calls: set[tuple[int, int]] = set()  # by choice and call
        self._have_called: set[int] = set()

    def _envelope(self, kind: str, choices: list[Json], row: int = 0) -> Json:
        fields = self._prompt_fields(self.tasks[0]) if self._owes_prompt_fields else {}
        self._owes_prompt_fields = False
        return super()._envelope(kind, choices) | fields

    def _message(self, index: int, piece: Choice | Delta) -> Json:
        message: Json = {"content": piece.content}
        if index not in self._begun:
            message = {"role": "assistant", "content": self._echo + piece.content}
            self._begun.add(index)
        if piece.reasoning and self._shows_reasoning:
            message |= dict.fromkeys(("reasoning", "reasoning_content"), piece.reasoning)
        for call in call_pieces(piece):
            place = {"index": call.index} if isinstance(piece, Delta) else {}
            described: Json = {"function": {"arguments": call.text}}
            if (index, call.index) not in self._begun_calls:
                described = assistant_call(new_call_id(), call.name, call.text)
                self._begun_calls.add((index, call.index))
            message.setdefault("tool_calls", []).append(place | described)
            message["content"] = message["content"] or None
            if call.is_last:
                self._have_called.add(index)
        return message

    def _content(self, task: Generation, index: int, piece: Choice | Delta) -> Json:
        name = "message" if isinstance(piece, Choice) else "delta"
        message: Json = {name: self._message(index, piece)}
        if piece.finish_reason == "stop" and index in self._have_called:
            message["finish_reason"] = "tool_calls"
        if piece.logprobs is None:
            return message | {"logprobs": None}
        tokens = zip(piece.token_ids, piece.logprobs, piece.top_logprobs or (), strict=True)
        content = [
            self._describe(token_id, logprob)
            | {"top_logprobs": [self._describe(*alternative) for alternative in top.items()]}
            for token_id, logprob, top in tokens
        ]
        return message | {"logprobs": {"content": content}}

    def _describe(self, token_id: int, logprob: float) -> Json:
        text = f"token_id:{token_id}" if self._labels_by_id else label(self._tokenizer, token_id)
        return {
            "token": text,
            "logprob": finite(logprob),
            "bytes": list(token_bytes(self._tokenizer, token_id)),
        }
