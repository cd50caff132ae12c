"""Finds and reads a tokenizer's files, which have usually moved since training."""

import json
import logging
import re
import shlex
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from megarun.errors import CheckpointError, MegarunError, OptionError, summarize
from megarun.hub import HubOutageError, Repository, is_hub_id, is_saved_hub_id
from megarun.options import Options
from megarun.text.huggingface import read_gpt2_bpe, read_sentencepiece, read_tokenizer_json
from megarun.text.tokenizer import MissingTokenizer, Tokenizer, TokenizerSpec
from megarun.text.tokenizer_config import COMPANION_FILES, TOOL_TEMPLATE, Companions
from megarun.urls import as_path, is_file

_JSON_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*(?:(?P<list>\[\s*\{)|\{\s*\")")
_HAS_MODEL = re.compile(rb'"model"\s*:\s*\{')

logger = logging.getLogger(__name__)

_GENERATION_CONFIG = "generation_config.json"
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# The lengths are limits, which each request sets for itself.
_BOOKKEEPING = (
    *("do_sample", "transformers_version", "use_cache", "cache_implementation"),
    *("max_length", "max_new_tokens", "chat_format", "max_window_size", "trust_remote_code"),
)
_NEUTRAL = dict.fromkeys(
    ("num_beams", "num_beam_groups", "num_return_sequences", "typical_p", "length_penalty"), 1
)

# In order of preference: any one of these makes a folder a tokenizer.
_MAIN_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
TOKENIZER_FILES = (*_MAIN_FILES, "merges.txt", *COMPANION_FILES)
OPTIONAL_FILES = (TOOL_TEMPLATE, _GENERATION_CONFIG, "config.json")
UNWANTED = "<no tokenizer>"  # in place of a name, for a caller that has no use for text
_MAX_FILE_BYTES = 2**28  # the largest in use is a tenth of this


def read_tokenizer(
    data: bytes,
    source: str,
    spec: TokenizerSpec,
    merges: Callable[[], bytes],
    companions: Callable[[], Companions] = Companions,
) -> Tokenizer:
    """Tells the kind from `data`, the main file's bytes, since archives and users rename files.

    `merges` is called only if that turns out to be a vocabulary.
    """
    try:
        saved = companions()
        tokenizer = _read_any(data, spec, merges, saved)
        templates = {"default": spec.chat_template} if spec.chat_template else saved.chat_templates
        tokenizer.chat_template = templates.get("default")
        tokenizer.tool_template = templates.get("tool_use")
        tokenizer.response_template = saved.settings.get("response_template")
        tokenizer.guards_special_tokens = bool(saved.settings.get("sanitize_control_tokens"))
    except MegarunError:
        raise
    except Exception as error:  # the libraries raise bare exceptions
        raise CheckpointError(f"{source} is not a usable tokenizer: {str(error)[:200]}") from error
    tokenizer.source = source
    if spec.adds_bos is not None:
        tokenizer.adds_bos = spec.adds_bos
    return tokenizer


def _read_any(
    data: bytes, spec: TokenizerSpec, merges: Callable[[], bytes], saved: Companions
) -> Tokenizer:
    start = _JSON_START.match(data)
    if start and start["list"]:
        from megarun.text.tiktoken import TiktokenTokenizer

        return TiktokenTokenizer(data, spec.tiktoken)
    if start and _HAS_MODEL.search(data):
        return read_tokenizer_json(data, spec, saved)
    if start:
        return read_gpt2_bpe(data, merges(), spec, saved)
    if data.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer; run `git lfs pull`")
    if not data.startswith(b"\n"):  # the tag of a model's first piece
        raise ValueError("it is neither JSON in UTF-8 nor a SentencePiece model")
    return read_sentencepiece(data, spec, saved)


def adopt_generation_config(tokenizer: Tokenizer, folders: Sequence[Path]) -> None:
    """Every file's end tokens count. For the rest, a later folder's file replaces an earlier's."""
    for path in (folder / _GENERATION_CONFIG for folder in folders):
        if path.is_file():
            try:
                tokenizer.generation_config = dict(json.loads(path.read_bytes()))
            except (OSError, ValueError, TypeError, RecursionError) as error:
                raise CheckpointError(f"{path} is damaged ({error})") from error
            tokenizer.end_ids |= as_token_ids(tokenizer.generation_config.get("eos_token_id"))


def as_token_ids(value: object) -> frozenset[int]:
    return frozenset(i for i in (value if isinstance(value, list) else [value]) if type(i) is int)


def default_options(tokenizer: Tokenizer, ignored: Collection[str]) -> dict[str, Any]:
    saved = {name: v for name, v in tokenizer.generation_config.items() if v is not None}
    chosen = {name: saved[name] for name in _SAMPLING if name in saved}
    if saved.get("do_sample") is False:
        chosen["temperature"] = 0.0
    if not chosen:
        logger.warning(
            "model_defaults has no effect: no %s says how to sample.", _GENERATION_CONFIG
        )
    unused = [
        name
        for name, value in saved.items()
        if name not in (*_SAMPLING, *_BOOKKEEPING, *ignored)
        if value and value != _NEUTRAL.get(name)
        if not (name.startswith(("_", "output_", "return_")) or name.endswith("_token_id"))
    ]
    if unused:
        raise OptionError(
            f"model_defaults cannot follow {summarize(unused)} in {_GENERATION_CONFIG}. "
            f"To sample without, add:\n  --ignore-settings {','.join(unused)}"
        )
    try:
        return Options(**chosen).given()
    except OptionError as error:
        raise CheckpointError(f"in {_GENERATION_CONFIG}, {error}") from error


def find_tokenizer(spec: TokenizerSpec, near: Path, override: str | None = None) -> Tokenizer:
    """The user's, or the one that `spec` describes. `near` is the checkpoint's file or folder."""
    if override is not None:
        return load_tokenizer(override, spec)

    places = places_near(near, spec.path) if spec.path else []
    # A folder's files are often copied beside the save, which loses the name that was recorded.
    beside = [near / "tokenizer", near, near.parent / "tokenizer", near.parent]
    beside = beside if spec.path is None or spec.may_be_hub_id else []
    merges = filter(is_file, places_near(near, spec.merges)) if spec.merges else iter(())
    merges_file = next(merges, None)

    misfits: list[str] = []
    for place in dict.fromkeys([*filter(_is_tokenizer, places), *filter(holds_tokenizer, beside)]):
        tokenizer = _load(place, spec, merges_file)
        is_certain = place.is_relative_to(near) or str(place) == spec.path == str(place.absolute())
        if is_certain or _fits(tokenizer, spec):
            return tokenizer
        misfits.append(_describe_misfit(str(place), tokenizer, spec))

    tried = [str(p) for p in places + beside if not is_file(near) or near not in p.parents]
    if spec.path and spec.may_be_hub_id and is_saved_hub_id(spec.path):
        try:
            tokenizer = _load(Repository(spec.path).download(TOKENIZER_FILES, OPTIONAL_FILES), spec)
            if not spec.sizes or tokenizer.real_rows(2**31) < spec.sizes.stop:
                return tokenizer  # a release often has spare rows of its own
            misfits.append(_describe_misfit(spec.path, tokenizer, spec))
        except HubOutageError as error:
            raise HubOutageError(f"cannot fetch the tokenizer: {error}") from error
        except CheckpointError as error:
            tried.append(f"{spec.path} on the Hugging Face hub ({error})")
    return MissingTokenizer(misfits[0]) if misfits else MissingTokenizer.not_found(tried)


def _fits(tokenizer: Tokenizer, spec: TokenizerSpec) -> bool:
    if spec.sizes is None:
        return True
    return tokenizer.vocab_size in spec.sizes or tokenizer.real_rows(2**31) in spec.sizes


def _describe_misfit(name: str, tokenizer: Tokenizer, spec: TokenizerSpec) -> str:
    assert spec.sizes is not None
    return (
        f"the one at {name} has {tokenizer.vocab_size} tokens, where the save's embedding was made "
        f"for {spec.sizes.start} to {spec.sizes.stop - 1}. If it is the right one, add "
        f"--tokenizer {shlex.quote(name)}"
    )


def load_tokenizer(name: str, spec: TokenizerSpec | None = None) -> Tokenizer:
    """From a file, a folder or a hub id."""
    if name == UNWANTED:
        return MissingTokenizer("none was wanted")
    spec = spec or TokenizerSpec()
    path = as_path(name).expanduser()
    if not (name and path.exists()):
        if not is_hub_id(name) or path.suffix in (".json", ".model", ".txt"):
            raise CheckpointError(f"the tokenizer {name!r} does not exist")
        path = Repository(name).download(TOKENIZER_FILES, OPTIONAL_FILES)
    return _load(path, replace(spec, path=None) if holds_tokenizer(path) else spec)


def holds_tokenizer(folder: Path) -> bool:
    return any(is_file(folder / name) for name in _MAIN_FILES)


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


def _is_tokenizer(path: Path) -> bool:
    return is_file(path) or holds_tokenizer(path)


def _load(path: Path, spec: TokenizerSpec, merges: Path | None = None) -> Tokenizer:
    if path.is_dir():
        names = [PurePosixPath(spec.path or "").name, *_MAIN_FILES]
        found = next((path / name for name in names if is_file(path / name)), None)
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
        if is_file(place):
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
