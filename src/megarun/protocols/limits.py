"""What one request may ask for. docs/server.md states each figure."""

from collections.abc import Sequence

from megarun.errors import OptionError
from megarun.options import Options
from megarun.scheduling.messages import Request

MAX_BODY_BYTES = 16 * 2**20
MAX_JSON_VALUES = 2**22 + 2**16
MAX_JSON_STRINGS_AND_CONTAINERS = 2**19
MAX_JSON_BRACKETS = 2**20
MAX_PROMPTS = 1024
MAX_CHOICES = 256
MAX_BEAMS = 128
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_LISTED_TOKENS = 4096
MAX_ALTERNATIVES = 128
MAX_REPLY_ALTERNATIVES = 2**22
MAX_ECHOED_TOKENS = 2**23
MAX_REPLY_VOCABULARY_VALUES = 2**25
MAX_TOKENIZE_CHARACTERS = 2**22


def check_limit(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise OptionError(f"{what} is {count}, and the limit is {limit}")


def check_options(options: Options) -> None:
    check_limit("n", options.n, MAX_CHOICES)
    check_limit("num_beams", options.num_beams, MAX_BEAMS)
    check_limit("the number of stop strings", len(options.stop), MAX_STOPS)
    longest_stop = max(map(len, options.stop), default=0)
    check_limit("the length of a stop string", longest_stop, MAX_STOP_CHARACTERS)
    check_limit("the size of logit_bias", len(options.logit_bias or ()), MAX_LISTED_TOKENS)
    check_limit("the size of stop_token_ids", len(options.stop_token_ids), MAX_LISTED_TOKENS)
    check_limit("logprobs", options.logprobs or 0, MAX_ALTERNATIVES)
    check_limit("prompt_logprobs", options.prompt_logprobs or 0, MAX_ALTERNATIVES)
    check_limit("the size of bad_words", len(options.bad_words), MAX_LISTED_TOKENS)


def count_sequences(request: Request) -> int:
    return max(request.options.n, request.options.num_beams)


def most_tokens_to_report(options: Options) -> int:
    """For a default length, which must not be the reason for a refusal."""
    per_token = (options.logprobs or 0) * max(options.n, options.num_beams)
    return MAX_REPLY_ALTERNATIVES // max(1, per_token)


def check_reply_size(requests: Sequence[Request], vocab_size: int) -> None:
    """The most that the reply could hold, since it is built in memory."""
    check_limit(
        "the number of alternatives (tokens times logprobs)",
        sum(map(_count_alternatives, requests)),
        MAX_REPLY_ALTERNATIVES,
    )
    # Every row of such a reply is padded to the longest.
    longest = max(map(_count_whole_rows, requests))
    check_limit(
        "the size of all_probs (rows times the longest row's tokens times vocabulary)",
        len(requests) * longest * vocab_size,
        MAX_REPLY_VOCABULARY_VALUES,
    )


def _count_alternatives(request: Request) -> int:
    in_prompt = len(request.prompt_rows) * request.prompt_report.num_top
    # A default length is not the client's choice, and is too short to matter.
    num_tokens = 0 if request.options.max_tokens is None else request.max_tokens
    in_answer = num_tokens * request.report.num_top if request.report else 0
    return (in_prompt + in_answer) * count_sequences(request)


def _count_whole_rows(request: Request) -> int:
    return len(request.prompt_rows) + request.max_tokens if request.options.full_logprobs else 0
