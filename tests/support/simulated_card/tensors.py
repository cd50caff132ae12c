"""Tensors that say they are on a card, and keep their values in the host's memory."""

import ctypes
from functools import partial
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from support.simulated_card import queue
from support.simulated_card.queue import poison, state

aten = torch.ops.aten
_TAKE_HOST_INDICES = ("aten::index", "aten::index_put", "aten::index_put_")
_FACTORIES = (
    *(aten.empty.memory_format, aten.empty_strided.default),
    *(aten.arange.default, aten.arange.start, aten.arange.start_step),
)
_library = torch.library.Library("aten", "IMPL")


def as_card(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return torch.device("cuda", state.index if device.index is None else device.index)


class Memory:
    """One allocation. It stands in for an `UntypedStorage`."""

    def __init__(self, values, device):
        self.storage, self.device = values.untyped_storage(), device
        self.data_ptr, self.nbytes = self.storage.data_ptr, self.storage.nbytes
        self.resize_ = self.storage.resize_
        self.is_pooled = bool(state.recording)
        if state.recording:
            state.recording.allocated.append(values)


class CardTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values, device, memory=None):
        layout = values.shape, values.stride(), values.storage_offset()
        self = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=device)
        self.held, self.memory = values, memory or Memory(values, device)
        return self

    def __repr__(self):
        return f"{self.held} on {self.device}"

    def data_ptr(self):
        return self.held.data_ptr()

    def untyped_storage(self):
        return self.memory

    def set_(self, memory):
        return CardTensor(self.held.set_(memory.storage), self.device, memory)

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self):
        raise TypeError(f"can't convert {self.device} device type tensor to numpy")

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            return op.decompose(*args, **kwargs)
        if op.is_view:
            return _view(op, *args, **kwargs)
        kwargs.pop("pin_memory", None)
        tensors = list(_tensors_in([*args, *kwargs.values()]))
        own = [each for each in tensors if isinstance(each, cls)]
        _check_devices(op, args, tensors)
        target = torch.device(kwargs.pop("device", None) or own[0].device)
        held_args, held_kwargs = held(args), {name: held(kwargs[name]) for name in kwargs}
        run = partial(op, *held_args, **held_kwargs)

        if target.type == "cpu" and kwargs.get("non_blocking") and not state.recording:
            return queue.download_later(run())
        is_to_host = target.type == "cpu" or (op is aten.copy_.default and args[0].is_cpu)
        if is_to_host or torch.Tag.data_dependent_output in op.tags:
            queue.synchronize()
            return run()
        if op._schema.is_mutable:
            queue.submit(run, own)
            return kwargs.get("out", args[0])
        if "empty" in op.name():
            result = poison(run())
        elif state.recording:
            result = _record(op, held_args, held_kwargs, own)
        else:
            result = run()
        return _placed(result, as_card(target))


def held(value):
    if isinstance(value, list | tuple):
        return [held(each) for each in value]
    return value.held if isinstance(value, CardTensor) else value


def _placed(value, device, memory=None):
    if isinstance(value, list | tuple):
        return type(value)([_placed(each, device, memory) for each in value])
    return CardTensor(value, device, memory)


def _tensors_in(values):
    for value in values:
        if isinstance(value, list | tuple):
            yield from _tensors_in(value)
        elif isinstance(value, torch.Tensor):
            yield value


def _view(op, base, *args, **kwargs):
    with torch.inference_mode(base.held.is_inference()):
        views = op(base.held, *args, **kwargs)
    with torch.inference_mode(base.is_inference()):
        return _placed(views, base.device, base.memory)


def _check_devices(op, args, tensors):
    is_copy = op is aten.copy_.default
    placed = [each for each in tensors if is_copy or each.dim() or not each.is_cpu]
    if state.recording and any(each.is_cpu for each in placed):
        raise RuntimeError(f"a graph would go on using the host's memory, in {op}")
    if op._schema.name in _TAKE_HOST_INDICES:
        placed = [each for each in placed if not any(each is index for index in args[1])]
    if len({each.device for each in placed}) > 1 and not is_copy:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")


def _record(op, args, kwargs, tensors):
    """The meta device gives the result's shape, and refuses one that would depend on values."""

    def like(values, device):
        return torch.empty_strided(values.shape, values.stride(), dtype=values.dtype, device=device)

    meta_args, meta_kwargs = tree_map_only(torch.Tensor, lambda v: like(v, "meta"), [args, kwargs])
    shapes = op(*meta_args, **meta_kwargs)
    result = tree_map_only(torch.Tensor, lambda v: poison(like(v, "cpu")), shapes)

    def run():
        for room, values in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
            room.copy_(values)

    queue.submit(run, tensors)
    return result


def _make(op, *args, device, pin_memory=None, **kwargs):
    values = op(*args, **kwargs)
    if "empty" in op.name():
        poison(values)
    else:
        queue.submit(partial(values.copy_, values.clone()))
    return CardTensor(values, as_card(device))


def install():
    # A build without CUDA has no guard that switches cards. The meta device's does nothing.
    c10 = ctypes.CDLL(Path(torch.__file__).parent / "lib" / "libc10.so")
    guards = (ctypes.c_void_p * 16).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    guards[int(torch.autograd.DeviceType.CUDA)] = guards[int(torch.autograd.DeviceType.Meta)]
    # That guard calls the current card "meta", so a move must name its card by number.
    torch.Tensor.cuda = lambda tensor, device="cuda": tensor.to(as_card(device))
    torch._C._set_only_lift_cpu_tensors(True)  # so that `torch.tensor` goes by way of the host
    torch.Tensor.pin_memory = torch.Tensor.clone
    for op in _FACTORIES:
        _library.impl(op, partial(_make, op), "CUDA")
