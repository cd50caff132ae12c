"""The keywords of MindSpeed's `generate`, and the many shapes of what it returns."""

import logging
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import Any

import torch

from megarun.compat.mindspeed_templates import TEMPLATES
from megarun.engine.frontend.prompts import as_prompts, for_each_prompt, to_token_ids
from megarun.errors import OptionError, PromptError
from megarun.fields import integer
from megarun.llm import LLM
from megarun.options import Options
from megarun.protocols.translation import encode, fit_default, named_as
from megarun.results import Choice
from megarun.text.chat import render_chat
from megarun.text.tokenizer import Tokenizer

_DEFAULT_MAX_LENGTH = 128
_KEYWORD_NAMES = {"max_tokens": "max_new_tokens", "stop_token_ids": "eos_token_id"}

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Keywords:
    do_sample: bool = False
    top_k: int = 0
    top_p: float = 0.0
    temperature: float = 1.0
    max_new_tokens: int = 0  # wins if it is above 0
    max_length: int | None = None  # with the prompt
    num_beams: int = 1
    num_return_sequences: int = 1
    length_penalty: float = 1.0
    detokenize: bool = True
    include_input: bool = False
    stream: bool = False
    return_output_log_probs: bool = False
    truncate: bool = False


@dataclass
class _Row:
    prompt: list[int]
    max_tokens: int
    token_ids: list[int]
    distributions: torch.Tensor  # [at least len(token_ids), vocabulary], if asked for
    total_logprob: float = 0.0  # of a beam


class GenerateCall:
    """One call of `generate`. It is checked when it is made, even if it streams."""

    def __init__(
        self,
        llm: LLM,
        tokenizer: Any,
        keywords: Keywords,
        prompts: Sequence[Any],
        end_ids: list[int],
        seeds: Iterator[int | None],
    ) -> None:
        if keywords.num_beams != 1 and len(prompts) > 1:
            raise PromptError(f"beam search takes one prompt, not {len(prompts)}")
        self._llm, self._tokenizer, self._keywords = llm, tokenizer, keywords
        with named_as(_KEYWORD_NAMES):
            shared = _to_options(keywords).replace(ignore_eos=True, stop_token_ids=end_ids)
            self._prompts = for_each_prompt(lambda row: encode(llm, row, None), prompts)
            options = [
                shared.replace(max_tokens=self._max_tokens(prompt), seed=next(seeds))
                for prompt in self._prompts
            ]
            self._tasks = for_each_prompt(llm.frontend.generate, self._prompts, options)

    def finish(self) -> Any:
        return self._shape(self._run())

    def stream(self) -> Iterator[Any]:
        """The whole output so far, once for each step."""
        if self._keywords.num_beams > 1:
            # Which beams win is known only at the end, so their steps are played back.
            rows = self._run()
            for step in range(1, max(len(row.token_ids) for row in rows) + 1):
                yield self._shape(rows, step)
            return
        with closing(self._grow()) as steps:
            yield from map(self._shape, steps)

    def _max_tokens(self, prompt: list[int]) -> int:
        keywords = self._keywords
        if integer(0)("max_new_tokens", keywords.max_new_tokens):
            return keywords.max_new_tokens
        length = _DEFAULT_MAX_LENGTH if keywords.max_length is None else keywords.max_length
        if integer(1)("max_length", length) <= len(prompt):
            raise PromptError(
                f"max_length={length} counts the prompt, which has {len(prompt)} tokens; "
                "raise it, or set max_new_tokens"
            )
        room = length - len(prompt)
        return fit_default(self._llm, prompt, room) if keywords.max_length is None else room

    def _run(self) -> list[_Row]:
        with closing(self._llm.driver.run(self._tasks)) as finished:
            return [
                self._to_row(task.request.prompt, task.request.max_tokens, choice)
                for task in finished
                for choice in task.result().choices
            ]

    def _to_row(self, prompt: list[int], max_tokens: int, choice: Choice) -> _Row:
        full = (
            torch.empty(0)
            if choice.full_logprobs is None
            else torch.from_numpy(choice.full_logprobs)
        )
        total = (choice.score or 0) * len(choice.token_ids) ** self._keywords.length_penalty
        return _Row(prompt, max_tokens, choice.token_ids, full, total)

    def _grow(self) -> Generator[list[_Row]]:
        """The rows, each time that every unfinished one has gained a token."""
        width = self._llm.vocab_size if self._keywords.return_output_log_probs else 0
        rows = [
            _Row(request.prompt, request.max_tokens, [], torch.empty(request.max_tokens, width))
            for request in (task.request for task in self._tasks)
        ]
        with ExitStack() as stack:
            streams = [
                stack.enter_context(closing(self._llm.driver.stream(t))) for t in self._tasks
            ]
            for deltas in zip_longest(*streams):
                for row, delta in zip(rows, deltas, strict=True):
                    if delta and delta.full_logprobs is not None:
                        row.distributions[len(row.token_ids)] = torch.from_numpy(
                            delta.full_logprobs
                        )
                    row.token_ids += delta.token_ids if delta else []
                yield rows

    def _shape(self, rows: list[_Row], num_steps: int | None = None) -> Any:
        keywords = self._keywords
        num_steps = num_steps or max(len(row.token_ids) for row in rows)
        outputs = [self._output(row, num_steps, is_alone=len(rows) == 1) for row in rows]
        output = outputs[0] if len(rows) == 1 else outputs
        if not keywords.return_output_log_probs:
            return output
        if keywords.num_beams > 1:
            totals = torch.tensor([[row.total_logprob] for row in rows])
            return output, totals[0] if len(rows) == 1 else totals
        tables = [row.distributions[: len(row.token_ids)] for row in rows]
        return output, tables[0] if len(rows) == 1 else tables

    def _output(self, row: _Row, num_steps: int, is_alone: bool) -> Any:
        keywords, new_ids = self._keywords, row.token_ids[:num_steps]
        token_ids = row.prompt + new_ids if keywords.include_input else new_ids
        if keywords.detokenize:
            return self._tokenizer.decode(token_ids, skip_special_tokens=True)
        if keywords.truncate and not is_alone:
            return token_ids
        # A row that has stopped repeats its end token while the others go on.
        padding = new_ids[-1:] * (min(num_steps, row.max_tokens) - len(new_ids))
        return torch.tensor(token_ids + padding)


def _to_options(keywords: Keywords) -> Options:
    options = Options(temperature=keywords.temperature, top_k=keywords.top_k, top_p=keywords.top_p)
    if keywords.num_beams == 1:
        return options.replace(
            temperature=options.temperature if keywords.do_sample else 0,
            full_logprobs=bool(keywords.return_output_log_probs),
        )
    # Beams always use the temperature, but the filters only as a pair.
    if not (options.top_k > 1 and keywords.top_p):
        options = options.replace(top_k=None, top_p=None)
    num_beams = integer(1)("num_beams", keywords.num_beams)
    return options.replace(
        num_beams=num_beams,
        n=min(integer(1)("num_return_sequences", keywords.num_return_sequences), num_beams),
        length_penalty=keywords.length_penalty,
        sample_beams=bool(keywords.do_sample),
    )


class TransformersView:
    """A megarun tokenizer, with the members of transformers' that MindSpeed's callers use."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.bos_token_id, self.eos_token_id = tokenizer.bos_id, tokenizer.eos_id

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return to_token_ids(self._tokenizer, text, add_bos=None if add_special_tokens else False)

    def convert_tokens_to_ids(self, token: str) -> int | None:
        return self._ids_by_piece.get(token)

    @cached_property
    def _ids_by_piece(self) -> dict[str, int]:
        tokenizer = self._tokenizer
        return {tokenizer.piece(token_id): token_id for token_id in range(tokenizer.vocab_size)}

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        return self._tokenizer.decode(token_ids, skip_special_tokens)

    def apply_chat_template(
        self, conversation: Any, tokenize: bool = True, add_generation_prompt: bool = False
    ) -> str | list[int]:
        tokenizer = self._tokenizer
        text = render_chat(tokenizer, conversation, add_generation_prompt=add_generation_prompt)
        return tokenizer.encode(text) if tokenize else text


class Prompter:
    """One call's way of tokenizing. `tokenizer` is transformers', or looks like it."""

    def __init__(
        self,
        tokenizer: Any,
        hf_chat_template: bool,
        prompt_type: str | None,
        bos_ids: list[int],
        enable_thinking: bool = False,
    ) -> None:
        if prompt_type and prompt_type not in TEMPLATES and not hf_chat_template:
            raise OptionError(
                f"prompt_type={prompt_type!r} is not supported; choose from "
                f"{', '.join(TEMPLATES)}, or use the tokenizer's template with hf_chat_template"
            )
        self._tokenizer = tokenizer
        self._is_chat = hf_chat_template
        self._template = None if hf_chat_template else TEMPLATES.get(prompt_type or "")
        self._bos_ids, self._enable_thinking = bos_ids, enable_thinking

    @property
    def template_end_ids(self) -> list[int]:
        return self._template.end_ids(self._tokenizer) if self._template else []

    def rows(self, inputs: Any) -> list[Any]:
        """Ids pass as they are, for the model to check."""
        if inputs is None:
            raise PromptError("input_ids is required")
        rows = as_prompts(inputs)
        if not rows:
            raise PromptError("input_ids is empty")
        return [self._encode(row) for row in ([rows] if _is_conversation(rows) else rows)]

    def _encode(self, row: Any) -> Any:
        if not (isinstance(row, str) or _is_conversation(row)):
            return row
        messages = [{"role": "user", "content": row}] if isinstance(row, str) else row
        if self._is_chat:
            render = self._tokenizer.apply_chat_template
            return self._plain(render(messages, tokenize=False, add_generation_prompt=True))
        if self._template:
            token_ids = self._template.encode(self._tokenizer, messages, self._enable_thinking)
            return self._with_chosen_bos(token_ids)
        if not isinstance(row, str):
            raise PromptError("a list of messages needs hf_chat_template or prompt_type")
        return self._with_chosen_bos(list(self._tokenizer.encode(row)))

    def _plain(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def _with_chosen_bos(self, token_ids: list[int]) -> list[int]:
        has_bos = token_ids[:1] == [self._tokenizer.bos_token_id]
        return self._bos_ids + token_ids[1:] if has_bos and self._bos_ids else token_ids


def _is_conversation(row: Any) -> bool:
    return isinstance(row, list | tuple) and bool(row) and isinstance(row[0], Mapping)


def first_id(tokenizer: Any, token: str | int) -> int:
    if not isinstance(token, str):
        return token
    token_ids = tokenizer.encode(token, add_special_tokens=False)
    if not token_ids:
        raise OptionError(f"{token!r} encodes to no token")
    # SentencePiece may start any text with a lone space, which would tell no two strings apart.
    if len(token_ids) > 1 and not tokenizer.decode(token_ids[:1]):
        token_ids = token_ids[1:]
    if len(token_ids) > 1:
        logger.warning(
            "Warning: %r is %d tokens, and only its first counts.", token, len(token_ids)
        )
    return int(token_ids[0])


def marker_in(tokenizer: Any, rows: Sequence[Any], marker: str | int) -> str | int:
    """Its text, which is found however it is tokenized, unless the rows hold only its first id."""
    if not isinstance(marker, str) or any(marker in tokenizer.decode(row) for row in rows):
        return marker
    token_id = first_id(tokenizer, marker)
    return token_id if any(token_id in row for row in rows) else marker
