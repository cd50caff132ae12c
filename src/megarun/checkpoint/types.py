"""What opening a checkpoint takes and gives."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from megarun.checkpoint.saved_settings import SavedSettings, SettingsSource
from megarun.checkpoint.storage.files import Stamp
from megarun.model.config import ModelConfig
from megarun.tensors import LazyTensor
from megarun.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Overrides:
    """What the user said, which beats what was saved."""

    tokenizer: str | None = None
    settings: Sequence[SettingsSource] = ()  # the first wins
    base: str | None = None  # the model under a LoRA adapter
    ignored_settings: frozenset[str] = frozenset()  # that the user vouches for
    loaded_base: Path | None = None  # `base`, should the save prove to be an adapter
    beside: Path | None = None  # where the trainer put the model's config.json, if elsewhere


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    path: Path
    version: str = ""  # names the save among those of its run
    format: str
    config: ModelConfig
    weights: Mapping[str, LazyTensor]  # exactly those of `config.weights()`
    predictor_weights: Mapping[str, LazyTensor] = field(default_factory=dict)
    tokenizer: Tokenizer
    settings: SavedSettings  # remembers where each setting that was read came from
    overrides: Overrides = Overrides()  # that it was opened with
    base: Path | None = None  # the model that it was merged with, if it is an adapter
    saved_layout: Mapping[str, int] = field(default_factory=dict)  # sizes, by tp, pp, vpp, ep, etp
    ignored: Sequence[str] = ()  # saved tensors that play no part in inference
    # Of a multimodal release, the parts that megarun does not run, under their saved names.
    other_towers: Mapping[str, LazyTensor] = field(default_factory=dict)
    may_have_padding: bool = False  # nothing says where the vocabulary's real rows end
    refusals: Sequence[str] = ()  # of its settings; only `inspect` opens a save that has any
    skipped: Sequence[str] = ()  # newer iterations that were passed over, each with the reason
    stamps: Mapping[Path, Stamp] = field(default_factory=dict)  # of the files that were opened
    default_options: Mapping[str, Any] = field(default_factory=dict)  # with `model_defaults`
    # Reads Transformer Engine's delayed FP8 scales (input, weight), by canonical weight name.
    fp8_scales: Callable[[], Mapping[str, tuple[float, float]]] = dict

    @property
    def num_parameters(self) -> int:
        return sum(weight.numel for weight in self.weights.values())

    @property
    def dtype(self) -> torch.dtype:
        """The type that most of the weights have."""
        counts: Counter[torch.dtype] = Counter()
        for weight in self.weights.values():
            counts[weight.dtype] += weight.numel
        return counts.most_common(1)[0][0]
