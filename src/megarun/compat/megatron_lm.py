"""Megatron-LM's arguments and generation functions, as Pai and MindSpeed-LLM use them.

Only the flags that megarun acts on are declared. The rest are kept under their own names, for the
checkpoint's reader to honour, refuse or report.
"""

from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

from torch.nn.utils.rnn import pad_sequence

from megarun.checkpoint.saved_settings import SettingsSource
from megarun.compat.shared import (
    MEGATRON_SEED,
    Hardware,
    ensure_process_group,
    from_rank_0,
    load_on,
    new_parser,
    seed_stream,
)
from megarun.distributed.layout import Layout
from megarun.errors import OptionError
from megarun.fields import integer, one_of
from megarun.llm import LLM
from megarun.protocols.megatron import MegatronRequest, translate
from megarun.protocols.replies import Speller
from megarun.text.loader import holds_tokenizer
from megarun.urls import as_path

_DESCRIPTION = "Answer a file of prompts, in place of Pai-Megatron-Patch's generate_text scripts."
_EPILOG = "Megatron's architecture flags describe the model. Its training flags have no effect."

# They describe the job of loading or batching, or something that the tensors show.
_IGNORED_SWITCHES = (
    *("no-load-optim", "no-load-rng", "use-distributed-optimizer", "time", "use-mcore-models"),
    *("no-query-key-layer-scaling", "disable-bias-linear-fc", "disable-bias-attn-fc"),
    *("use-flash-attn", "use-kv-cache", "exit-on-missing-checkpoint", "tokenizer-not-use-fast"),
)
_IGNORED_VALUES = (
    *("DDP-impl", "input-len", "max-padding-length", "text-generate-gt-file", "extra-vocab-size"),
    *("max-tokens-to-oom", "make-vocab-size-divisible-by", "padded-vocab-size", "transformer-impl"),
)

_global_args: Namespace | None = None

P = ParamSpec("P")
T = TypeVar("T")

_shared_seed_stream = cache(seed_stream)

# These change the answer, but are not settings of the model, so its reader would pass over them.
_UNSUPPORTED = ("lora_load", "lora_target_modules", "qlora", "fp8_format", "yaml_cfg")
_SWITCHED_OFF = {
    "no_bias_gelu_fusion": "bias_gelu_fusion",
    "no_position_embedding": "add_position_embedding",
}


def initialize_megatron(
    extra_args_provider: Callable[[ArgumentParser], ArgumentParser] | None = None,
    args_defaults: Mapping[str, Any] = {},
    **training_settings: Any,
) -> None:
    """Reads the command line, for `get_args`."""
    global _global_args
    parser = build_parser()
    parser = extra_args_provider(parser) if extra_args_provider else parser
    parser.set_defaults(**args_defaults)
    _global_args = _parse(parser)
    ensure_process_group()


def get_args() -> Namespace:
    """What a caller changes here holds for later calls."""
    global _global_args
    _global_args = current_args()
    return _global_args


def get_patch_args(parser: ArgumentParser) -> ArgumentParser:
    """Pai's flags are always there."""
    return parser


def current_args() -> Namespace:
    """The global arguments or, if nobody has set them up, the command line's."""
    return _global_args or _parse(build_parser())


def undeclared(args: Namespace) -> dict[str, Any]:
    declared = vars(build_parser().parse_args([]))
    return {n: v for n, v in vars(args).items() if n not in declared and v is not None}


def build_parser() -> ArgumentParser:
    parser = new_parser(
        "pai_predict", _DESCRIPTION, epilog=_EPILOG, allow_abbrev=False, conflict_handler="resolve"
    )
    add = parser.add_argument
    add("--load", help="any checkpoint that megarun opens")
    add("--ckpt-step", type=int, help="which of its iterations (default: the latest)")
    add("--tokenizer-name-or-path", help="a tokenizer to use instead of the checkpoint's")
    add("--patch-tokenizer-type", help="any value takes the tokenizer files in --load")
    add("--fp16", action="store_true", help="on a GPU, where the default is fp32")
    add("--bf16", action="store_true", help="the same")
    for kind in ("tensor-model", "pipeline-model", "expert-model", "context"):
        add(f"--{kind}-parallel-size", type=int, default=1, metavar="N", help="to run with")

    add("--text-generate-input-file", default="", metavar="FILE", help="JSON Lines, with `query`")
    add("--text-generate-output-file", default="", metavar="FILE")
    add(
        "--text-generate-output-format",
        choices=["text", "jsonl"],
        default="text",
        help="jsonl keeps each row on one line, and resumes (default: %(default)s)",
    )
    add("--overwrite", action="store_true", help="start a jsonl output again")
    add("--micro-batch-size", type=int, default=1, metavar="N", help="rows between progress lines")
    add("--seq-length", type=int, metavar="N", help="prompts are cut to this many tokens")
    add("--out-seq-length", type=int, default=1024, metavar="N", help="new tokens (default: 1024)")
    add("--top-k", type=int, default=0, help="0 is off, and 1 greedy")
    add("--top-p", type=float, default=0.0, help="0 is off")
    add("--temperature", type=float, default=1.0)
    add("--repetition-penalty", "--repetition_penalty", type=float, default=1.1, help="1 is off")
    add("--seed", type=int, default=MEGATRON_SEED, help="(default: %(default)s)")

    add("--hf-chat-template", action="store_true", help=SUPPRESS)  # these four are MindSpeed's
    add("--prompt-type", help=SUPPRESS)
    add("--placeholder-token", help=SUPPRESS)
    add("--reward-tokens", nargs="+", help=SUPPRESS)
    for name in _IGNORED_SWITCHES:
        add(f"--{name}", action="store_true", help=SUPPRESS)
    for name in _IGNORED_VALUES:
        add(f"--{name}", type=_typed, help=SUPPRESS)
    return parser


def _parse(parser: ArgumentParser) -> Namespace:
    args, words = parser.parse_known_args()
    for name, texts in _group_by_flag(words):
        values = list(map(_typed, texts))
        setattr(args, name, values[0] if len(values) == 1 else values or True)
    return args


def _group_by_flag(words: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    starts = [index for index, word in enumerate(words) if word.startswith("--")]
    for start, end in zip(starts, [*starts[1:], len(words)], strict=False):
        name, *attached = words[start].removeprefix("--").split("=", 1)
        yield name.replace("-", "_"), [*attached, *words[start + 1 : end]]


def _typed(text: str) -> int | float | str:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text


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


def load_model(args: Namespace) -> LLM:
    if not args.load:
        raise OptionError("no checkpoint was named; give its path, or pass --load")
    if args.patch_tokenizer_type == "BloomTokenizerFromCustom":
        raise OptionError("--patch-tokenizer-type BloomTokenizerFromCustom is not supported")
    if args.fp16 and args.bf16:
        raise OptionError("--fp16 and --bf16 exclude each other")
    layout = Layout(
        tp=args.tensor_model_parallel_size,
        pp=args.pipeline_model_parallel_size,
        ep=args.expert_model_parallel_size,
        cp=args.context_parallel_size,
    )
    dtype = "float16" if args.fp16 else "bfloat16" if args.bf16 else "float32"
    path = as_path(args.load) / f"iter_{args.ckpt_step:07d}" if args.ckpt_step else args.load
    tokenizer = args.tokenizer_name_or_path
    if args.patch_tokenizer_type and holds_tokenizer(as_path(args.load)):
        tokenizer = tokenizer or args.load
    settings = _model_settings(args)
    config = (
        [SettingsSource("the flags", settings, is_override=True, is_lenient=True)]
        if settings
        else None
    )
    return load_on(Hardware(layout=layout, dtype=dtype), path, tokenizer=tokenizer, config=config)


def _model_settings(args: Namespace) -> dict[str, Any]:
    """In Megatron-LM's own spelling."""
    settings = undeclared(args)
    for name in _UNSUPPORTED:
        if settings.get(name):
            raise OptionError(f"--{name.replace('_', '-')} is not supported")
    for flag, name in _SWITCHED_OFF.items():
        if settings.pop(flag, False):
            settings[name] = False

    if groups := settings.pop("n_head_kv", None):
        settings.setdefault("num_query_groups", groups)
    head_type = settings.pop("attention_head_type", "multihead")
    if one_of("multihead", "multiquery")("--attention-head-type", head_type) == "multiquery":
        settings["num_query_groups"] = 1
    if size := settings.pop("intermediate_size", None):
        settings.setdefault("ffn_hidden_size", size)
    if settings.get("use_llama2_rotary_position_embeddings"):
        settings["position_embedding_type"] = "rope"

    if args.seq_length and "num_layers" in settings:  # the flags are a whole description
        settings.setdefault("max_position_embeddings", args.seq_length)
    if args.patch_tokenizer_type:
        settings["patch_tokenizer_type"] = args.patch_tokenizer_type
    return settings
