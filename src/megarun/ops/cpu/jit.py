"""How the CPU kernels are compiled, cached and given memory."""

import hashlib
import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba.core import cgutils, event, types
from numba.extending import intrinsic

logger = logging.getLogger(__name__)

# A typed address. Unlike an array it has no reference count for threads to fight over.
Pointer = Any
Array = Any
Float = Any
Int = Any
Function = TypeVar("Function", bound=Callable[..., Any])

# Numba invalidates a cached function when its own file changes, but not when a file that it
# inlines does. So the cache entry's name includes a digest of them all.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_DIGEST = hashlib.sha256(_SOURCES).hexdigest()[:8]
_INTERNAL = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


class _CompilingNotice(event.Listener):  # type: ignore[misc]
    """Explains the wait, on a terminal. Code from the cache sends no such event."""

    is_given = False

    def on_start(self, compilation: Any) -> None:
        is_ours = compilation.data["dispatcher"].__module__.startswith(__package__)
        if is_ours and not self.is_given and sys.stderr.isatty():
            self.is_given = True
            logger.warning("Compiling kernels for this CPU, which takes up to a minute, once.")

    def on_end(self, compilation: Any) -> None:
        pass


event.register("numba:compile", _CompilingNotice())


def kernel(*, parallel: bool = False) -> Callable[[Function], Function]:
    """An entry point, called from Python. There is no fast-math: it would reorder sums."""

    def compile_on_first_call(function: Function) -> Function:
        function.__qualname__ += f"_{_DIGEST}"
        compiled = numba.njit(function, nogil=True, parallel=parallel, error_model="numpy")
        with suppress(RuntimeError):  # Neither the package's folder nor the home can be written.
            compiled.enable_caching()
        return cast(Function, compiled)

    return compile_on_first_call


def helper(function: Function) -> Function:
    """A function that only kernels call."""
    return cast(Function, numba.njit(**_INTERNAL)(function))


def scalar(function: Function) -> Function:
    """A helper that is always inlined, because a loop with a call in it is not vectorised."""
    return cast(Function, numba.njit(**_INTERNAL, forceinline=True)(function))


@intrinsic
def address(typing_context: Any, array: Any) -> Any:
    """The address of an array's first element. The caller keeps the array alive."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.make_array(array)(context, builder, args[0]).data

    return types.CPointer(array.dtype)(array), generate


@intrinsic
def advance(typing_context: Any, pointer: Any, count: Any) -> Any:
    """`pointer + count`, as in C."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.gep(args[0], [args[1]])

    return pointer(pointer, types.int64), generate


@intrinsic(prefer_literal=True)
def stack_floats(typing_context: Any, count: Any) -> Any:
    """Room for a constant number of floats, which lasts until the calling function returns."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        room = cgutils.alloca_once(builder, ir.FloatType(), size=count.literal_value)
        room.align = 64
        return room

    return types.CPointer(types.float32)(count), generate
