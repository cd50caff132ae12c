"""Loads a model on the hardware that there is, however much the caller asked for."""

import logging
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import product, starmap
from typing import Any

import torch

from megarun.checkpoint.opening import PathLike, open_checkpoint
from megarun.checkpoint.types import Checkpoint
from megarun.compat.shared.ranks import ensure_process_group, is_rank_0, job_size
from megarun.errors import OptionError
from megarun.llm import LLM
from megarun.loading import load, load_isolated
from megarun.model.config import ModelConfig
from megarun.model.sharding import check_layout
from megarun.parallel.layout import Layout
from megarun.util.fields import integer

logger = logging.getLogger(__name__)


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
