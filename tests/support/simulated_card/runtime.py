"""`torch.cuda` for the simulated cards, with Gloo in the place of NCCL."""

from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import torch
from torch import distributed

from support.simulated_card import queue
from support.simulated_card.queue import state
from support.simulated_card.tensors import CardTensor, as_card, held

_PROPERTIES = SimpleNamespace(
    name="Simulated H100",
    major=9,
    minor=0,
    multi_processor_count=4,  # so that tiny models take more than the smallest tiles
    total_memory=2**31,
    shared_memory_per_block=48 * 1024,
    shared_memory_per_block_optin=227 * 1024,
)
_FREE_BYTES = 1_650_000_000  # a little more than the engine sets aside for its steps
_COLLECTIVES = ("all_gather_single", "all_gather_into_tensor", "all_to_all_single", "send", "recv")


class Stream:
    def __init__(self, device=None):
        self.device = device


@contextmanager
def _with_state(name, value):
    before = getattr(state, name)
    setattr(state, name, value)
    try:
        yield
    finally:
        setattr(state, name, before)


def _collective(function, *args, **kwargs):
    own = [each for each in args if isinstance(each, CardTensor)]
    if not own:
        return function(*args, **kwargs)
    assert all(each.device.index == state.index and each.is_contiguous() for each in own)
    return queue.submit(partial(function, *held(args), **kwargs), own)


def install():
    vars(torch.cuda).update(
        _lazy_init=lambda: None,
        is_available=lambda: True,
        device_count=lambda: 2,
        current_device=lambda: state.index,
        set_device=lambda device: setattr(state, "index", as_card(device).index),
        device=lambda device: _with_state("index", as_card(device).index),
        get_device_properties=lambda device=None: _PROPERTIES,
        get_device_capability=lambda device=None: (_PROPERTIES.major, _PROPERTIES.minor),
        get_device_name=lambda device=None: _PROPERTIES.name,
        mem_get_info=lambda device=None: (_FREE_BYTES, _PROPERTIES.total_memory),
        max_memory_reserved=lambda device=None: 0,
        empty_cache=lambda: None,
        manual_seed_all=lambda seed: None,
        synchronize=lambda device=None: queue.synchronize(),
        Stream=Stream,
        stream=partial(_with_state, "stream"),
        is_current_stream_capturing=lambda: bool(state.recording),
        CUDAGraph=queue.Graph,
        graph_pool_handle=queue.Pool,
    )
    torch.Event = queue.Event

    groups = distributed.new_subgroups_by_enumeration
    distributed.new_subgroups_by_enumeration = lambda ranks, timeout, _: groups(
        ranks, timeout, "gloo"
    )
    for name in vars(distributed).keys() & _COLLECTIVES:
        setattr(distributed, name, partial(_collective, getattr(distributed, name)))
