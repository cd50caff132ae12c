"""What every format of export shares: a folder that appears whole, and says what is in it."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from megarun import __version__
from megarun.checkpoint.types import Checkpoint
from megarun.errors import CheckpointError, OptionError, summarize
from megarun.tensors import Box, Derived, LazyTensor
from megarun.urls import publishing

# Of the ignored tensors: Megatron's, and transformers' layers past the last.
_PREDICTS_AHEAD = re.compile(r"((model|module)\.)*mtp[._]|model\.layers\.\d+\.eh_proj")
_SOURCE_FILE = "megarun_export.json"


class Exported(NamedTuple):
    kind: str  # such as the name of the class in transformers
    left_out: list[str]


def require_language_model(checkpoint: Checkpoint) -> None:
    """Any other would come out as one, with its embedding in place of its head."""
    if checkpoint.head:
        raise CheckpointError(
            f"a {checkpoint.head.kind} keeps its head only in an export for transformers"
        )


def describe_source(checkpoint: Checkpoint, left_out: list[str]) -> dict[str, str]:
    """The text of the file that says so, by its name."""
    source = {
        "megarun": __version__,
        # Without the folders above, since exports get published.
        "source": "/".join(checkpoint.path.parts[-2:]),
        "version": checkpoint.version,
        "format": checkpoint.format,
        **({"averaged": checkpoint.averaged} if checkpoint.averaged else {}),
        "left_out": left_out,
    }
    return {_SOURCE_FILE: json.dumps(source, indent=2)}


def write_texts(folder: Path, texts: Mapping[str, str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")


def find_left_out(checkpoint: Checkpoint, num_mtp_layers: int) -> list[str]:
    depth = len(checkpoint.config.mtp_layers)
    dropped = [f"depth {index + 1}" for index in range(num_mtp_layers, depth)]
    if not depth:
        dropped = [name for name in checkpoint.ignored if _PREDICTS_AHEAD.match(name)]
    parts = {
        "the multi-token prediction layers": dropped,
        "all but the language model": list(checkpoint.other_towers),
    }
    return [f"{part}: {summarize(names, 2)}" for part, names in parts.items() if names]


@contextmanager
def appearing_whole(folder: Path, num_bytes: int) -> Iterator[Path]:
    """A local draft, which becomes `folder` once it is whole. That may be a URL."""
    with publishing(folder) as local, _renamed_at_last(local, num_bytes) as draft:
        yield draft


@contextmanager
def _renamed_at_last(folder: Path, num_bytes: int) -> Iterator[Path]:
    """A draft beside `folder`, which takes its name once all of it is on the disk."""
    try:
        target = folder.expanduser().resolve()
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise OptionError(f"{folder} already exists and is not an empty folder")
        if target.is_mount() or target == Path.cwd():
            raise OptionError(f"{folder} is in use and cannot be replaced; name a folder inside it")
        target.parent.mkdir(parents=True, exist_ok=True)
        if num_bytes > (free := shutil.disk_usage(target.parent).free):
            raise OptionError(
                f"the export needs {num_bytes / 1e9:.1f} GB, "
                f"but {target.parent} has {free / 1e9:.1f} GB free"
            )
        with tempfile.TemporaryDirectory(prefix=".megarun-export-", dir=target.parent) as scratch:
            draft = Path(scratch, "draft")  # unlike `scratch`, it gets the usual permissions
            draft.mkdir()
            yield draft
            for path in filter(Path.is_file, draft.rglob("*")):
                with path.open("ab") as file:
                    os.fsync(file.fileno())
            draft.rename(target)
    except OSError as error:
        raise OptionError(f"cannot write {folder}: {error.strerror}") from error


def all_in_type(
    tensors: Mapping[str, LazyTensor], chosen: torch.dtype | None, usual: torch.dtype, bias: str
) -> dict[str, LazyTensor]:
    """Routers' biases, whose names end in `bias`, keep their type: rounding changes routes."""
    return {
        name: tensor if bias and name.endswith(bias) else in_type(name, tensor, chosen, usual)
        for name, tensor in tensors.items()
    }


def in_type(
    name: str, tensor: LazyTensor, chosen: torch.dtype | None, usual: torch.dtype
) -> LazyTensor:
    if not tensor.dtype.is_floating_point:
        return tensor
    if chosen is None:
        # Norms are fp32 here for the sake of `1 + weight`, and mostly fit their saved type again.
        if len(tensor.shape) > 1 or not torch.equal((v := tensor.read()).to(usual).to(v.dtype), v):
            return tensor
        chosen = usual

    def read_box(box: Box) -> Tensor:
        values = tensor.read_box(box)
        converted = values.to(chosen)
        if (converted.isinf() & values.isfinite()).any():
            raise OptionError(f"{name} has values too large for {chosen}")
        return converted

    return Derived(tensor.shape, chosen, read_box)


def count_bytes(tensors: Iterable[LazyTensor]) -> int:
    return sum(tensor.numel * tensor.dtype.itemsize for tensor in tensors)
