"""Triton's interpreter, made right for bf16 and FP8, strict about memory, and fast enough.

A launch's programs run in lockstep: every value has a last axis with an entry for each program,
or with one for all. Where they disagree on a branch, their stores are undone and each side starts
again by itself.
"""

import inspect
from ctypes import c_uint8
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import triton.language as tl
from triton.language import target_info
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

from support.simulated_card import queue
from support.simulated_card.queue import state
from support.simulated_card.tensors import CardTensor, held

_NARROW = {"bf16": (torch.bfloat16, torch.uint16), "fp8e4nv": (torch.float8_e4m3fn, torch.uint8)}
_REDUCTIONS = {"_sum_combine": np.add, "_elementwise_max": np.fmax, "_elementwise_min": np.fmin}
_OPERATORS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "and": np.bitwise_and,
    "lt": np.less,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
}
_PROGRAMS_AT_ONCE, _MOST_REMEMBERED_BYTES = 256, 1 << 19
_MMA_DEPTH = 16  # products that a matrix unit sums before it rounds

builder = interpreter.interpreter_builder
_changes = {}  # that a launch made to each of its tensors' bytes
_fields = {}  # of a tensor, by its type and shape
variants = set()  # what Triton would have compiled so far


class DivergedError(Exception):
    """Holds each program's choice."""


def _numbers(handle):
    if narrow := _NARROW.get(handle.dtype.scalar.name):
        return torch.from_numpy(handle.data.copy()).view(narrow[0]).float().numpy()
    return handle.data


def _handle(numbers, dtype):
    dtype = dtype.scalar
    if narrow := _NARROW.get(dtype.name):
        rounded = torch.from_numpy(numbers.astype(np.float32)).to(narrow[0])
        return TensorHandle(rounded.view(narrow[1]).numpy(), dtype)
    return TensorHandle(numbers.astype(interpreter._get_np_dtype(dtype)), dtype)


def _agreed(scalar):
    choices = scalar.handle.data.ravel()
    if (choices != choices[0]).any():
        raise DivergedError(choices)
    return int(choices[0])


def _range(*bounds, **hints):
    """Programs stay together if their loops are as long, wherever those start."""
    if not any(isinstance(bound, tl.tensor) for bound in bounds):
        return range(*bounds)
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    count = tl.maximum((stop - start + step - 1) // step, 0)
    return (start + index * step for index in range(count))


class Lockstep(InterpreterBuilder):
    def create_get_program_id(self, axis):
        return TensorHandle(self.program_ids[axis], tl.int32)

    def create_make_range(self, kind, start, stop):
        return TensorHandle(np.arange(start, stop, dtype=np.int32)[:, None], tl.int32)

    def create_splat(self, kind, value):
        return self.create_broadcast(value, kind.shape)

    def create_broadcast(self, value, shape):
        data = np.broadcast_to(value.data, (*shape, value.data.shape[-1]))
        return TensorHandle(data, value.dtype.scalar)

    def create_reshape(self, value, shape, may_reorder):
        return TensorHandle(value.data.reshape(*shape, -1), value.dtype.scalar)

    def create_trans(self, value, order):
        return TensorHandle(value.data.transpose(*order, -1), value.dtype.scalar)

    def create_join(self, a, b):
        return TensorHandle(np.stack(np.broadcast_arrays(a.data, b.data), -2), a.dtype.scalar)

    def create_split(self, value):
        return tuple(TensorHandle(value.data[..., at, :], value.dtype.scalar) for at in (0, 1))

    def cast_impl(self, value, dtype):
        return _handle(_numbers(value), dtype)

    def create_fp_to_fp(self, value, dtype, rounding):
        return self.cast_impl(value, dtype)

    def binary_op(self, a, b, op):
        if a.dtype.scalar.name not in _NARROW:
            return super().binary_op(a, b, op)
        result = op(_numbers(a), _numbers(b))
        return _handle(result, tl.int1 if result.dtype == bool else a.dtype)

    def create_dot(self, a, b, sums, *precision):
        x, y, total = (
            torch.from_numpy(_numbers(each).astype(np.float64)).movedim(-1, 0).contiguous()
            for each in (a, b, sums)
        )
        for left, right in zip(x.split(_MMA_DEPTH, 2), y.split(_MMA_DEPTH, 1), strict=True):
            total = (left @ right + total).float()
        return _handle(total.movedim(0, -1).numpy(), sums.dtype)

    def create_masked_load(self, pointers, mask, other, *hints):
        dtype = pointers.get_element_ty()
        kind = interpreter._get_np_dtype(dtype)
        # A lane that is masked, with nothing to take its place, is undefined.
        undefined = np.full(np.dtype(kind).itemsize, 0xFF, np.uint8).view(kind)
        fill = undefined if other is None else other.data
        addresses, live, fill = self._lanes(pointers.data, mask.data, fill)
        return TensorHandle(interpreter._interpreter.load(addresses, live, fill, kind), dtype)

    def create_masked_store(self, pointers, values, mask, *hints):
        addresses, live, data = self._lanes(pointers.data, mask.data, values.data)
        self._remember(addresses, live, data)
        interpreter._interpreter.store(addresses, data, live)

    def create_atomic_rmw(self, op, pointers, values, mask, *order):
        lanes = self._lanes(pointers.data, mask.data, values.data, self.program_ids[0])[:3]
        self._remember(*lanes)
        pointers, mask, values = map(
            TensorHandle, lanes, (pointers.dtype, mask.dtype, values.dtype)
        )
        return super().create_atomic_rmw(op, pointers, values, mask, *order)

    def _lanes(self, *arrays):
        lanes = [np.ascontiguousarray(each) for each in np.broadcast_arrays(*arrays)]
        touched = lanes[0][lanes[1]]
        if touched.size:
            low, high = touched.min(), touched.max()
            if not any(start <= low and high < end for start, end in self.allocations):
                state.fault = "CUDA error: an illegal memory access was encountered"
                raise RuntimeError(state.fault)
        return lanes

    def _remember(self, addresses, live, data):
        before = interpreter._interpreter.load(addresses, live, data, data.dtype)
        self.stores.append((addresses, before, live))

    def run(self, program, program_ids):
        waiting = [program_ids]
        while waiting:
            self.program_ids, self.stores = waiting.pop(), []
            try:
                program()
            except DivergedError as error:
                for store in reversed(self.stores):
                    interpreter._interpreter.store(*store)
                (choices,) = error.args
                waiting += [self.program_ids[:, choices == each] for each in np.unique(choices)]


def _tensor(numbers, dtype):
    return _as_tensor(_handle(numbers, dtype))


def _as_tensor(handle):
    key = handle.dtype.name, handle.data.shape[:-1]
    if key not in _fields:
        kind = tl.block_type(handle.dtype, list(key[1])) if key[1] else handle.dtype
        _fields[key] = vars(tl.tensor(None, kind))
    tensor = object.__new__(tl.tensor)
    vars(tensor).update(_fields[key], handle=handle)
    return tensor


def _shortcut(slow, ufunc):
    """Triton works out an operator's types anew each time, which is most of a launch's cost."""
    dtypes = {}

    def operator(a, b, **semantic):
        is_tensor = isinstance(b, tl.tensor)
        other = b.handle.data if is_tensor else tl.core._unwrap_if_constexpr(b)
        key = a.dtype.name, b.dtype.name if is_tensor else repr(other)
        if not (dtype := dtypes.get(key)):
            result = slow(a, b, **semantic)
            if not _NARROW.keys() & {*key} and (ufunc is np.add or not result.dtype.is_ptr()):
                dtypes[key] = result.dtype
            return result
        if dtype.is_ptr():
            return _as_tensor(
                builder.create_addptr(a.handle, TensorHandle(np.int64(other), tl.int64))
            )
        kind = None if dtype.is_bool() else interpreter._get_np_dtype(dtype)
        data = ufunc(a.handle.data, other, dtype=kind, casting="unsafe")
        return _as_tensor(TensorHandle(data, dtype))

    return operator


def _broadcast(a, b):
    shapes = a.handle.data.shape[:-1], b.handle.data.shape[:-1]
    if shapes[0] == shapes[1]:
        return a, b
    shape = np.broadcast_shapes(*shapes)
    handles = (TensorHandle(each.handle.data, each.dtype) for each in (a, b))
    return tuple(_as_tensor(builder.create_broadcast(each, shape)) for each in handles)


def _reduce(values, axis, combine, keep_dims=False, **hints):
    numbers, axis = _numbers(values.handle), tl.core._unwrap_if_constexpr(axis)
    axes = tuple(range(numbers.ndim - 1)) if axis is None else axis
    # Widened, so that NumPy's order of adding changes no bits.
    wide = numbers.astype(np.float64) if values.dtype.is_floating() else numbers
    reduced = _REDUCTIONS[combine.fn.__name__].reduce(wide, axes, keepdims=bool(keep_dims))
    return _tensor(reduced, values.dtype)


def _cumulative_sum(values, axis, combine, reverse=False, **hints):
    assert "sum" in combine.fn.__name__ and not reverse
    return _tensor(_numbers(values.handle).cumsum(int(axis)), values.dtype)


def _function(jitted):
    jitted.fn.__globals__["range"] = _range
    return jitted.rewrite()


def _launch(kernel, *args, grid, warmup, **options):
    signature = inspect.signature(kernel.fn)
    named = {name: options.pop(name) for name in signature.parameters if name in options}
    arguments, tensors, variant = {}, [], [kernel.fn.__name__, *options.items()]
    for name, value in signature.bind(*args, **named).arguments.items():
        if isinstance(value, torch.Tensor):
            is_here = isinstance(value, CardTensor) and value.device.index == state.index
            assert is_here, f"{name} is on {value.device}, and the launch on cuda:{state.index}"
            tensors.append(value)
            variant.append((value.dtype, value.storage_offset() * value.itemsize % 16 == 0))
        is_constant = signature.parameters[name].annotation is tl.constexpr or value is None
        if is_constant:
            variant.append(value)
        arguments[name] = value if is_constant else interpreter._implicit_cvt(value)
    assert tuple(variant) in variants or not state.recording, "a graph cannot compile a kernel"
    variants.add(tuple(variant))
    storages = [values.untyped_storage() for values in held(tensors)]
    grid = (*grid, 1, 1)[:3]
    call = repr([variant, grid, *(a.storage_offset() if torch.is_tensor(a) else a for a in args)])

    def run():
        builder.set_grid_dim(*grid)
        builder.allocations = [(s.data_ptr(), s.data_ptr() + s.nbytes()) for s in storages]
        ids = np.indices(grid, np.int32).reshape(3, -1)
        with np.errstate(all="ignore"):
            for start in range(0, ids.shape[1], _PROGRAMS_AT_ONCE):
                program = partial(_function(kernel), **arguments)
                builder.run(program, ids[:, start : start + _PROGRAMS_AT_ONCE])

    queue.submit(partial(_run_once, run, call, storages), tensors)


def _run_once(run, call, storages):
    """Tests repeat one another's launches, and the same memory must give the same result."""
    if sum(storage.nbytes() for storage in storages) > _MOST_REMEMBERED_BYTES:
        run()
        return
    memory = [
        np.ctypeslib.as_array((c_uint8 * storage.nbytes()).from_address(storage.data_ptr()))
        for storage in storages
    ]
    before = [each.tobytes() for each in memory]
    addresses = [storage.data_ptr() for storage in storages]
    key = call, *map(hash, before), *map(addresses.index, addresses)
    if key not in _changes:
        run()
        places = [
            np.flatnonzero(a != np.frombuffer(b, np.uint8))
            for a, b in zip(memory, before, strict=True)
        ]
        _changes[key] = [(at, each[at]) for at, each in zip(places, memory, strict=True)]
    for each, (at, values) in zip(memory, _changes[key], strict=True):
        each[at] = values


def install():
    builder.__class__ = Lockstep
    builder.options = replace(builder.options, sanitize_overflow=False)
    for jitted in install, tl.standard.sum.fn:  # they see `triton.language`, and its `core`
        interpreter._patch_lang(jitted)
    for language in tl, tl.core:
        language.reduce, language.associative_scan = _reduce, _cumulative_sum
    for name, ufunc in _OPERATORS.items():
        setattr(tl.tensor, f"__{name}__", _shortcut(getattr(tl.tensor, f"__{name}__"), ufunc))
    tl.tensor.__getitem__ = lambda x, at: _as_tensor(TensorHandle(x.handle.data[at], x.dtype))
    TensorHandle.__post_init__ = lambda handle: None
    interpreter.interpreter_semantic.broadcast_impl_value = _broadcast
    tl.range = _range
    tl.tensor.__index__ = _agreed
    tl.tensor.__bool__ = lambda scalar: scalar.type.is_block() or bool(_agreed(scalar))
    target_info.current_target = lambda: None
    InterpretedFunction.run = _launch
    InterpretedFunction.__call__ = lambda helper, *args, **named: _function(helper)(*args, **named)
