"""New weights for a running server: from a path that a client names, or from a run's new saves."""

import asyncio
import logging
import os
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from stat import S_ISDIR
from typing import NamedTuple

from megarun.checkpoint.loader import saves
from megarun.checkpoint.nemo import files as nemo_files
from megarun.checkpoint.runs import RunStep, list_steps, step_of
from megarun.checkpoint.storage.files import check_unchanged, stamps_under
from megarun.checkpoint.types import Checkpoint
from megarun.errors import CheckpointError, MegarunError, OptionError
from megarun.protocols.wire import Refusal
from megarun.server.service import Service
from megarun.stores import StoreError
from megarun.urls import Url, as_path, listings_kept

logger = logging.getLogger(__name__)

_MAX_ENTRIES = 100_000
_REST_FACTOR = 10  # so that a save of thousands of files does not keep a file server busy


async def update(
    service: Service,
    path: Path,
    version: str | None = None,
    allowed: str | os.PathLike[str] | None = None,  # the folder to stay in, if any
) -> str:
    """The name of the new weights, once they answer."""

    def change() -> str:
        check = partial(_check_file, service, allowed) if allowed else None
        service.llm._update(path, version, check)
        logger.info("Now serving the weights %r.", service.llm.version)
        return service.llm.version

    return await service.engine.run_between_calls(change)


def _check_file(service: Service, allowed: str | os.PathLike[str], file: Path) -> None:
    """A save's other files may lie beside or above its path, and its settings may name more.

    The files of the model that the server began with are an adapter's base.
    """
    is_inside = file.resolve().is_relative_to(_real_folder(allowed))
    if not (is_inside or file in service.llm.checkpoint.stamps):
        raise Refusal(403, f"this save needs a {file.name} outside the folder of --allow-updates")


def _real_folder(allowed: str | os.PathLike[str]) -> Path:
    return as_path(allowed).expanduser().resolve()


def confine(given: str, allowed: str | os.PathLike[str] | None) -> Path:
    """A relative path starts at `allowed`. No link, in the path or under it, may lead out."""
    if allowed is None:
        raise Refusal(403, "this server takes no new weights; start it with --allow-updates DIR")
    if "\0" in given:
        raise OptionError("path holds a NUL character")
    if isinstance(as_path(given), Url):
        raise Refusal(403, "a URL lies outside the folder of --allow-updates")
    root = _real_folder(allowed)
    outside = Refusal(403, f"the path {given!r} leads outside the folder of --allow-updates")
    path = Path(os.path.realpath(root / given))
    unvisited, seen = [path], {path}
    while unvisited:
        if not (entry := unvisited.pop()).is_relative_to(root):
            raise outside
        if len(seen) > _MAX_ENTRIES:
            raise OptionError(f"the path holds over {_MAX_ENTRIES:,} files; name one save")
        try:
            inside = list(entry.iterdir()) if S_ISDIR(entry.stat().st_mode) else []
        except OSError as error:
            raise OptionError(f"the path {given!r} cannot be read: {error.strerror}") from None
        found = {Path(os.path.realpath(each)) for each in inside} - seen
        unvisited += found
        seen |= found
    return path


async def follow_run(service: Service, run: str | os.PathLike[str]) -> None:
    """Takes the newest whole save whenever that changes, until it is cancelled."""
    follower = _Follower(as_path(run).expanduser(), service.llm.checkpoint)
    pause, last_problem = 0.0, None
    while True:
        await asyncio.sleep(pause)
        pause = service.settings.follow_seconds
        try:
            save = await asyncio.to_thread(follower.next_save)
            pause = max(pause, _REST_FACTOR * follower.listing_seconds)
            if save:
                try:
                    await update(service, save.path)
                except Exception as error:
                    is_outage = isinstance(error, StoreError)
                    if not is_outage:
                        follower.pass_over(save)
                    if service.llm.driver.refusal:  # it broke off, so any whole save is better
                        follower.take(None)
                        pause = pause if is_outage else 0.0
                    raise
                follower.take(save)
            last_problem = None
        except Exception as error:
            if str(error) != last_problem:
                is_expected = isinstance(error, MegarunError | OSError)
                logger.warning("Cannot follow %s: %s", run, error, exc_info=not is_expected)
            last_problem = str(error)


class _SaveState(NamedTuple):
    path: Path
    stamp: int  # changes when any of its files does


class _Follower:
    """Chooses among a run's saves. Each is parsed once, and again only when its files change."""

    def __init__(self, run: Path, loaded: Checkpoint) -> None:
        self._run = run
        self._loaded: Checkpoint | None = loaded  # until its save has been seen, or another taken
        self._passed_over: dict[Path, int] = {}
        self._rewritten: _SaveState | None = None
        self._taken: _SaveState | None = None
        self.listing_seconds = 0.0  # of the last look

    def next_save(self) -> _SaveState | None:
        """The newest whole one, unless it is being served. Older ones are not even listed."""
        self.listing_seconds = 0.0
        for step in steps_to_follow(self._run):
            if step.problem or not (save := self._state_of(step.path)):
                continue
            # Not by its version, which for a mean names several saves.
            if self._loaded and step_of(self._loaded.path).path.name == save.path.name:
                self._taken = save if _is_unchanged(self._loaded) else save._replace(stamp=0)
                self._loaded = None
            is_served = self._taken is not None and save.path == self._taken.path
            if is_served and (save == self._taken or save != self._rewritten):
                # Overwritten file by file, it looks whole throughout. So it must be still first.
                self._rewritten = save
                return None
            if self._passed_over.get(save.path) != save.stamp:
                if any(each.complete for each in saves(save.path)):
                    return save
                self.pass_over(save)
            if is_served:
                return None
        return None

    def take(self, save: _SaveState | None) -> None:
        """None if the weights are no save's, after an update that broke off."""
        self._taken, self._loaded = save, None

    def pass_over(self, save: _SaveState) -> None:
        self._passed_over[save.path] = save.stamp

    def _state_of(self, path: Path) -> _SaveState | None:
        start = time.monotonic()
        stamps = stamps_under(path, *nemo_files.rank_files(path))
        self.listing_seconds += time.monotonic() - start
        return _SaveState(path, hash(frozenset(stamps.items()))) if stamps else None


def _is_unchanged(checkpoint: Checkpoint) -> bool:
    with suppress(CheckpointError):
        check_unchanged(checkpoint.stamps)
        return True
    return False


@listings_kept()
def steps_to_follow(run: Path) -> list[RunStep]:
    """Best first. Empty if `run` is not a run."""
    inside = [save for save in nemo_files.find_saves(run) if run in save.parents]
    return list(map(RunStep, nemo_files.newest_first(inside))) or list_steps(run)
