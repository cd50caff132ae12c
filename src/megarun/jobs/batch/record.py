"""The resume record: what an output was made from. docs/batch.md gives its format."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, BinaryIO, Self

from megarun.errors import MegarunError

_FORMAT = "megarun-batch"
RECORD_VERSION = 3


class ResumeError(MegarunError):
    """The output that exists cannot be continued."""

    def __init__(self, output: Path, cause: str) -> None:
        super().__init__(
            f"cannot resume {output}: {cause}. Name another output, or pass --overwrite to "
            "start again"
        )


def record_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.resume.json")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """A full disk or a forbidden folder gets a message, and the run can be resumed."""
    try:
        yield
    except OSError as error:
        raise MegarunError(f"cannot write {path}: {error.strerror}") from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A kill leaves the old file or the new one, never a part. The new one gets the old mode."""
    draft = path.with_name(f".{path.name}.megarun-draft")
    with writing(path):
        try:
            with draft.open("wb") as file:
                if path.exists():
                    shutil.copymode(path, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


@dataclass(frozen=True)
class Record:
    seed: int
    input: dict[str, Any]
    options: dict[str, Any]
    model: dict[str, Any]
    runtime: dict[str, Any]
    save: dict[str, Any] = field(default_factory=dict)  # version 1 may lack it
    settings: dict[str, Any] = field(default_factory=dict)  # version 1 had none of them
    container: dict[str, Any] = field(default_factory=dict)  # its sha256, once it is written
    version: int = RECORD_VERSION

    @classmethod
    def read(cls, output: Path) -> Self:
        path = record_path(output)
        try:
            saved = json.loads(path.read_bytes())
        except FileNotFoundError:
            raise ResumeError(output, f"it exists, but its record {path.name} does not") from None
        except (OSError, ValueError, RecursionError) as error:
            raise ResumeError(output, f"{path.name} is damaged ({error})") from error
        if not isinstance(saved, dict) or saved.get("format") != _FORMAT:
            raise ResumeError(output, f"{path.name} is not a resume record")
        if (version := saved.get("version")) not in range(1, RECORD_VERSION + 1):
            cause = (
                f"{path.name} has version {version}, and this megarun reads up to {RECORD_VERSION}"
            )
            raise ResumeError(output, cause)
        if version == 1:
            saved = {"save": {}, "settings": {}} | saved
        if version in (1, 2):
            saved = {"container": {}} | saved
        values: dict[str, Any] = {each.name: saved.get(each.name) for each in fields(cls)}
        for name, value in values.items():
            if type(value) is not (int if name in ("seed", "version") else dict):
                raise ResumeError(output, f"{path.name} is damaged (it has no {name})")
        return cls(**values)

    def write(self, output: Path) -> None:
        saved = {"format": _FORMAT, "version": self.version} | asdict(self)
        with replacing(record_path(output)) as file:
            file.write(f"{json.dumps(saved, indent=2)}\n".encode())


def as_recorded(values: Mapping[str, Any]) -> dict[str, Any]:
    """`values` as they read back from a record. JSON has no infinity, so that becomes text."""
    return dict(json.loads(json.dumps(values), parse_constant=str))


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """`a was 1 and is now 2, b was ...`, or nothing."""

    def show(value: Any) -> str:
        text = "unset" if value is None else json.dumps(value, ensure_ascii=False)
        return text if len(text) <= 200 else f"{text[:200]}..."

    return ", ".join(
        f"{name} was {show(before.get(name))} and is now {show(now.get(name))}"
        for name in {**before, **now}
        if before.get(name) != now.get(name)
    )
