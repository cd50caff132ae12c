"""A model on the Hugging Face hub: downloaded, or read where it lies."""

from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from megarun.checkpoint.huggingface import save as huggingface
from megarun.checkpoint.huggingface.config import to_model_config
from megarun.checkpoint.nemo.nemo1 import read_packed
from megarun.checkpoint.saved_settings import Overrides
from megarun.checkpoint.storage.files import Blob, DiskFolder, Folder, IncompleteError
from megarun.checkpoint.types import Checkpoint
from megarun.errors import CheckpointError, summarize
from megarun.hub import Repository
from megarun.text.loader import OPTIONAL_FILES, TOKENIZER_FILES

_SMALL_FILES = ("config.json", "generation_config.json", *TOKENIZER_FILES)
_ARCHIVES = "*.nemo"
_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*", _ARCHIVES)  # in order of preference


def download_model(repository: Repository, overrides: Overrides) -> Path:
    """What the small files show to be unsupported is refused before the weights are fetched."""
    if path := _cached_model(repository):
        return path
    folder = repository.download(_SMALL_FILES, OPTIONAL_FILES, is_newest=True)
    pattern = _weights_pattern(repository, folder)
    if pattern != _ARCHIVES:
        settings = huggingface.read_settings(DiskFolder(folder), overrides)
        if settings.require(int, "num_hidden_layers") < 10_000:
            to_model_config(settings, settings.require(int, "vocab_size"))
    return _model_in(repository.download([pattern]), pattern)


def read_on_hub(repository: Repository, overrides: Overrides) -> Checkpoint | None:
    """Fetches the small files, and of the weights only what is read. None if all are here."""
    if _cached_model(repository):
        return None
    folder = repository.download(_SMALL_FILES, OPTIONAL_FILES, is_newest=True)
    if repository.failure:
        return None
    remote = _HubFolder(repository)
    if _weights_pattern(repository, folder) != _ARCHIVES:
        return huggingface.read(folder, overrides, remote)
    if overrides.base:  # so it is an adapter, which is small and is read whole
        return None
    (name,) = (name for name in remote.names() if fnmatch(name, _ARCHIVES))
    return read_packed(folder / name, overrides, remote.blob(name))


def _cached_model(repository: Repository) -> Path | None:
    for pattern in _WEIGHTS:
        folder = repository.cached([*_SMALL_FILES, *OPTIONAL_FILES, pattern])
        if folder and any(folder.glob(pattern)):
            return _model_in(folder, pattern)
    return None


def _model_in(folder: Path, pattern: str) -> Path:
    return min(folder.glob(pattern), default=folder) if pattern == _ARCHIVES else folder


def _weights_pattern(repository: Repository, folder: Path) -> str:
    names = DiskFolder(folder).names() if repository.failure else list(repository.listed_sizes)
    for pattern in _WEIGHTS[0 if "config.json" in names else -1 :]:
        found = [name for name in names if fnmatch(name, pattern) and "/" not in name]
        if pattern == _ARCHIVES and len(found) > 1:
            raise CheckpointError(
                f"{repository.name} holds {summarize(found)}; download one and give its path"
            )
        if found:
            return pattern
    raise repository.failure or CheckpointError(
        f"{repository.name} holds neither a Hugging Face model nor a .nemo file. For any other "
        f"checkpoint, run `hf download {repository.name}` and give its path"
    )


class _HubBlob(Blob):
    def read_into(self, buffer: memoryview) -> None:
        assert isinstance(self.owner, Repository)
        buffer[:] = self.owner.read(self.path.name, self.start, self.size)


@dataclass(frozen=True)
class _HubFolder(Folder):
    repository: Repository

    def names(self) -> list[str]:
        return sorted(name for name in self.repository.listed_sizes if "/" not in name)

    def blob(self, name: str) -> Blob:
        if name not in self:
            raise IncompleteError(f"{self}/{name} is missing")
        size = self.repository.size_of(name)
        return _HubBlob(f"{self}/{name}", Path(name), 0, size, self.repository)

    def __truediv__(self, name: str) -> Folder:
        raise CheckpointError(f"{self}/{name} is a folder, which is read only once downloaded")

    def __str__(self) -> str:
        return self.repository.name
