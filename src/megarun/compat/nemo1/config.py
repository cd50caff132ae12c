"""A NeMo 1 model's config, as callers read it, edit it and hand it back."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from megarun.checkpoint.nemo.archive import open_archive
from megarun.checkpoint.nemo.locating import CONFIG, is_packed
from megarun.checkpoint.opening import PathLike
from megarun.checkpoint.storage.files import Blob, DiskFolder
from megarun.checkpoint.types import Checkpoint
from megarun.compat.shared.hardware import preview
from megarun.parallel.layout import Layout

_SIZES = {"tp": "tensor", "pp": "pipeline", "ep": "expert"}


def read_config(
    path: PathLike, checkpoint: Checkpoint | None = None, override: PathLike | None = None
) -> DictConfig:
    """A `.nemo` file's own, whole. For any other save, the settings that megarun read."""
    if is_packed(packed := Path(path)):
        folder = DiskFolder(packed) if packed.is_dir() else open_archive(Blob.of_file(packed))
        return OmegaConf.create(folder.blob(CONFIG).read_settings())
    checkpoint = checkpoint or preview(path, config=override)
    values = {name: origin.value for name, origin in checkpoint.settings.origins.items()}
    sizes = {
        f"{kind}_model_parallel_size": checkpoint.saved_layout.get(axis, 1)
        for axis, kind in _SIZES.items()
    }
    plain = {name: value for name, value in values.items() if isinstance(value, str | int | float)}
    return OmegaConf.create(plain | sizes)


def layout_in(config: Mapping[Any, Any]) -> Layout:
    sizes = {axis: config.get(f"{kind}_model_parallel_size") for axis, kind in _SIZES.items()}
    return Layout(**{axis: n for axis, n in sizes.items() if isinstance(n, int) and n > 0})


@contextmanager
def as_override(path: PathLike, config: PathLike | Mapping[Any, Any] | None) -> Iterator[Any]:
    """For `load`, which passes over a file's training settings, but refuses a mapping's."""
    if not isinstance(config, Mapping):
        yield config
        return
    values: Any = OmegaConf.to_container(OmegaConf.create(config))  # type: ignore[call-overload]
    if not is_packed(Path(path)):
        saved: Any = OmegaConf.to_container(read_config(path))
        values = {name: value for name, value in values.items() if saved.get(name) != value}
    with tempfile.TemporaryDirectory(prefix="megarun-") as folder:
        OmegaConf.save(values, file := Path(folder) / "override_config.yaml")
        yield file
