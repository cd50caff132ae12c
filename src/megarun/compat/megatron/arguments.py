"""Megatron's global arguments, as Pai-Megatron-Patch and MindSpeed-LLM extend them.

Only the flags that megarun acts on are declared. The rest are kept under their own names, for the
checkpoint's reader to honour, refuse or report.
"""

from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from megarun.compat.shared.ranks import ensure_process_group
from megarun.compat.shared.scripts import MEGATRON_SEED, new_parser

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
