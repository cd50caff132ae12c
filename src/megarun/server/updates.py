"""New weights for a running server: from a path that a client names, or from a run's new saves."""

import asyncio
import logging
import os
from functools import partial
from itertools import takewhile
from pathlib import Path
from stat import S_ISDIR

from megarun.checkpoint.loader import saves
from megarun.checkpoint.nemo import files as locating
from megarun.checkpoint.runs import RunStep, list_steps
from megarun.errors import MegarunError, OptionError
from megarun.protocols.wire import Refusal
from megarun.server.service import Service

logger = logging.getLogger(__name__)

_MAX_ENTRIES = 100_000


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
    is_inside = Path(os.path.realpath(file)).is_relative_to(os.path.realpath(allowed))
    if not (is_inside or file in service.llm.checkpoint.stamps):
        raise Refusal(403, f"this save needs a {file.name} outside the folder of --allow-updates")


def confine(given: str, allowed: str | os.PathLike[str] | None) -> Path:
    """A relative path starts at `allowed`. No link, in the path or under it, may lead out."""
    if allowed is None:
        raise Refusal(403, "this server takes no new weights; start it with --allow-updates DIR")
    if "\0" in given:
        raise OptionError("path holds a NUL character")
    root = Path(os.path.realpath(allowed))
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
    taken, last_problem = service.llm.version, None
    refused: tuple[Path, float] | None = None
    while True:
        await asyncio.sleep(service.settings.follow_seconds)
        try:
            newest = await asyncio.to_thread(_newer_save, Path(run).expanduser(), taken)
            if newest and newest != refused:
                refused = newest  # it gets another try only if its files change
                await update(service, newest[0])
                taken, refused = newest[0].name, None
            last_problem = None
        except Exception as error:
            if str(error) != last_problem:
                is_expected = isinstance(error, MegarunError | OSError)
                logger.warning("Cannot follow %s: %s", run, error, exc_info=not is_expected)
            last_problem = str(error)


def steps_to_follow(run: Path) -> list[RunStep]:
    """Best first. Empty if `run` is not a run."""
    inside = [save for save in locating.find_saves(run) if run in save.parents]
    return list(map(RunStep, locating.newest_first(inside))) or list_steps(run)


def _newer_save(run: Path, taken: str) -> tuple[Path, float] | None:
    """The newest whole one, with the time of its last change. Older ones are not even read."""
    for step in takewhile(lambda step: step.path.name != taken, steps_to_follow(run)):
        if not step.problem and any(save.complete for save in saves(step.path)):
            files = step.path, *step.path.rglob("*"), *locating.rank_files(step.path)
            return step.path, max(file.stat().st_mtime for file in files if file.exists())
    return None
