"""How the CPU kernels are compiled.

A kernel takes arrays and numbers, then `part` and `num_parts`, and does that share of the work. It
allocates nothing and raises nothing. There is no fast-math: it would reorder sums.
"""

import importlib
import itertools
import marshal
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import numba
import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

Pointer = Any
Array = Any
Float = Any
Int = Any
Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "_nrt": False,
}
# Numba has no narrow floats, so an integer type stands for each.
_ELEMENTS = {
    torch.bfloat16: types.uint16,
    torch.float16: types.int16,
    torch.float8_e4m3fn: types.int8,
    torch.uint8: types.uint8,
    torch.float32: types.float32,
    torch.float64: types.float64,
    torch.int32: types.int32,
    torch.int64: types.int64,
}
_NUMBERS = {int: types.int64, float: types.float64, bool: types.boolean, type(None): types.none}


def kernel(function: Function) -> Function:
    """What `kernel_cache.bind` may name."""
    return cast(Function, numba.njit(**_OPTIONS)(function))


def helper(function: Function) -> Function:
    """A function that only kernels call."""
    return kernel(function)


def scalar(function: Function) -> Function:
    """A helper that is always inlined, because a loop with a call in it is not vectorised."""
    return cast(Function, numba.njit(**_OPTIONS, forceinline=True)(function))


@global_compiler_lock
def compile_kernel(name: str, kinds: tuple[Any, ...]) -> bytes:
    """Marshalled object files: the kernel's, and one whose `entry` unpacks its arguments."""
    module, _, function_name = name.partition(".")
    function = getattr(importlib.import_module(f"{__package__}.{module}"), function_name)
    argument_types = [
        types.Array(_ELEMENTS[kind[0]], kind[1], "C") if isinstance(kind, tuple) else _NUMBERS[kind]
        for kind in kinds
    ]
    signature = (*argument_types, types.int64, types.int64)
    function.compile(signature)
    compiled = function.overloads[signature]

    # Written as instructions and linked to the kernel's object file, so nothing compiles twice.
    context = compiled.target_context
    module_ir = context.create_module("entry")
    entry_type = context.call_conv.get_function_type(
        types.none, [types.CPointer(types.int64), types.int64, types.int64]
    )
    entry = ir.Function(module_ir, entry_type, "entry")
    builder = ir.IRBuilder(entry.append_basic_block())
    numbers, *share = context.call_conv.get_arguments(entry)
    arguments = [*_unpack(context, builder, numbers, argument_types), *share]
    callee = context.declare_function(module_ir, compiled.fndesc)
    context.call_conv.call_function(builder, callee, types.none, signature, arguments)
    context.call_conv.return_native_none(builder)
    library = context.codegen().create_library("entry")
    library.enable_object_caching()
    library.add_ir_module(module_ir)
    library.finalize()
    return marshal.dumps(
        [each.serialize_using_object_code()[2][0] for each in (compiled.library, library)]
    )


def _unpack(context: Any, builder: Any, numbers: Any, argument_types: list[Any]) -> Iterator[Any]:
    word = ir.IntType(64)
    words = (builder.load(builder.gep(numbers, [word(index)])) for index in itertools.count())
    for kind in argument_types:
        first = next(words)
        if isinstance(kind, types.Array):
            array, shape = (
                context.make_array(kind)(context, builder),
                [next(words) for _ in range(kind.ndim)],
            )
            strides = [word(kind.dtype.bitwidth // 8)]
            for length in reversed(shape[1:]):
                strides.insert(0, builder.mul(strides[0], length))
            data = builder.inttoptr(first, array.data.type)
            populate_array(array, data, shape, strides, strides[-1], meminfo=None)
            yield array._getvalue()
        elif kind == types.float64:
            yield builder.bitcast(first, ir.DoubleType())
        elif kind == types.boolean:
            yield builder.trunc(first, ir.IntType(1))
        else:
            yield context.get_dummy_value() if kind == types.none else first


@scalar
def share_of(count: int, part: int, num_parts: int) -> range:
    return range(count * part // num_parts, count * (part + 1) // num_parts)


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


def _stack_room(element: Any) -> Any:
    """Room for a constant number of values, which lasts until the calling function returns."""

    @intrinsic(prefer_literal=True)
    def room_for(typing_context: Any, count: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            kind = context.get_value_type(element)
            room = cgutils.alloca_once(builder, kind, size=count.literal_value)
            room.align = 64
            return room

        return types.CPointer(element)(count), generate

    return room_for


stack_floats, stack_words = _stack_room(types.float32), _stack_room(types.int32)
