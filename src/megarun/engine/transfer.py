"""Copies between host and device that make neither wait for the other."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def staged(values: Tensor, device: torch.device) -> Tensor:
    """`values` in memory that `device` can copy from while the host moves on."""
    # PyTorch keeps a pinned block from being reused until the copies out of it have run.
    return values.pin_memory() if device.type == "cuda" else values


def upload(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    return staged(torch.as_tensor(values, dtype=dtype), device).to(device, non_blocking=True)


def download(values: Tensor) -> Tensor:
    """A host tensor that may be read once a `fence` made after this call has passed."""
    return values.to("cpu", non_blocking=True)


def fence(device: torch.device) -> Callable[[], None]:
    """The result waits for all the work that has been queued so far."""
    if device.type != "cuda":
        return lambda: None
    event = torch.Event(device)
    event.record()
    return event.synchronize
