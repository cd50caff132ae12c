"""Files on the Hugging Face hub."""

import logging
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import TypeVar

from megarun.errors import CheckpointError
from megarun.fields import invalid

logger = logging.getLogger(__name__)
T = TypeVar("T")

_PAUSES_SECONDS = (0.5, 1, 2)  # before each retry
_MAX_PAUSE_SECONDS = 300  # the hub counts requests in windows of this length
_TIMEOUT_SECONDS = 10
_TIMEOUT_IF_CACHED_SECONDS = 3
_USUAL_FOLDER = re.compile(
    r"(hf[_-])?(assets|cache|checkpoint|ckpt|config|data|dataset|experiment|file|hf|output|out"
    r"|model|pretrained|resource|result|run|save|tmp|tokenizer|vocab|weight|workspace)s?([_-]hf)?"
    r"|(iter_|checkpoint-|(global_)?step_)\d+|.*\.(json|model|txt)",
    re.IGNORECASE,
)
_OWNERLESS_MODEL = re.compile(r"(distil)?(gpt2|bert|roberta)|t5-|xlm-|openai-gpt")


class HubOutageError(CheckpointError):
    """The hub is there, but failed. Unlike a refusal, that says nothing about what it holds."""


def is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name))


def is_saved_hub_id(name: str) -> bool:
    """For a name that a trainer saved, which is as often a relative path on another machine."""
    owner, _, own_name = name.rpartition("/")
    if not is_hub_id(name) or _USUAL_FOLDER.fullmatch(own_name):
        return False
    if not owner:
        return bool(_OWNERLESS_MODEL.match(own_name))
    return not (_USUAL_FOLDER.fullmatch(owner) or Path(owner).is_dir())


def is_other_revision(folder: Path, name: str, revision: str) -> bool:
    """Whether `folder` is the cache's copy of another commit of that repository."""
    cache = folder.parent.parent
    if cache.name != f"models--{name.replace('/', '--')}":
        return False
    reference = cache / "refs" / revision
    commit = reference.read_text().strip() if reference.is_file() else revision
    return not folder.name.startswith(commit)


class Repository:
    """After its first download it stays at that commit, so that all files are of one version."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        if revision is not None and not (isinstance(revision, str) and revision):
            raise invalid("revision", revision, "a branch, a tag or a commit")
        self.name = name
        self.failure: CheckpointError | None = None  # once the cache has had to stand in
        self._revision = revision or "main"
        self._listed_as: str | None = None  # a mirror may know a branch, but not its commit
        self._sizes: dict[str, int | None] = {}

    def cached(self, patterns: Sequence[str]) -> Path | None:
        """The folder of the files that match, if the cache is known to have them all."""
        folder = self._in_cache(patterns)
        # Without the repository's listing, the library cannot tell that a download is partial.
        is_listed = folder and (folder.parents[1] / "trees" / f"{folder.name}.json").is_file()
        return folder if is_listed else None

    def download(
        self, patterns: Sequence[str], optional: Sequence[str] = (), *, is_newest: bool = False
    ) -> Path:
        """If the hub cannot be had, a cache that lacks only `optional` files will do.

        With `is_newest`, the hub is asked even if the cache has them all.
        """
        wanted, fallback = [*patterns, *optional], self._in_cache(patterns)
        timeout = _TIMEOUT_IF_CACHED_SECONDS if fallback else _TIMEOUT_SECONDS
        try:
            if self.failure:
                raise self.failure
            known = None if is_newest else self.cached(wanted)
            folder = known or self._ask(partial(self._fetch, wanted, timeout), not fallback)
        except CheckpointError as error:
            if not fallback:
                raise
            folder, self.failure = fallback, error
        self._revision = folder.name
        return folder

    @property
    def listed_sizes(self) -> dict[str, int | None]:
        """Of each file, in bytes. A mirror may leave them out."""
        return self._sizes or self._ask(self._list_files)

    def size_of(self, file: str) -> int:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        if size := self.listed_sizes[file]:
            return size
        url = hf_hub_url(self.name, file, revision=self._revision)
        return self._ask(partial(get_hf_file_metadata, url, timeout=_TIMEOUT_SECONDS)).size or 0

    def read(self, file: str, start: int, size: int) -> bytes:
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        def fetch() -> bytes:
            url = hf_hub_url(self.name, file, revision=self._revision)
            headers = build_hf_headers() | {"range": f"bytes={start}-{start + size - 1}"}
            reply = get_session().get(url, headers=headers, timeout=_TIMEOUT_SECONDS)
            hf_raise_for_status(reply)
            # A server may ignore the range.
            return bytes(
                reply.content if reply.status_code == 206 else reply.content[start:][:size]
            )

        return self._ask(fetch) if size else b""

    def _list_files(self, timeout: float = _TIMEOUT_SECONDS) -> dict[str, int | None]:
        """Asks every time, to find out whether the hub answers, but keeps the first listing."""
        from huggingface_hub import HfApi

        # Not `list_repo_tree`, which has slow retries of its own and no time limit.
        self._listed_as = self._listed_as or self._revision
        about = HfApi().model_info(
            self.name, revision=self._listed_as, timeout=timeout, files_metadata=True
        )
        self._sizes = self._sizes or {file.rfilename: file.size for file in about.siblings or ()}
        return self._sizes

    def _fetch(self, patterns: list[str], timeout: float) -> Path:
        from huggingface_hub import hf_hub_download, snapshot_download
        from huggingface_hub.errors import LocalEntryNotFoundError

        # The download's own first request has no time limit, and hides why it failed.
        names = [n for n in self._list_files(timeout) if any(fnmatch(n, p) for p in patterns)]
        revision = self._revision
        with _bars_only_on_a_terminal():
            # From a mirror that cannot list a commit, this gives an error or a partial folder.
            try:
                folder = Path(
                    snapshot_download(self.name, revision=revision, allow_patterns=patterns)
                )
                revision = folder.name
            except LocalEntryNotFoundError:
                if not names:
                    raise
            for name in names:
                file = hf_hub_download(self.name, name, revision=revision)
                folder = Path(file).parents[name.count("/")]
                revision = folder.name
        return folder

    def _in_cache(self, patterns: Sequence[str]) -> Path | None:
        from huggingface_hub import snapshot_download

        with suppress(OSError, ValueError):
            return Path(
                snapshot_download(
                    self.name,
                    revision=self._revision,
                    allow_patterns=list(patterns),
                    local_files_only=True,
                )
            )
        return None

    def _ask(self, request: Callable[[], T], may_retry_silence: bool = True) -> T:
        pauses = iter(_PAUSES_SECONDS)
        while True:
            try:
                return request()
            except Exception as error:  # the library's own, and those of its HTTP client
                failure = self._explain(error)
                is_passing = isinstance(failure, HubOutageError)
                is_passing &= may_retry_silence or _status_of(error) is not None
                if not is_passing or (pause := next(pauses, None)) is None:
                    raise failure from error
                if (asked := _pause_asked_for(error)) > pause:
                    if asked > _MAX_PAUSE_SECONDS or not may_retry_silence:  # the cache will do
                        raise HubOutageError(f"{failure}, in {asked} s") from error
                    logger.warning("The Hugging Face hub limits requests; waiting %d s.", asked)
                    pause = asked
            time.sleep(pause)

    def _explain(self, error: BaseException) -> CheckpointError:
        status, kinds = _status_of(error), [type(cause).__name__ for cause in _causes(error)]
        if "GatedRepoError" in kinds:
            return CheckpointError(
                f"{self.name} is gated. Ask for access at https://huggingface.co/{self.name}, "
                "then log in with `hf auth login` or set HF_TOKEN"
            )
        if "RevisionNotFoundError" in kinds:
            return CheckpointError(f"{self.name} has no revision {self._revision!r}")
        if status in (408, 429) or (status or 0) >= 500:
            return HubOutageError(
                f"the Hugging Face hub keeps answering HTTP {status} for {self.name}; try later"
            )
        if not status and (kind := next((k for k in kinds if re.match("Read|Remote", k)), None)):
            return HubOutageError(
                f"the Hugging Face hub does not answer for {self.name} ({kind}); try again later"
            )
        cause = f"HTTP {status}: it is absent or private" if status else f"{kinds[0]}: {error}"
        return CheckpointError(
            f"{self.name!r} is not a path, and could not be fetched from the Hugging Face hub "
            f"({cause.splitlines()[0][:200]})"
        )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _status_of(error: BaseException) -> int | None:
    replies = (getattr(cause, "response", None) for cause in _causes(error))
    return next((int(reply.status_code) for reply in replies if reply is not None), None)


def _pause_asked_for(error: BaseException) -> int:
    """In seconds. The hub's own header reads `"api";r=0;t=55`, and a proxy's is `Retry-After`."""
    for cause in _causes(error):
        reply = getattr(cause, "response", None)
        if reply is not None and reply.status_code == 429:
            reset = re.search(r"\bt=(\d{1,9})", reply.headers.get("ratelimit", ""))
            found = reset or re.fullmatch(r"(\d{1,9})", reply.headers.get("retry-after", ""))
            return int(found[1]) if found else 0
    return 0


@contextmanager
def _bars_only_on_a_terminal() -> Iterator[None]:
    from huggingface_hub.utils.tqdm import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    if sys.stderr.isatty() or are_progress_bars_disabled():
        yield
        return
    disable_progress_bars()
    try:
        yield
    finally:
        enable_progress_bars()
