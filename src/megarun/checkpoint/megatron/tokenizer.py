"""The tokenizer that Megatron's arguments describe."""

from dataclasses import replace
from pathlib import Path

from megarun.checkpoint.saved_settings import SavedSettings
from megarun.text.chat import SFT_FORMATS, use_format
from megarun.text.loader import find_tokenizer
from megarun.text.tokenizer import (
    MissingTokenizer,
    NullTokenizer,
    TiktokenSettings,
    Tokenizer,
    TokenizerSpec,
)

_UNKNOWN_FORMAT = (
    "is not supported; add --set sft_tokenizer_prompt_format=default and --chat-template"
)
_USUAL_PADDING = 128
_SENTENCEPIECE_EXTRAS = ("<CLS>", "<SEP>", "<EOD>", "<MASK>")


def read_tokenizer(
    args: SavedSettings, iteration: Path, override: str | None, num_rows: int
) -> Tokenizer:
    kind = args.get(str, "tokenizer_type")
    if args.get(str, "patch_tokenizer_type"):
        kind = None  # Pai-Megatron-Patch copies Hugging Face's files into the run's folder
    if kind == "NullTokenizer" and override is None:
        return _null_tokenizer(args)
    spec = _describe(kind, args)
    if spec is None and override is None:
        return MissingTokenizer(f"tokenizer_type {kind} is not supported")
    spec = replace(spec or TokenizerSpec(), chat_template=args.get(str, "chat_template"))
    if spec.path:  # with none named, a tokenizer in the run's folder is the trainer's own copy
        spec = replace(spec, sizes=fitting_sizes(args, num_rows))
    tokenizer = find_tokenizer(spec, iteration, override)
    if kind == "SFTTokenizer":
        names = "tokenizer_prompt_format", "sft_tokenizer_prompt_format"
        style = args.get(str, *names, default="nemotron-h-aligned")
        if style != "default" and style not in SFT_FORMATS:
            raise args.unsupported(next(filter(args.peek, names)), _UNKNOWN_FORMAT)
        if style != "default":
            use_format(tokenizer, SFT_FORMATS[style])
    return tokenizer


def fitting_sizes(args: SavedSettings, num_rows: int) -> range | None:
    """Those that Megatron would pad to `num_rows`."""
    if not num_rows:
        return None
    divisor, tp = map(args.peek, ("make_vocab_size_divisible_by", "tensor_model_parallel_size"))
    multiple = divisor * tp if type(divisor) is type(tp) is int else _USUAL_PADDING
    # A size that was given outright is a release's, which has spare rows beyond any padding.
    is_given = any(map(args.peek, ("vocab_size", "override_vocab_size", "extra_vocab_size")))
    if is_given or multiple < 1 or num_rows % multiple:
        multiple = max(multiple, _USUAL_PADDING, num_rows // 32)
    return range(max(1, num_rows - multiple + 1), num_rows + 1)


def _describe(kind: str | None, args: SavedSettings) -> TokenizerSpec | None:
    model = args.get(str, "tokenizer_model")
    match kind:
        case None:
            return TokenizerSpec(path=model, may_be_hub_id=True)
        case "GPT2BPETokenizer":
            return TokenizerSpec(
                path=args.get(str, "vocab_file"), merges=args.get(str, "merge_file")
            )
        case "HuggingFaceTokenizer" | "PretrainedFromHF" | "SFTTokenizer":
            is_bare = kind == "HuggingFaceTokenizer" and not _includes_special_tokens(args)
            return TokenizerSpec(
                path=args.get(str, "tokenizer_name_or_path") or model,
                may_be_hub_id=True,
                adds_bos=False if is_bare else None,
                added_tokens=_special_tokens(args),
            )
        case "SentencePieceTokenizer" if has_old_tokenizers(args):
            extra_ids = range(min(args.get(int, "vocab_extra_ids") or 0, 1 << 16))
            added = (*_SENTENCEPIECE_EXTRAS, "<PAD>", *(f"<extra_id_{i}>" for i in extra_ids))
            return TokenizerSpec(
                path=model, adds_bos=False, added_tokens=added, roles={"eos_token": "<EOD>"}
            )
        case "SentencePieceTokenizer" | "GPTSentencePieceTokenizer" | "Llama2Tokenizer":
            adds_bos = kind == "Llama2Tokenizer" and has_old_tokenizers(args)
            return TokenizerSpec(path=model, adds_bos=adds_bos, added_tokens=_special_tokens(args))
        case "TikTokenizer":
            tiktoken = TiktokenSettings(
                pattern=args.get(str, "tiktoken_pattern", default="v2"),
                num_special_tokens=args.get(int, "tiktoken_num_special_tokens", default=1000),
                vocab_size=args.get(int, "vocab_size"),
                special_tokens=_special_tokens(args),
            )
            return TokenizerSpec(path=model, adds_bos=False, tiktoken=tiktoken)
    return None


def _includes_special_tokens(args: SavedSettings) -> bool:
    """Every version does by default, but for the new classes of 0.15 and 0.16, and Bridge 0.3."""
    keywords = args.get(dict, "hf_tokenizer_kwargs") or {}
    if args.peek("legacy_tokenizer"):
        return True
    if "include_special_tokens" in keywords:
        return bool(keywords["include_special_tokens"])
    if (is_bare := args.get(bool, "tokenizer_hf_no_include_special_tokens")) is not None:
        return not is_bare
    if (includes := args.get(bool, "tokenizer_hf_include_special_tokens")) is not None:
        return includes
    return not args.mentions("legacy_tokenizer")


def _null_tokenizer(args: SavedSettings) -> Tokenizer:
    size = args.require(int, "vocab_size")
    if not args.mentions("null_tokenizer_eod_id"):
        return NullTokenizer(size + 1)  # up to 0.17, the end of a document came after the rest
    tokenizer = NullTokenizer(size)
    if (end := args.get(int, "null_tokenizer_eod_id")) is not None:
        tokenizer.eos_id, tokenizer.end_ids = end, frozenset([end])
    tokenizer.pad_id = args.get(int, "null_tokenizer_pad_id")
    return tokenizer


def has_old_tokenizers(args: SavedSettings) -> bool:
    """0.15 brought new tokenizer classes, and kept the old ones behind a flag until 0.16."""
    is_legacy = args.get(bool, "legacy_tokenizer")
    if is_legacy is not None:
        return is_legacy
    return not (args.mentions("tokenizer_metadata") or args.mentions("metadata_path"))


def _special_tokens(args: SavedSettings) -> tuple[str, ...]:
    names = ("tokenizer_special_tokens", "special_tokens", "tiktoken_special_tokens")
    return tuple(map(str, args.get(list, *names) or ()))
