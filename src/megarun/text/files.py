"""Finding a tokenizer's files, which have usually moved since training."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath

from megarun.errors import CheckpointError
from megarun.hub import HubOutageError, Repository, is_hub_id
from megarun.text.companions import COMPANION_FILES, TOOL_TEMPLATE, Companions
from megarun.text.generation_config import FILE_NAME, adopt_generation_config
from megarun.text.reading import read_tokenizer
from megarun.text.spec import TokenizerSpec
from megarun.text.tokenizer import MissingTokenizer, Tokenizer

logger = logging.getLogger(__name__)

# In order of preference: any one of these makes a folder a tokenizer.
_MAIN_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
TOKENIZER_FILES = (*_MAIN_FILES, "merges.txt", *COMPANION_FILES)
OPTIONAL_FILES = (TOOL_TEMPLATE, FILE_NAME, "config.json")
UNWANTED = "<no tokenizer>"  # in place of a name, for a caller that has no use for text
_MAX_FILE_BYTES = 2**28  # the largest in use is a tenth of this


def find_tokenizer(spec: TokenizerSpec, near: Path, override: str | None = None) -> Tokenizer:
    """The user's, or the one that `spec` describes. `near` is the checkpoint's file or folder."""
    if override is not None:
        return load_tokenizer(override, spec)
    places = places_near(near, spec.path) if spec.path else []
    if found := next(filter(_is_tokenizer, places), None):
        merges = [place for place in places_near(near, spec.merges or "") if _is_file(place)]
        return _load(found, spec, merges[0] if spec.merges and merges else None)

    # A folder's files are often copied beside the save, which loses the name that was recorded.
    if spec.path is None or spec.may_be_hub_id:
        beside = [near, near.parent / "tokenizer", near.parent]
        if found := next(filter(holds_tokenizer, [near / "tokenizer", *beside]), None):
            if spec.path:
                logger.warning("Using the tokenizer in %s for %r.", found, spec.path)
            return _load(found, spec)
        places += beside
    tried = [str(place) for place in places if not _is_file(near) or near not in place.parents]
    if spec.path and spec.may_be_hub_id and is_hub_id(spec.path):
        try:
            return _load(Repository(spec.path).download(TOKENIZER_FILES, OPTIONAL_FILES), spec)
        except HubOutageError as error:
            raise HubOutageError(f"cannot fetch the tokenizer: {error}") from error
        except CheckpointError as error:
            tried.append(f"{spec.path} on the Hugging Face hub ({error})")
    return MissingTokenizer.not_found(tried)


def load_tokenizer(name: str, spec: TokenizerSpec | None = None) -> Tokenizer:
    """From a file, a folder or a hub id."""
    if name == UNWANTED:
        return MissingTokenizer("none was wanted")
    spec = spec or TokenizerSpec()
    path = Path(name).expanduser()
    if not (name and path.exists()):
        if not is_hub_id(name) or path.suffix in (".json", ".model", ".txt"):
            raise CheckpointError(f"the tokenizer {name!r} does not exist")
        path = Repository(name).download(TOKENIZER_FILES, OPTIONAL_FILES)
    return _load(path, replace(spec, path=None) if holds_tokenizer(path) else spec)


def holds_tokenizer(folder: Path) -> bool:
    return any(_is_file(folder / name) for name in _MAIN_FILES)


def places_near(checkpoint: Path, saved_path: str) -> list[Path]:
    """Where a file that was at `saved_path` on the training machine may be now, likeliest first."""
    saved = PurePosixPath(saved_path)
    tails = [saved.parts[-2:], saved.parts[-1:], ("tokenizer", saved.name)]
    if not saved.is_absolute():
        tails.insert(0, saved.parts)
    folders = [checkpoint, *checkpoint.parents[:2]]
    nearby = [folder.joinpath(*tail) for folder in folders for tail in tails]
    # A relative path was relative to another working folder, so ours is tried last.
    rest = [Path(saved), *nearby] if saved.is_absolute() else [*nearby, Path(saved)]
    packed = checkpoint / "tokenizer"
    return list(dict.fromkeys([packed / saved.name, packed, *rest]))


def _is_file(path: Path) -> bool:
    with suppress(OSError):  # a saved path may lie in another user's home
        return path.is_file()
    return False


def _is_tokenizer(path: Path) -> bool:
    return _is_file(path) or holds_tokenizer(path)


def _load(path: Path, spec: TokenizerSpec, merges: Path | None = None) -> Tokenizer:
    if path.is_dir():
        names = [PurePosixPath(spec.path or "").name, *_MAIN_FILES]
        found = next((path / name for name in names if _is_file(path / name)), None)
        if found is None:
            raise CheckpointError(f"{path} holds none of {', '.join(_MAIN_FILES)}")
        path = found
    # A trainer that is given one file reads nothing else, whatever lies beside it.
    is_alone = spec.path and not spec.may_be_hub_id and path.name != "tokenizer.json"
    tokenizer = read_tokenizer(
        _read(path),
        str(path),
        spec,
        merges=lambda: _read(_find_merges(path, spec, merges)),
        companions=Companions if is_alone else lambda: Companions.read(path.parent),
    )
    adopt_generation_config(tokenizer, [path.parent])
    return tokenizer


def _find_merges(vocabulary: Path, spec: TokenizerSpec, found_by_name: Path | None) -> Path:
    names = [
        PurePosixPath(spec.merges or "merges.txt").name,
        vocabulary.name.replace("vocab.json", "merges.txt").replace("vocab", "merges"),
    ]
    places = [vocabulary.parent / name for name in names if name != vocabulary.name]
    similar = [*vocabulary.parent.glob("*merges*"), *vocabulary.parent.glob("vocab.bpe")]
    others = [found_by_name] if found_by_name else similar if len(similar) == 1 else []
    for place in [places[0], *others, *places]:
        if _is_file(place):
            return place
    raise CheckpointError(
        f"{vocabulary} needs its merges file beside it, such as {places[-1].name}"
    )


def _read(path: Path) -> bytes:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise CheckpointError(f"{path} is too large to be a tokenizer")
        return path.read_bytes()
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
