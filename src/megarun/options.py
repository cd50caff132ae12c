"""The options of one request."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from megarun.errors import OptionError
from megarun.fields import Check, CheckedFields, checked, flag, integer, invalid, number

DEFAULT_MAX_TOKENS = 256
MAX_CHOICES = 4096
MAX_BEAMS = 1024  # a step ranks the square of this many candidates
MAX_CONSTRAINT_CHARACTERS = 1_000_000
CONSTRAINTS = ("json_schema", "regex", "one_of", "grammar")

# Names from other engines, for which the nearest spelling would be bad advice.
_COUNTERPARTS = {
    "skip_special_tokens": "keep_special_tokens, which is its opposite",
    "include_stop_str_in_output": "keep_stop",
    "add_special_tokens": "add_bos",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "do_sample": "temperature=0 for greedy decoding",
    "response_format": "json_schema",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "one_of",
    "guided_grammar": "grammar",
}

_token_id = integer(0)
# Wide enough for any use, and narrow enough that a changed logit stays finite in fp32.
_logit_shift = number(-1e10, 1e10)


def _strings(name: str, value: Any) -> tuple[str, ...]:
    texts = (value,) if isinstance(value, str) else value
    if not isinstance(texts, list | tuple) or not all(isinstance(t, str) and t for t in texts):
        raise invalid(name, value, "a non-empty string or a list of them")
    return tuple(texts)


def _token_ids(name: str, value: Any) -> tuple[int, ...]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise invalid(name, value, "a list of token ids")
    return tuple(_token_id(f"each of {name}", token_id) for token_id in value)


def _biases(name: str, value: Any) -> dict[int, float] | None:
    if not isinstance(value, Mapping):
        raise invalid(name, value, "a mapping from token ids to numbers")
    biases = {}
    for key, bias in value.items():
        is_json_key = isinstance(key, str) and key.isdecimal() and len(key) < 20
        token_id = _token_id(f"each key of {name}", int(key) if is_json_key else key)
        is_ban = bias == float("-inf")
        biases[token_id] = bias if is_ban else _logit_shift(f"each value of {name}", bias)
    return biases or None


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise invalid(name, value, "a non-empty string")
    return value


def _pattern(name: str, value: Any) -> str:
    if re.search("[\ud800-\udfff]", _text(name, value)):
        raise invalid(name, value, "text without half a surrogate pair")
    return str(value)


def _schema(name: str, value: Any) -> str:
    """Kept as JSON text, which no caller can change afterwards. The order of keys counts."""
    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
    try:
        schema = json.loads(value) if isinstance(value, str) else value
        if isinstance(schema, Mapping) or schema is True:
            return json.dumps({} if schema is True else dict(schema), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise OptionError(f"{name} is not valid JSON: {error}") from None
    raise invalid(name, value, "a mapping, its JSON text, or a pydantic class")


def _not_empty(check: Check) -> Check:
    """An empty list would allow nothing, and is not the same as no list."""

    def checked_list(name: str, value: Any) -> Any:
        if not (items := check(name, value)):
            raise invalid(name, value, "a list of one or more")
        return items

    return checked_list


@dataclass(frozen=True, init=False, repr=False)
class Options(CheckedFields):
    """How to continue one prompt. An unknown name or a bad value raises OptionError."""

    max_tokens: int | None = checked(
        None, integer(0), "Most new tokens. Default: 256, or what the context leaves."
    )
    min_tokens: int = checked(0, integer(0), "New tokens before an end token may be sampled.")
    n: int = checked(1, integer(1, MAX_CHOICES), "Choices to return for each prompt.")
    add_bos: bool | None = checked(
        None, flag, "Start with the BOS token. Default: as the model's own software does."
    )

    temperature: float = checked(1.0, number(0, 1e6), "Divides the logits; 0 is greedy.")
    top_k: int = checked(0, integer(0), "Sample from the k likeliest tokens; 0 is off, 1 greedy.")
    top_p: float = checked(1.0, number(0, 1), "Sample from this much probability; 0 and 1 are off.")
    top_p_decay: float = checked(1.0, number(1e-6, 1), "Multiplies top_p after each new token.")
    top_p_floor: float = checked(0.0, number(0, 1), "The least that top_p decays to.")
    min_p: float = checked(0.0, number(0, 1), "Drop tokens below this share of the likeliest.")
    seed: int | None = checked(
        None, integer(-(2**63), 2**64 - 1), "Makes sampling repeatable. Default: a fresh one."
    )

    repetition_penalty: float = checked(
        1.0, number(1e-6, 1e6), "Above 1, lowers the logits of tokens in the prompt or output."
    )
    divide_only_penalty: bool = checked(
        False, flag, "Apply repetition_penalty as NeMo 1 and Pai do, dividing negative logits too."
    )
    presence_penalty: float = checked(0.0, _logit_shift, "Subtracted from tokens already sampled.")
    frequency_penalty: float = checked(0.0, _logit_shift, "The same, once for each time sampled.")
    logit_bias: Mapping[int, float] | None = checked(None, _biases, "Added to tokens' logits.")
    no_newline_after_colon: bool = checked(False, flag, "Never follow ':' with a newline.")

    stop: tuple[str, ...] = checked((), _strings, "Stop at any of these strings.")
    stop_at_token_end: bool = checked(
        False, flag, "Match a stop string only where it ends together with a token."
    )
    stop_token_ids: tuple[int, ...] = checked((), _token_ids, "Stop at any of these tokens.")
    ignore_eos: bool = checked(False, flag, "Do not stop at the model's end tokens.")
    keep_stop: bool = checked(False, flag, "Keep the stop string or stop token in the text.")
    keep_special_tokens: bool = checked(False, flag, "Keep special tokens in the text.")

    logprobs: int | None = checked(
        None, integer(0, 2**31), "Report new tokens' log-probs, with this many alternatives."
    )
    prompt_logprobs: int | None = checked(
        None, integer(0, 2**31), "Report the prompt's log-probs, with this many alternatives."
    )
    full_logprobs: bool = checked(
        False, flag, "Report whole-vocabulary log-probs for new tokens, and for a scored prompt."
    )

    num_beams: int = checked(1, integer(1, MAX_BEAMS), "Width of beam search; 1 is off.")
    length_penalty: float = checked(
        1.0, number(-20, 20), "A beam's score is its log-prob over its length to this power."
    )
    sample_beams: bool = checked(False, flag, "Sample beams at random instead of taking the best.")

    json_schema: str | None = checked(None, _schema, "The answer is JSON that fits this schema.")
    regex: str | None = checked(None, _pattern, "The whole answer matches this pattern.")
    one_of: tuple[str, ...] = checked((), _not_empty(_strings), "The answer is one of these.")
    grammar: str | None = checked(None, _pattern, "The answer follows this Lark or GBNF grammar.")
    allowed_token_ids: tuple[int, ...] = checked(
        (), _not_empty(_token_ids), "Sample no token but these."
    )
    bad_words: tuple[str, ...] = checked((), _strings, "Never sample the tokens of these words.")

    thinking_token_budget: int | None = checked(
        None, integer(0), "In a chat, close the reasoning after this many tokens of it."
    )
    clamp_max_tokens: bool = checked(
        False, flag, "Lower max_tokens to what the context leaves, instead of refusing."
    )
    truncate_prompt_tokens: int | None = checked(
        None, integer(-1), "Keep only the prompt's last so many tokens; -1 keeps what fits."
    )

    adapter: str | None = checked(None, _text, "The name of one of the loaded adapters.")
    sampled_logprobs: bool = checked(
        False, flag, "Report log-probs after penalties, temperature and filters, as sampled from."
    )
    expert_routes: bool = checked(False, flag, "Report the experts that each token went through.")
    priority: int = checked(0, integer(-(2**63), 2**63 - 1), "A lower number is served sooner.")
    cache_salt: str | None = checked(
        None, _text, "Share cached prefixes only with requests that give the same text."
    )

    def __init__(self, /, **options: Any) -> None:
        if name := next((name for name in options if name in _COUNTERPARTS), None):
            raise OptionError(f"unknown option {name!r}; use {_COUNTERPARTS[name]}")
        super().__init__(**options)
        self._check_constraints()
        if self.truncate_prompt_tokens == 0:
            raise invalid("truncate_prompt_tokens", 0, "at least 1, or -1 for what fits")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise OptionError(f"min_tokens={self.min_tokens} exceeds max_tokens={self.max_tokens}")
        if self.num_beams > 1 and self.n > self.num_beams:
            raise OptionError(f"n={self.n} exceeds num_beams={self.num_beams}")
        if self.num_beams > 1 and self.stop:
            raise OptionError("stop strings do not work with num_beams; use stop_token_ids")

    def _check_constraints(self) -> None:
        given = [name for name in CONSTRAINTS if getattr(self, name)]
        if len(given) > 1:
            raise OptionError(f"{' and '.join(given)} cannot be set together")
        for name in (*given, "bad_words"):
            value = getattr(self, name)
            size = len(value) if isinstance(value, str) else sum(map(len, value))
            if size > MAX_CONSTRAINT_CHARACTERS:
                raise OptionError(
                    f"{name} has {size:,} characters, and the most is {MAX_CONSTRAINT_CHARACTERS:,}"
                )

    def unlimited_by_default(self) -> "Options":
        """For an answer that is useless when cut short: it may take the whole context."""
        if self.max_tokens is not None:
            return self
        return self.replace(max_tokens=2**62, clamp_max_tokens=True)

    @property
    def constraint_name(self) -> str:
        """Which of the constraints is set, or nothing."""
        return next((name for name in CONSTRAINTS if getattr(self, name)), "")

    @property
    def asks_for_logprobs(self) -> bool:
        counts = self.logprobs, self.prompt_logprobs
        return self.full_logprobs or self.sampled_logprobs or counts != (None, None)

    @property
    def is_greedy(self) -> bool:
        # Below this, dividing by the temperature could overflow, and the sample is certain anyway.
        return self.temperature < 1e-6 or self.top_k == 1
