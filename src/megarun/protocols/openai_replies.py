"""OpenAI's replies. A whole choice is written by the same code as each piece of a stream."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from megarun.frontend.generation import Generation
from megarun.protocols.tokens import Speller, by_label, finite, label, token_bytes
from megarun.results import Alternatives, Choice, Delta
from megarun.text.tokenizer import Tokenizer

Json = dict[str, Any]


class Reply(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: str, tokenizer: Tokenizer, tasks: Sequence[Generation]) -> None:
        self.tasks = tasks
        self._tokenizer = tokenizer
        self._header = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._num_new_tokens = 0

    def whole(self) -> Json:
        choices = [
            self._choice(row, choice)
            for row, task in enumerate(self.tasks)
            for choice in task.result().choices
        ]
        return self._header | {"object": self.whole_object, "choices": choices, **self._usage()}

    def chunk(self, row: int, delta: Delta) -> Json:
        return self._header | {"object": self.chunk_object, "choices": [self._choice(row, delta)]}

    def usage_chunk(self) -> Json:
        return self._header | {"object": self.chunk_object, "choices": [], **self._usage()}

    def _usage(self) -> Json:
        num_prompt_tokens = sum(len(task.request.prompt) for task in self.tasks)
        usage = {
            "prompt_tokens": num_prompt_tokens,
            "completion_tokens": self._num_new_tokens,
            "total_tokens": num_prompt_tokens + self._num_new_tokens,
        }
        return {"usage": usage}

    def _choice(self, row: int, piece: Choice | Delta) -> Json:
        task = self.tasks[row]
        index = row * task.request.options.n + piece.index
        self._num_new_tokens += len(piece.token_ids)
        fields = {"index": index, **self._content(task, index, piece)}
        fields |= {"finish_reason": piece.finish_reason, "token_ids": piece.token_ids}
        if isinstance(piece, Choice) and piece.score is not None:
            fields["score"] = piece.score
        return fields

    @abstractmethod
    def _content(self, task: Generation, index: int, piece: Choice | Delta) -> Json: ...


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(
        self, model: str, tokenizer: Tokenizer, tasks: Sequence[Generation], echo: bool
    ) -> None:
        super().__init__(model, tokenizer, tasks)
        self._echo = echo
        self._choices: dict[int, _CompletionChoice] = {}

    def _content(self, task: Generation, index: int, piece: Choice | Delta) -> Json:
        if index not in self._choices:
            self._choices[index] = _CompletionChoice(self._tokenizer, task, self._echo)
        return self._choices[index].write(piece)


class _CompletionChoice:
    """`text_offset` indexes the choice's text, in which a hidden special token takes no room."""

    def __init__(self, tokenizer: Tokenizer, task: Generation, echo: bool) -> None:
        options, prompt = task.request.options, task.request.prompt
        self._tokenizer, self._task = tokenizer, task
        self._owes_prompt = echo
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
        score = self._task.prompt_score() if prompt else None
        tokens = zip(
            prompt + piece.token_ids,
            prompt_texts + self._speller.spell(piece.token_ids, bool(piece.finish_reason)),
            [*(score.logprobs if score else ()), *piece.logprobs],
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
        if token_id in self._hidden:
            text = label(self._tokenizer, token_id)
        if logprob is None:
            return text, None, None, offset
        # As at OpenAI, the alternatives always include the token itself.
        alternatives = (top or {}) | {token_id: logprob}
        labelled = by_label(self._tokenizer, alternatives, {token_id: text})
        return text, finite(logprob), labelled, offset


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: str, tokenizer: Tokenizer, tasks: Sequence[Generation]) -> None:
        super().__init__(model, tokenizer, tasks)
        self._begun: set[int] = set()

    def _content(self, task: Generation, index: int, piece: Choice | Delta) -> Json:
        role = {} if index in self._begun else {"role": "assistant"}
        self._begun.add(index)
        message = {
            "message" if isinstance(piece, Choice) else "delta": role | {"content": piece.text}
        }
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
        return {
            "token": label(self._tokenizer, token_id),
            "logprob": finite(logprob),
            "bytes": list(token_bytes(self._tokenizer, token_id)),
        }
