"""Finding a tokenizer's files, and telling which kind they are."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from megarun.errors import CheckpointError, MegarunError
from megarun.text.huggingface import read_gpt2_bpe, read_tokenizer_json
from megarun.text.tokenizer import Tokenizer

# In order of preference: any one of these makes a folder a tokenizer.
_MAIN_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
TOKENIZER_FILES = (
    *_MAIN_FILES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)


def holds_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _MAIN_FILES)


def places_near(checkpoint: Path, saved_path: str) -> list[Path]:
    """Where a file that was at `saved_path` on the training machine may be now, likeliest first."""
    saved = PurePosixPath(saved_path)
    folders = [checkpoint, *checkpoint.parents[:2]]
    tails = [saved.parts[-2:], saved.parts[-1:]] if saved.name else []
    nearby = [folder.joinpath(*tail) for folder in folders for tail in tails]
    return list(dict.fromkeys([checkpoint / "tokenizer" / saved.name, Path(saved), *nearby]))


def load_tokenizer(name: str, *, adds_bos: bool = False) -> Tokenizer:
    """From a file, a folder or a hub id. `adds_bos` is for files that do not say."""
    path = Path(name).expanduser()
    if not path.exists():
        path = download_from_hub(name, TOKENIZER_FILES)
    if path.is_dir():
        if not holds_tokenizer(path):
            raise CheckpointError(f"{path} holds none of {', '.join(_MAIN_FILES)}")
        path = next(path / name for name in _MAIN_FILES if (path / name).is_file())
    try:
        return _read(path, adds_bos)
    except MegarunError:
        raise
    except Exception as error:  # the libraries raise bare exceptions
        raise CheckpointError(f"{path} is not a usable tokenizer: {error}") from error


def download_from_hub(repository: str, patterns: Sequence[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, allow_patterns=list(patterns)))
    except Exception as error:  # its own, and those of its HTTP library
        raise CheckpointError(
            f"{repository!r} is not a path, and could not be fetched from the Hugging Face hub "
            f"({type(error).__name__})"
        ) from error


def _read(path: Path, adds_bos: bool) -> Tokenizer:
    if path.name.endswith("vocab.json"):
        merges = path.with_name(path.name.replace("vocab.json", "merges.txt"))
        return read_gpt2_bpe(path, merges)
    if path.suffix == ".json":
        return read_tokenizer_json(path)
    from megarun.text.sentencepiece import SentencePieceTokenizer

    return SentencePieceTokenizer(path.read_bytes(), str(path), adds_bos)
