"""The tokenizer that Megatron's arguments describe."""

from pathlib import Path

from megarun.checkpoint.saved_settings import SavedSettings
from megarun.text.files import load_tokenizer, places_near
from megarun.text.tokenizer import MissingTokenizer, Tokenizer

_KNOWN_TYPES = (
    "GPT2BPETokenizer",
    "GPTSentencePieceTokenizer",
    "HuggingFaceTokenizer",
    "Llama2Tokenizer",
)


def find_tokenizer(args: SavedSettings, iteration: Path, override: str | None) -> Tokenizer:
    kind = args.get(str, "tokenizer_type")
    saved_path = args.get(str, "vocab_file" if kind == "GPT2BPETokenizer" else "tokenizer_model")
    if override is None and kind not in _KNOWN_TYPES:
        return MissingTokenizer(f"tokenizer_type {kind} is not supported")
    places = places_near(iteration, saved_path or "tokenizer")
    found = override or next((str(place) for place in places if place.exists()), None)
    if found is None:
        return MissingTokenizer.not_found(places)
    return load_tokenizer(found, adds_bos=kind == "Llama2Tokenizer")
