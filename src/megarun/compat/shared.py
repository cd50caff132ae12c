"""What the replaced tools have in common: parsers, a process group, and loading on any hardware."""

import logging
import os
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from itertools import count, product, repeat, starmap
from typing import Any, TypeVar, cast

import numpy as np
import torch
from msgspec import msgpack
from torch import distributed

from megarun.checkpoint.loader import PathLike, open_checkpoint
from megarun.checkpoint.types import Checkpoint
from megarun.distributed.layout import Layout
from megarun.engine.launch.environment import current_job
from megarun.engine.launch.rendezvous import join
from megarun.engine.launch.supervisor import loopback_variables
from megarun.engine.scheduler.sequence import derive_seed
from megarun.errors import OptionError
from megarun.fields import integer
from megarun.llm import LLM
from megarun.loader import load, load_isolated
from megarun.model.config import ModelConfig
from megarun.model.sharding import check_layout
from megarun.server.settings import Login

T = TypeVar("T")

# A server runs for longer than the group's own limit of half an hour.
_FOREVER = timedelta(days=3650)

logger = logging.getLogger(__name__)


def new_parser(module: str, description: str | None, **settings: Any) -> ArgumentParser:
    parser = ArgumentParser(f"python -m megarun.compat.{module}", None, description, **settings)
    parser.add_argument("--local-rank", "--local_rank", type=int, help=SUPPRESS)  # from launchers
    return parser


MEGATRON_SEED = 1234


def seed_stream(seed: int | None) -> Iterator[int | None]:
    """A seed for each call or row."""
    # The last part keeps these apart from the seeds that rows derive from them.
    return repeat(None) if seed is None else (derive_seed(seed, index, 0) for index in count())


def api_login() -> Login:
    """The originals have no flag for a key, so it comes from the variable of `megarun serve`."""
    return Login(os.environ.get("MEGARUN_API_KEY"))


def ensure_process_group() -> None:
    if job := current_job():
        join(job)
    elif not distributed.is_initialized():
        os.environ.update(loopback_variables() | os.environ)
        store = distributed.HashStore()  # type: ignore[attr-defined]
        distributed.init_process_group("gloo", store=store, rank=0, world_size=1)


def is_rank_0() -> bool:
    job = current_job()
    return job is None or job.rank == 0


def job_size() -> int:
    job = current_job()
    return job.size if job else 1


def from_rank_0(value: T) -> T:
    """Rank 0's `value`, which is plain data and tensors. Every rank must call this."""
    if job_size() == 1:
        return value
    data = bytearray(msgpack.encode(_to_plain(value)) if is_rank_0() else b"")
    device = "cuda" if distributed.get_backend() == "nccl" else "cpu"
    length = torch.tensor([len(data)], device=device)
    distributed.broadcast(length, 0)
    message = torch.frombuffer(data or bytearray(int(length)), dtype=torch.uint8).to(device)
    distributed.broadcast(message, 0)
    return (
        value if is_rank_0() else cast(T, _from_plain(msgpack.decode(message.cpu().numpy().data)))
    )


def _to_plain(value: Any) -> tuple[str, Any]:
    """With its kind, since callers tell a tuple or a tensor from a list."""
    if isinstance(value, np.ndarray | np.generic):
        return "array", value.tolist()
    if isinstance(value, torch.Tensor):
        return "tensor", value.tolist()
    if isinstance(value, Mapping):
        return "dict", [_to_plain(pair) for pair in value.items()]
    if isinstance(value, list | tuple):
        return "list" if isinstance(value, list) else "tuple", list(map(_to_plain, value))
    if value is None or isinstance(value, str | int | float):
        return "plain", value
    raise OptionError(f"{value!r:.100} cannot be sent to the other ranks; give it as plain data")


def _from_plain(tagged: Any) -> Any:
    kind, value = tagged
    if container := {"dict": dict, "list": list, "tuple": tuple}.get(kind):
        return container(map(_from_plain, value))
    if kind == "array":
        return np.array(value)[()]
    return torch.tensor(value) if kind == "tensor" else value


def broadcast_signal(signal: int = 0) -> int:
    """Rank 0's `signal`, as the one int64 that NeMo's serving loops wait for."""
    device = "cuda" if distributed.get_backend() == "nccl" else "cpu"
    message = torch.tensor([signal], device=device)
    options = distributed.BroadcastOptions()
    options.rootRank, options.timeout = 0, _FOREVER
    cast(distributed.ProcessGroup, distributed.group.WORLD).broadcast([message], options).wait()
    return int(message)


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """What a caller of the original asked for."""

    layout: Layout = field(default_factory=Layout)  # of one replica
    num_devices: int = 1  # those that the layout leaves over become replicas
    device: str = "auto"
    dtype: torch.dtype | str = "auto"

    def __post_init__(self) -> None:
        for axis, size in vars(self.layout).items():
            integer(1)(f"the parallel size {axis}", size)
        integer(1)("the number of devices", self.num_devices)

    @property
    def num_gpus(self) -> int:
        return 0 if self.device == "cpu" else torch.cuda.device_count()


def load_on(
    hardware: Hardware,
    path: PathLike,
    *,
    tokenizer: PathLike | None = None,
    config: Any = None,
    is_isolated: bool = False,
    **settings: Any,
) -> LLM:
    ensure_process_group()
    asked = max(hardware.num_devices, hardware.layout.num_ranks)
    # One process already uses every core of a CPU.
    num_ranks = job_size() if job_size() > 1 else min(asked, max(1, hardware.num_gpus))
    layout = Layout(dp=num_ranks)
    if num_ranks > 1 and hardware.layout.num_ranks > 1:
        model = preview(path, tokenizer=tokenizer, config=config).config
        layout = fit_layout(hardware.layout, model, num_ranks)
    if is_rank_0():
        _report_changes(hardware, layout)
    return (load_isolated if is_isolated else load)(
        path,
        tokenizer=tokenizer,
        config=config,
        device=hardware.device,
        # A CPU computes in fp32 whatever the weights are, so rounding them would only lose bits.
        dtype=hardware.dtype if hardware.num_gpus else "auto",
        **vars(layout),
        **settings,
    )


def preview(path: PathLike, **overrides: Any) -> Checkpoint:
    """A look before loading. Its warnings are left for the load to give."""
    readers = logging.getLogger("megarun")
    level = readers.level
    readers.setLevel(logging.ERROR)
    try:
        return open_checkpoint(path, **overrides)
    finally:
        readers.setLevel(level)


def fit_layout(wanted: Layout, model: ModelConfig, num_ranks: int) -> Layout:
    """The largest part of `wanted` that suits the model, with replicas to make `num_ranks`."""
    sizes = (range(1, min(size, num_ranks) + 1) for size in vars(wanted).values())
    workable = []
    for layout in starmap(Layout, product(*sizes)):
        if num_ranks % layout.replica_size == 0:
            with suppress(OptionError):
                check_layout(model, layout)
                workable.append(layout)
    best = max(workable, key=lambda each: (each.replica_size, each.tp, each.ep, each.pp))
    return replace(best, dp=num_ranks // best.replica_size)


def _report_changes(hardware: Hardware, layout: Layout) -> None:
    wanted = hardware.layout
    if replace(layout, dp=1) != wanted or layout.num_ranks < hardware.num_devices:
        logger.warning(
            "Warning: reduced %s to %s, to suit the model and the devices here.",
            str(wanted) or f"{hardware.num_devices} devices",
            str(layout) or "one process",
        )
    if layout.cp > 1:
        logger.warning(
            "Warning: a context parallel size of %d helps only prompts that fill a device.",
            layout.cp,
        )
