"""What the protocols that can stream have in common."""

import json
import secrets
import string
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from megarun.checkpoint.runs import names_another_save
from megarun.engine.frontend.tasks import Generation
from megarun.errors import summarize
from megarun.llm import LLM
from megarun.protocols.wire import Problem, Refusal
from megarun.results import Alternatives, CallPiece, Choice, Delta
from megarun.text.detokenizer import Detokenizer
from megarun.text.tokenizer import MissingTokenizer, Tokenizer

Json = dict[str, Any]
BlockKind = Literal["reasoning", "text", "call"]

# JSON has no infinity. This is the figure that OpenAI sends in its place.
LEAST_LOGPROB = -9999.0


class Event(NamedTuple):
    """A server-sent event."""

    name: str | None
    data: Json | str


DONE = Event(None, "[DONE]")


@dataclass(frozen=True)
class Served:
    """A model, as clients know it."""

    llm: LLM
    name: str
    splits_reasoning: bool = True  # for chats that do not say

    @property
    def adapters(self) -> Collection[str]:
        return self.llm.frontend.adapters

    def adapter_named(self, model: str) -> str | None:
        """Any name stands for the model itself, but another save's or a misspelt adapter's."""
        if model in self.adapters:
            return model
        if model in ("", self.name, self.llm.version):
            return None
        if names_another_save(model, self.llm.version):
            raise Refusal(404, f"{model[:64]!r} is not served; the save here is {self.llm.version}")
        if self.adapters:
            names = summarize(map(repr, (self.name, *self.adapters)), limit=16)
            raise Refusal(404, f"the model {model[:64]!r} does not exist; this server has {names}")
        return None


class Reply(ABC):
    """The tasks of one request, and the way from what they give to the protocol's values."""

    repeats_prompt = False
    tells_abort = False  # without a word for it, an aborted answer would look whole, so it fails

    def __init__(self, served: Served, tasks: Sequence[Generation], is_streamed: bool) -> None:
        self.tasks = tasks
        self.is_streamed = is_streamed
        self._model = tasks[0].options.adapter or served.name
        self._num_prompt_tokens = sum(len(task.request.prompt) for task in tasks)
        self._num_new_tokens = 0

    @property
    def _num_cached_tokens(self) -> int:
        return sum(task.num_cached_tokens for task in self.tasks)

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def events(self, row: int, delta: Delta) -> list[Event]: ...

    @abstractmethod
    def last_events(self) -> list[Event]: ...

    @abstractmethod
    def failure_events(self, problem: Problem) -> list[Event]: ...


@dataclass
class Block:
    index: int
    kind: BlockKind
    texts: list[str]
    id: str
    name: str = ""  # a call's, whose text is its arguments
    is_whole: bool = True  # a call is not until its last piece

    @property
    def text(self) -> str:
        return "".join(self.texts)


class BlockReply(Reply):
    """One answer, as a list of blocks: of reasoning, of text, and one for each call."""

    def __init__(self, served: Served, task: Generation, is_streamed: bool) -> None:
        super().__init__(served, [task], is_streamed)
        self._blocks: list[Block] = []
        self._last: Choice | Delta | None = None
        self._call_index: int | None = None  # of the call that the last block holds

    def whole(self) -> Json:
        (choice,) = self.tasks[0].result().choices
        self._add(choice)
        return self._summary()

    def events(self, row: int, delta: Delta) -> list[Event]:
        return (self._first_events() if self._last is None else []) + self._add(delta)

    def _add(self, piece: Choice | Delta) -> list[Event]:
        self._last = piece
        self._num_new_tokens += len(piece.token_ids)
        events: list[Event] = []
        calls = call_pieces(piece)
        if calls and calls[0].index == self._call_index:  # before the text that follows it
            events += self._add_call(calls.pop(0))
        events += self._add_text("reasoning", piece.reasoning)
        events += self._add_text("text", piece.content)
        for call in calls:
            events += self._add_call(call)
        if piece.finish_reason:
            events += [] if self._blocks else self._begin("text")
            events += self._end_events(self._blocks[-1])
        return events

    def _add_text(self, kind: BlockKind, text: str | None) -> list[Event]:
        if not text:
            return []
        events = [] if self._blocks and self._blocks[-1].kind == kind else self._begin(kind)
        self._blocks[-1].texts.append(text)
        return events + self._text_events(self._blocks[-1], text)

    def _add_call(self, call: CallPiece) -> list[Event]:
        events = [] if call.index == self._call_index else self._begin("call", call.name)
        self._call_index, self._blocks[-1].is_whole = call.index, call.is_last
        return events + self._add_text("call", call.text)

    def _begin(self, kind: BlockKind, name: str = "") -> list[Event]:
        events = self._end_events(self._blocks[-1]) if self._blocks else []
        self._blocks.append(Block(len(self._blocks), kind, [], new_call_id(), name, not name))
        self._call_index = None
        return events + self._start_events(self._blocks[-1])

    @abstractmethod
    def _summary(self) -> Json:
        """The reply as it stands."""

    @abstractmethod
    def _first_events(self) -> list[Event]: ...

    @abstractmethod
    def _start_events(self, block: Block) -> list[Event]: ...

    @abstractmethod
    def _text_events(self, block: Block, text: str) -> list[Event]: ...

    @abstractmethod
    def _end_events(self, block: Block) -> list[Event]: ...


def new_call_id() -> str:
    """Mistral's templates take nothing but nine letters or digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


def call_pieces(piece: Choice | Delta) -> list[CallPiece]:
    """In a whole choice, each call is one piece."""
    if isinstance(piece, Delta):
        return list(piece.call_pieces)
    return [
        CallPiece(index, call.name, json.dumps(call.arguments, ensure_ascii=False), True)
        for index, call in enumerate(piece.tool_calls)
    ]


def finite(logprob: float) -> float:
    return max(logprob, LEAST_LOGPROB)


def finite_values(logprobs: Iterable[float | None] | None) -> list[float]:
    """Without the first token's None."""
    return [finite(value) for value in logprobs or () if value is not None]


class Speller:
    """The text that each token adds, which is none if the model has no tokenizer."""

    def __init__(self, tokenizer: Tokenizer, after: Sequence[int] = (), special: bool = True):
        has_text = not isinstance(tokenizer, MissingTokenizer)
        self._detokenizer = Detokenizer(tokenizer, after, special) if has_text else None

    def spell(self, token_ids: Sequence[int], is_last: bool = True) -> list[str]:
        if self._detokenizer is None:
            return [""] * len(token_ids)
        return self._detokenizer.spell(token_ids, is_last)


def token_bytes(tokenizer: Tokenizer, token_id: int) -> bytes:
    return b"" if isinstance(tokenizer, MissingTokenizer) else tokenizer.token_bytes(token_id)


def label(tokenizer: Tokenizer, token_id: int, taken: Collection[str] = ()) -> str:
    """A token by itself: its text, else its bytes as OpenAI writes them, else its id."""
    data = token_bytes(tokenizer, token_id)
    try:
        text = data.decode()
    except UnicodeDecodeError:
        text = "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
    return text if text and text not in taken else f"token_id:{token_id}"


def by_label(
    tokenizer: Tokenizer, alternatives: Alternatives, known: Mapping[int, str] = {}
) -> dict[str, float]:
    """No two tokens share a label, so none hides another. `known` fixes some labels."""
    labelled: dict[str, float] = {}
    taken = set(known.values())
    for token_id, logprob in alternatives.items():
        text = known[token_id] if token_id in known else label(tokenizer, token_id, taken)
        labelled[text] = finite(logprob)
        taken.add(text)
    return labelled
