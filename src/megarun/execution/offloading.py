"""Giving the memory of weights back to the device, and taking it again."""

import ctypes
import mmap
import tempfile
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, UntypedStorage

from megarun.errors import OptionError


def offload(tensors: Sequence[Tensor]) -> Callable[[], None]:
    """Returns what brings their values back. On a GPU they will then have other addresses."""
    storages = {each.data_ptr(): each for each in (t.untyped_storage() for t in tensors)}
    parts = [storage for storage in storages.values() if storage.nbytes()]
    return _to_host(parts) if parts and parts[0].device.type == "cuda" else _to_file(parts)


def _to_host(storages: Sequence[UntypedStorage]) -> Callable[[], None]:
    copies = [_as_bytes(storage).cpu() for storage in storages]
    for storage in storages:
        storage.resize_(0)
    torch.cuda.empty_cache()

    def restore() -> None:
        torch.cuda.empty_cache()
        for storage, copy in zip(storages, copies, strict=True):
            storage.resize_(len(copy))
            _as_bytes(storage).copy_(copy)

    return restore


def _to_file(storages: Sequence[UntypedStorage]) -> Callable[[], None]:
    file = tempfile.TemporaryFile(prefix="megarun-")  # noqa: SIM115 (`restore` closes it)
    try:
        for storage in storages:
            file.write(_as_bytes(storage).numpy().data)
        file.flush()
    except OSError as error:
        raise OptionError(
            f"the weights cannot be set aside in {tempfile.gettempdir()}: {error.strerror}; "
            "set TMPDIR to a folder with room"
        ) from error
    for storage in storages:
        _discard_pages(storage)

    def restore() -> None:
        file.seek(0)
        for storage in storages:
            file.readinto(_as_bytes(storage).numpy().data)
        file.close()

    return restore


def _discard_pages(storage: UntypedStorage) -> None:
    """Packed weights are cut from larger regions, so they cannot simply be freed."""
    start = storage.data_ptr() + -storage.data_ptr() % mmap.PAGESIZE
    length = (storage.data_ptr() + storage.nbytes() - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if length > 0:
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED
        )


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
