"""What every format's reader gives: a `Checkpoint`, with tensors in canonical form."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from megarun.checkpoint.saved_settings import Overrides, SavedSettings
from megarun.checkpoint.storage.files import Stamp
from megarun.errors import CheckpointError, summarize
from megarun.model.config import ModelConfig
from megarun.model.head import HEAD_BIAS, HEAD_WEIGHT, Head
from megarun.model.weights import Weight
from megarun.tensors import Box, Derived, LazyTensor, concat
from megarun.text.tokenizer import Tokenizer

_COMMIT = re.compile(r"^([0-9a-f]{7})[0-9a-f]{33}$")
_UNTELLING = re.compile(
    r"/|\.\.|checkpoints?|ckpts?|weights|actor|policy|huggingface|dist_ckpt|release|snapshots"
    r"|(iter_|checkpoint-|(global_)?step_)\d+|[0-9a-f]{40}"
)


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    path: Path
    version: str = ""  # names the save among those of its run
    format: str
    config: ModelConfig
    weights: Mapping[str, LazyTensor]  # exactly those of `config.weights()`, and a `head`'s
    head: Head | None = None  # unless it is a language model
    mtp_weights: Mapping[str, LazyTensor] = field(default_factory=dict)
    tokenizer: Tokenizer
    settings: SavedSettings  # remembers where each setting that was read came from
    overrides: Overrides = field(default_factory=Overrides)  # that it was opened with
    base: Path | None = None  # the model that it was merged with, if it is an adapter
    averaged: Sequence[Mapping[str, Any]] = ()  # each save and its share, if this is a mean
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
    def head_weights(self) -> dict[str, LazyTensor]:
        return {n: self.weights[n] for n in (HEAD_WEIGHT, HEAD_BIAS) if n in self.weights}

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


def match_schema(
    config: ModelConfig, found: Mapping[str, LazyTensor], as_saved: Callable[[str], str] = str
) -> dict[str, LazyTensor]:
    """The model's weights without padding rows. Any that is missing, left over or misshapen fails.

    `found` has canonical names, except for tensors that no name table knew. `as_saved` turns a
    canonical name into the format's own, for messages.
    """
    return match_weights(config.weights(), found, as_saved)


def match_weights(
    wanted: Iterable[Weight], found: Mapping[str, LazyTensor], as_saved: Callable[[str], str] = str
) -> dict[str, LazyTensor]:
    # Settings can claim any number of experts, so only a plausible number of names is listed.
    expected = {each.name: each for each in islice(wanted, 10 * len(found) + 1000)}
    missing = [name for name in expected if name not in found]
    unused = [name for name in found if name not in expected]
    if missing or unused:
        lists = {"missing": missing, "unused": unused}
        problems = [
            f"{kind}: {summarize(dict.fromkeys(map(as_saved, names)))}"
            for kind, names in lists.items()
            if names
        ]
        raise CheckpointError(f"the tensors do not fit the settings; {'; '.join(problems)}")

    weights = {}
    for name, declared in expected.items():
        weight, shape = found[name], declared.shape
        if has_token_rows(name) and weight.shape[:1] > shape[:1]:
            weight = weight.narrow(0, 0, shape[0])
        check_shape(as_saved(name), weight, *shape)
        check_type(as_saved(name), weight, declared)
        weights[name] = weight
    return weights


def has_token_rows(name: str) -> bool:
    """Whether a canonical weight has a row for each token, and so perhaps some of padding."""
    return name in ("embedding.weight", "output.weight") or name.endswith(".experts_by_id")


def check_type(name: str, tensor: LazyTensor, declared: Weight) -> None:
    if declared.is_integer:
        if tensor.dtype not in (torch.int32, torch.int64):
            raise CheckpointError(f"{name} is {tensor.dtype}, but must hold integers")
    elif not tensor.dtype.is_floating_point or tensor.dtype.itemsize < 2:
        raise CheckpointError(f"{name} is {tensor.dtype}: quantised saves are not supported")


def check_shape(name: str, tensor: LazyTensor, *shape: int) -> None:
    if tensor.shape != shape:
        raise CheckpointError(
            f"{name} has shape {list(tensor.shape)}, but the settings call for {list(shape)}"
        )


def count_rows(tensors: Mapping[str, LazyTensor], name: str) -> int:
    if name not in tensors or len(tensors[name].shape) != 2:
        raise CheckpointError(f"the matrix {name} is missing: this is not a whole GPT-style model")
    return tensors[name].shape[0]


def unpair_rotary_rows(weight: LazyTensor, head_size: int, num_dims: int) -> LazyTensor:
    """From rotating pairs (2i, 2i + 1) at the start of each head, to (i, i + num_dims / 2).

    Queries and keys are reordered alike, so their products do not change.
    """
    return weight.take_rows(unpaired_rows(weight.shape[0], head_size, num_dims))


def unpaired_rows(num_rows: int, head_size: int, num_dims: int) -> torch.Tensor:
    rows = torch.arange(num_rows).view(-1, head_size)
    order = [rows[:, 0:num_dims:2], rows[:, 1:num_dims:2], rows[:, num_dims:]]
    return torch.cat(order, dim=1).flatten()


def add_one(weight: LazyTensor) -> LazyTensor:
    """The whole scale of a zero-centred norm."""
    return weight.in_float32(lambda values: values + 1)


def unit_rows(weight: LazyTensor) -> LazyTensor:
    """Baichuan 2's output head gives each row a length of 1 before it is used."""

    def read_box(box: Box) -> torch.Tensor:
        rows = weight.read_box((box[0], range(weight.shape[1]))).float()
        return torch.nn.functional.normalize(rows)[:, box[1].start : box[1].stop]

    return Derived(weight.shape, torch.float32, read_box)


def join_gated(shards: Sequence[LazyTensor]) -> LazyTensor:
    """From ranks that each hold [its gate; its up] to [every gate; every up]."""
    halves = [shard.chunks(2) for shard in shards]
    return concat([gate for gate, _ in halves] + [up for _, up in halves])


def run_name(path: Path) -> str:
    """The last part of a model's path that says something: a run's folder, or a hub id."""
    for part in reversed(path.absolute().parts):
        if part.startswith("models--"):
            return part.removeprefix("models--").replace("--", "/")
        if not _UNTELLING.fullmatch(part):
            return part
    return path.absolute().name


def full_name(run: str, version: str) -> str:
    """What answered, for a person: its run and its save."""
    return run if run.endswith(version) else " · ".join([run, _COMMIT.sub(r"\1", version)])
