"""Finds a kernel's machine code: in this process, on disk, or else by compiling it.

Only compiling imports Numba, which takes longer than loading a small model.
"""

import ctypes
import fcntl
import hashlib
import logging
import marshal
import os
import re
import stat
import struct
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import llvmlite
from llvmlite import binding
from torch import Tensor

from megarun.ops.cpu.target import CPU_NAME, FEATURES

logger = logging.getLogger(__name__)

# For each argument: int, float, bool or NoneType, or a tensor's type and number of dims.
Kinds = tuple[Any, ...]

# As Numba calls a function: room for a result and for an error, then its own arguments.
_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 3, ctypes.c_int64, ctypes.c_int64)
_ROOM = ctypes.create_string_buffer(16)
_CACHE_FORMAT = 2
_LOCK = threading.Lock()
_ENGINES: list[binding.ExecutionEngine] = []  # they own the code


class BoundKernel(NamedTuple):
    """A kernel with its arguments, whose tensors the caller must keep alive."""

    address: int
    arguments: bytes  # 8 bytes a number; a tensor is its address and then its shape
    function: Callable[..., int]

    def run(self, part: int = 0, num_parts: int = 1) -> None:
        self.function(_ROOM, _ROOM, self.arguments, part, num_parts)


def bind(kernel: str, *args: Tensor | float | None) -> BoundKernel:
    """`kernel` names a module of this package and a function in it."""
    kinds: list[Any] = []
    numbers: list[float] = []
    for arg in args:
        if isinstance(arg, Tensor):
            assert arg.is_contiguous(), "the kernels index memory directly"
            kinds.append((arg.dtype, arg.ndim))
            numbers += arg.data_ptr(), *arg.shape
        else:
            kinds.append(type(arg))
            numbers.append(arg or 0)
    address, layout, function = _load(kernel, tuple(kinds))
    return BoundKernel(address, layout.pack(*numbers), function)


@cache
def _load(kernel: str, kinds: Kinds) -> tuple[int, struct.Struct, Callable[..., int]]:
    with _LOCK:
        object_files = marshal.loads(_read_or_compile(kernel, kinds))
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        machine = binding.Target.from_default_triple().create_target_machine()
        engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
        for code in object_files:
            engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
        _ENGINES.append(engine)
    address = engine.get_function_address("entry")
    codes = (
        "q" * (1 + kind[1]) if isinstance(kind, tuple) else "d" if kind is float else "q"
        for kind in kinds
    )
    return address, struct.Struct("".join(codes)), _ENTRY(address)


def _read_or_compile(kernel: str, kinds: Kinds) -> bytes:
    source, target = _digest("cpu." + kernel.partition(".")[0]), (sys.platform, CPU_NAME, FEATURES)
    key = hashlib.sha256(
        repr((_CACHE_FORMAT, source, llvmlite.__version__, target, kinds)).encode()
    )
    path = cache_folder() / f"{kernel}-{key.hexdigest()[:24]}"
    if code := _read_code(path):
        return code
    with ExitStack() as locked:
        file = None
        with suppress(OSError):  # With nowhere to write, each process compiles for itself.
            path.parent.mkdir(parents=True, exist_ok=True)
            file = locked.enter_context(_open_own(path, os.O_RDWR | os.O_CREAT))
            # Ranks that start together wait for the first to compile.
            fcntl.flock(file, fcntl.LOCK_EX)
        if code := _read_code(path):
            return code

        _explain_the_wait()
        from megarun.ops.cpu.jit import compile_kernel

        code = bytes(compile_kernel(kernel, kinds))
        with suppress(OSError):
            if file:
                file.truncate()
                file.write(_seal(path, code) + code)
        return code


def _read_code(path: Path) -> bytes:
    """A file starts with a digest of the rest, so a damaged one is compiled again."""
    with suppress(OSError), _open_own(path, os.O_RDONLY) as file:
        stored = file.read()
        if stored[:32] == _seal(path, stored[32:]):
            return stored[32:]
    return b""


def _seal(path: Path, code: bytes) -> bytes:
    """With the name, since whoever can write to the folder could swap two of our files."""
    return hashlib.sha256(path.name.encode() + code).digest()


def _open_own(path: Path, flags: int) -> BinaryIO:
    """Raises for a file that another user could have written, since its content will be run."""
    descriptor = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o644)
    status = os.fstat(descriptor)
    is_own = status.st_uid in (os.geteuid(), 0) and not status.st_mode & 0o022
    if not (is_own and stat.S_ISREG(status.st_mode)):
        os.close(descriptor)
        raise PermissionError(path)
    return os.fdopen(descriptor, "r+b" if flags & os.O_RDWR else "rb", buffering=0)


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("NUMBA_CACHE_DIR") or home) / "megarun" / "kernels"


@cache
def _digest(module: str) -> str:
    """Of a module of `megarun.ops`, and of all that it imports from there."""
    source = Path(__file__).parents[1].joinpath(*module.split(".")).with_suffix(".py").read_bytes()
    imported = re.findall(rb"^from megarun\.ops\.([\w.]+) import", source, re.MULTILINE)
    return hashlib.sha256(
        source + repr([_digest(m.decode()) for m in imported]).encode()
    ).hexdigest()


@cache
def _explain_the_wait() -> None:
    if sys.stderr.isatty():
        logger.warning("Compiling kernels for this CPU, which takes some seconds, once.")
