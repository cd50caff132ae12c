"""An adapter under its trainer's names, and what it does to a given model."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from megarun.checkpoint.saved_settings import SettingError, describe_unknown
from megarun.checkpoint.types import check_shape
from megarun.errors import CheckpointError
from megarun.hub import is_other_revision
from megarun.model.layers.attention import AttentionConfig
from megarun.model.lora import LowRank, join_rows
from megarun.tensors import LazyTensor

logger = logging.getLogger(__name__)

_UNTELLING = re.compile(r"/|\.\.|checkpoints?|weights|context|model|iter_\d+|release")


class Unfused(NamedTuple):
    """Separate adapters for the parts of one of Megatron's fused matrices."""

    parts: Mapping[str, LowRank]  # by q, k and v, or by gate and up
    # NeMo 2 adds [every q; every k; every v] to rows that lie in groups, and was trained so.
    is_grouped: bool = True


class OnExperts(NamedTuple):
    """PEFT's adapter of one of transformers' stacks of experts. Only its shape tells which."""

    change: LowRank  # every expert's ranks, side by side
    alphas: Mapping[str, float]  # by the stack that it may be for
    is_rank_stabilized: bool
    has_known_sides: bool  # PEFT gave A and B each other's sides in some versions


@dataclass(frozen=True)
class SavedAdapter:
    path: Path
    format: str
    changes: Mapping[str, LowRank | Unfused]  # by the saved name of the weight; [outputs, inputs]
    replaced: Mapping[str, LazyTensor] = field(default_factory=dict)  # trained whole
    base: str | None = None  # as the trainer named it
    base_revision: str | None = None
    unknown_settings: Mapping[str, Any] = field(default_factory=dict)  # that are switched on
    on_experts: Sequence[tuple[str, OnExperts]] = ()  # each with the saved name of their module

    def check_settings(self, ignored: Collection[str]) -> None:
        if unknown := {k: v for k, v in self.unknown_settings.items() if k not in ignored}:
            raise SettingError(
                f"cannot tell how {self.path} was trained.\n{describe_unknown(unknown)}"
            )

    def check_base(self, used: Path) -> None:
        """For a base that the user chose."""
        warn_of_other_base(self.path, self.base, used)
        revision = self.base_revision
        if self.base and revision and is_other_revision(used, self.base, revision):
            raise CheckpointError(
                f"{self.path} was trained on revision {revision} of {self.base}, and "
                f"{used} is another; load that model with --revision {revision}"
            )


def warn_of_other_base(adapter: Path, named: str | None, used: Path) -> None:
    """Any model of the same shape would merge. A base that has moved keeps its name."""
    parts = [part for part in Path(named or "").parts if not _UNTELLING.fullmatch(part)]
    if parts and parts[-1].removesuffix(".nemo").lower() not in f"{used} {used.resolve()}".lower():
        logger.warning("%s was trained on %s, but its base here is %s.", adapter, named, used)


def read_pair(name: str, down: LazyTensor, up: LazyTensor | None, alpha: float) -> LowRank:
    """`name` is that of `down`. The scale is `alpha` over the rank."""
    if up is None or len(down.shape) != 2 or not down.numel:
        raise CheckpointError(f"{name} is not one of a pair of LoRA matrices")
    check_shape(f"the other half of {name}", up, *up.shape[:1], down.shape[0])
    return LowRank(up.read(), down.read(), alpha / down.shape[0])


def fuse(name: str, saved: Unfused, attention: AttentionConfig | None = None) -> LowRank:
    """`attention` is needed for q, k and v, unless all are there and are not grouped."""
    sizes = {part: change.shape[0] for part, change in saved.parts.items()}
    num_groups = 1
    if sizes.keys() <= {"gate", "up"}:
        wanted = dict.fromkeys(("gate", "up"), max(sizes.values()))
    elif attention:
        counts = {
            "q": attention.num_heads,
            "k": attention.num_kv_heads,
            "v": attention.num_kv_heads,
        }
        wanted = {part: count * attention.head_size for part, count in counts.items()}
        num_groups = attention.num_kv_heads if saved.is_grouped else 1
    else:
        wanted = {part: sizes.get(part, 0) for part in "qkv"}
    widths = {change.shape[1] for change in saved.parts.values()}
    if not sizes.items() <= wanted.items() or len(widths) > 1:
        raise CheckpointError(f"the adapters of {name} have shapes that do not fit it")
    total = sum(wanted.values())
    runs = torch.arange(total).view(num_groups, -1)
    split = runs.split_with_sizes([size // num_groups for size in wanted.values()], dim=1)
    rows = {part: own.flatten() for part, own in zip(wanted, split, strict=True)}
    return join_rows([(rows[part], change) for part, change in saved.parts.items()], total)
