"""Megatron-LM's generation functions, with Pai's repetition penalty: `PUT /api` as tuples."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

from torch.nn.utils.rnn import pad_sequence

from megarun.compat.megatron.arguments import current_args
from megarun.compat.shared.ranks import from_rank_0
from megarun.compat.shared.scripts import seed_stream
from megarun.errors import OptionError
from megarun.llm import LLM
from megarun.protocols.megatron import MegatronRequest, translate
from megarun.protocols.tokens import Speller
from megarun.util.fields import integer

P = ParamSpec("P")
T = TypeVar("T")

_shared_seed_stream = cache(seed_stream)


def _as_rank_0_calls_it(function: Callable[P, T]) -> Callable[P, T]:
    """The other ranks may pass the model alone. Megatron's `forward_step` is dropped."""

    @wraps(function)
    def call(model: Any, *args: Any, forward_step: Any = None, **keywords: Any) -> T:
        args = args[1:] if args and callable(args[0]) else args
        args, keywords = from_rank_0((args, keywords))
        if not isinstance(model, LLM):
            raise OptionError("model must come from get_model, or from megarun.load")
        return function(model, *args, **keywords)  # type: ignore[arg-type]

    return call  # type: ignore[return-value]


@_as_rank_0_calls_it
def generate_and_post_process(
    model: LLM,
    prompts: Sequence[str] | None = None,
    tokens_to_generate: int = 0,
    return_output_log_probs: bool = False,
    top_k_sampling: int = 0,
    top_p_sampling: float = 0.0,
    top_p_decay: float = 0.0,
    top_p_bound: float = 0.0,
    temperature: float = 1.0,
    add_BOS: bool = False,
    use_eod_token_for_early_termination: bool = True,
    stop_on_double_eol: bool = False,
    stop_on_eol: bool = False,
    prevent_newline_after_colon: bool = False,
    random_seed: int = -1,
    return_logits: bool = False,
    detokenize_segments: bool = True,
    *,
    repetition_penalty: float | None = None,
) -> tuple[Any, ...]:
    """`(texts, segments, log_probs, tokens)`, each with the prompt; then the logits, if asked.

    `repetition_penalty` defaults to the global argument, which is 1.1 unless it is set.
    """
    if return_logits and tokens_to_generate:
        raise OptionError("return_logits needs tokens_to_generate=0")
    args = current_args()
    fields = {
        "prompts": _as_list(prompts),
        "tokens_to_generate": tokens_to_generate,
        "logprobs": return_output_log_probs or not tokens_to_generate,
        "top_k": top_k_sampling,
        "top_p": top_p_sampling,
        "top_p_decay": top_p_decay,
        "top_p_bound": top_p_bound,
        "temperature": temperature,
        "add_BOS": add_BOS,
        "stop_on_double_eol": stop_on_double_eol,
        "stop_on_eol": stop_on_eol,
        "prevent_newline_after_colon": prevent_newline_after_colon,
        "random_seed": next(_shared_seed_stream(args.seed)) if random_seed == -1 else random_seed,
    }
    translation = translate(model, MegatronRequest.parse(fields))
    penalty = args.repetition_penalty if repetition_penalty is None else repetition_penalty
    options = [
        each.replace(
            repetition_penalty=penalty,
            divide_only_penalty=True,
            ignore_eos=not use_eod_token_for_early_termination,
        )
        for each in translation.options
    ]
    reply = replace(translation, options=options).run(model)

    rows, pad_id = reply["tokens"], model.tokenizer.eos_id or 0
    texts, segments = _spell(model, rows)
    width = max(map(len, rows))
    padded = [row + [pad_id] * (width - len(row)) for row in rows]
    result = texts, segments if detokenize_segments else None, reply["logprobs"], padded
    if return_logits:
        return *result, pad_sequence([model.logits(row) for row in rows], batch_first=True)
    return result


@_as_rank_0_calls_it
def beam_search_and_post_process(
    model: LLM,
    prompts: Sequence[str] | None = None,
    tokens_to_generate: int = 0,
    beam_size: int = 0,
    add_BOS: bool = False,
    stop_token: int | None = None,
    num_return_gen: int = 1,
    length_penalty: float = 1,
    prevent_newline_after_colon: bool = False,
    detokenize_segments: bool = True,
) -> tuple[list[str], list[list[str]] | None, list[float]]:
    """`(texts, segments, scores)` for one prompt, best first. `stop_token` defaults to the end."""
    count = integer(1)("num_return_gen", num_return_gen)
    fields = {
        "prompts": _as_list(prompts),
        "tokens_to_generate": integer(1)("tokens_to_generate", tokens_to_generate),
        "beam_width": integer(1)("beam_size", beam_size),
        "add_BOS": add_BOS,
        "stop_token": stop_token,
        "length_penalty": length_penalty,
        "prevent_newline_after_colon": prevent_newline_after_colon,
    }
    reply = translate(model, MegatronRequest.parse(fields)).run(model)
    texts, segments = _spell(model, reply["tokens"][:count])
    return texts, segments if detokenize_segments else None, reply["scores"][:count]


def _spell(model: LLM, rows: list[list[int]]) -> tuple[list[str], list[list[str]]]:
    """Unlike Megatron's own SentencePiece classes, Pai's tokenizers print special tokens."""
    segments = [Speller(model.tokenizer).spell(row) for row in rows]
    return list(map("".join, segments)), segments


def _as_list(prompts: Any) -> Any:
    return list(prompts) if isinstance(prompts, tuple) else prompts
