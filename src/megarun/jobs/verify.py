"""Compares two checkpoints: their settings, tokenizers, tensors and each layer's output."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch

from megarun.checkpoint.layerwise import embed, run_layer, spread_positions
from megarun.checkpoint.types import Checkpoint, match_schema
from megarun.errors import PromptError
from megarun.model.config import Difference, find_differences
from megarun.model.weights import Tensors
from megarun.ops.cpu.backend import CpuOps
from megarun.tensors import LazyTensor
from megarun.text.tokenizer import MissingTokenizer, NullTokenizer, Tokenizer, sample_texts
from megarun.util import Advance, ignore_progress

_ROUNDING_GAIN = 16  # how far a layer may magnify the rounding of its weights
_LEAST_ALLOWANCE = 1e-3  # at long positions, the last bit of a frequency matters this much


@dataclass(frozen=True)
class TensorGap:
    name: str
    problem: str


def coarsest_change(pairs: Iterable[tuple[torch.dtype, torch.dtype]]) -> torch.finfo:
    """The type whose rounding may lie between the two sides. Equal types explain none."""
    changed = [dtype for pair in pairs if pair[0] != pair[1] for dtype in pair]
    return max(map(torch.finfo, [torch.float32, *changed]), key=lambda info: info.eps)


def paired_weights(a: Checkpoint, b: Checkpoint) -> tuple[Tensors, Tensors]:
    """Those of each that the other should have too."""
    first, second = a.weights, b.weights
    if len(a.config.mtp_layers) == len(b.config.mtp_layers):
        first, second = {**first, **a.mtp_weights}, {**second, **b.mtp_weights}
    if a.config.tied_output != b.config.tied_output:
        first, second = _with_output(first), _with_output(second)
    return {**first, **a.other_towers}, {**second, **b.other_towers}


def compare_weights(a: Checkpoint, b: Checkpoint, advance: Advance) -> Iterator[TensorGap]:
    first, second = paired_weights(a, b)
    usual_types = (a.dtype, b.dtype)
    has_guessed = False
    for name in {**first, **second}:
        if name not in first or name not in second:
            yield TensorGap(name, f"is only in {'A' if name in first else 'B'}")
            continue
        x, y = first[name], second[name]
        if x.shape != y.shape:
            yield TensorGap(name, f"has shape {list(x.shape)} in A and {list(y.shape)} in B")
        elif problem := _compare_values(name, x, y, usual_types):
            # One guess is enough to show the kind of fault, and each reads a whole layer.
            if not has_guessed and (source := _find_source(name, first, y, usual_types)):
                problem += f"; B's is A's {source}, so they seem swapped"
            has_guessed = True
            yield TensorGap(name, problem)
        advance(x.numel)


def _are_identical(a: Checkpoint, b: Checkpoint, advance: Advance) -> bool:
    """Every value is equal and finite. It stops at the first that is not."""
    first, second = paired_weights(a, b)
    if a.other_towers or first.keys() != second.keys():
        return False
    for name, x in first.items():
        if x.shape != second[name].shape:
            return False
        for (_, own), (_, other) in zip(x.slabs(), second[name].slabs(), strict=True):
            common = torch.promote_types(own.dtype, other.dtype)
            # NumPy compares bytes many times faster than PyTorch compares numbers.
            p, q = (it.to(common).contiguous().view(torch.uint8).numpy() for it in (own, other))
            if not (np.array_equal(p, q) and own.sum().isfinite()):
                return False
        advance(2 * x.numel)
    return True


def _with_output(weights: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    return {**weights, "output.weight": weights.get("output.weight", weights["embedding.weight"])}


def _find_source(
    name: str,
    weights: Mapping[str, LazyTensor],
    wanted: LazyTensor,
    usual_types: tuple[torch.dtype, torch.dtype],
) -> str | None:
    layer = ".".join(name.split(".")[:2]) + "."
    for other, tensor in weights.items():
        is_candidate = other != name and other.startswith(layer) and tensor.shape == wanted.shape
        if is_candidate and not _compare_values(other, tensor, wanted, usual_types):
            return other
    return None


def _compare_values(
    name: str, x: LazyTensor, y: LazyTensor, usual_types: tuple[torch.dtype, torch.dtype]
) -> str | None:
    if not (x.shape and x.dtype.is_floating_point and y.dtype.is_floating_point):
        return None if torch.equal(x.read(), y.read()) else "differs"
    types = [(x.dtype, y.dtype), usual_types]
    rounding = coarsest_change(types)
    # fp16 rounds tiny values coarsely, and a norm may have been rounded as `scale - 1`.
    floor = max(
        torch.finfo(dtype).tiny * torch.finfo(dtype).eps for pair in types for dtype in pair
    )
    floor += rounding.eps if name.endswith("_norm.weight") else 0
    num_different, largest, num_not_finite = 0, 0.0, {"A": 0, "B": 0}
    for (_, first), (_, second) in zip(x.slabs(), y.slabs(), strict=True):
        first, second = first.float(), second.float()
        if torch.equal(first, second) and first.sum().isfinite():
            continue
        for side, values in zip(num_not_finite, (first, second), strict=True):
            num_not_finite[side] += int((~values.isfinite()).sum())
        differs = ~first.isclose(second, rtol=rounding.eps, atol=floor)
        gaps = (first - second).abs().nan_to_num(torch.inf, torch.inf).where(differs, 0)
        num_different += int(differs.sum())
        largest = max(largest, float(gaps.max()))
    if counts := [f"{count:,} in {side}" for side, count in num_not_finite.items() if count]:
        return f"has values that are not finite: {' and '.join(counts)}"
    if not num_different:
        return None
    return f"differs in {num_different:,} of {x.numel:,} values, by up to {largest:.3g}"


@dataclass(frozen=True)
class LayerGap:
    index: int
    # Between what the two add to the residual stream, relative to its size. It is the median over
    # tokens, since rounding may send a few to other experts.
    gap: float
    allowed: float
    last_position: int

    @property
    def differs(self) -> bool:
        return self.gap > self.allowed


def compare_layers(a: Checkpoint, b: Checkpoint, advance: Advance) -> Iterator[LayerGap]:
    """Runs both on the CPU, holding one layer at a time.

    Both get the first one's input at every layer, so rounding does not build up, and a fault shows
    in the layer that has it.
    """
    if a.config.residual_size != b.config.residual_size:
        return
    ops = CpuOps()
    positions = _positions(a, b)
    residual = embed(a, positions, ops)
    allowed = _allowance(a, b)
    for index in range(min(a.config.num_layers, b.config.num_layers)):
        first = run_layer(a, index, residual, positions, ops, advance)
        second = run_layer(b, index, residual, positions, ops, ignore_progress)
        gaps = (first - second).norm(dim=1) / first.norm(dim=1).maximum(second.norm(dim=1))
        # 0 / 0 is agreement, and weights that are not numbers are the tensor comparison's to name.
        yield LayerGap(index, float(gaps.nan_to_num(0).median()), allowed, int(positions[-1]))
        residual += first


def _positions(a: Checkpoint, b: Checkpoint) -> torch.Tensor:
    return spread_positions(min(a.config.context_length, b.config.context_length))


def _allowance(a: Checkpoint, b: Checkpoint) -> float:
    return max(_LEAST_ALLOWANCE, _ROUNDING_GAIN * coarsest_change([(a.dtype, b.dtype)]).eps)


def compare_tokenizers(a: Tokenizer, b: Tokenizer) -> list[str]:
    """Each way in which they differ, in words."""
    problems = []
    if a.vocab_size != b.vocab_size:
        problems.append(f"A has {a.vocab_size} tokens and B has {b.vocab_size}")
    for token_id in range(min(a.vocab_size, b.vocab_size)):
        x, y = a.piece(token_id), b.piece(token_id)
        if x != y and a.token_bytes(token_id) != b.token_bytes(token_id):
            problems.append(f"token {token_id} is {x!r} in A and {y!r} in B")
            break
    for text in sample_texts(b if isinstance(b, NullTokenizer) else a):
        if _encode(a, text) != _encode(b, text):
            problems.append(f"they give different ids for {text!r}")
            break
    return problems


def compare_conventions(a: Tokenizer, b: Tokenizer) -> list[str]:
    """These vary between programs for one model: NeMo adds no BOS where transformers does."""
    facts = {
        "answers end at": (sorted(a.end_ids), sorted(b.end_ids)),
        "prompts gain the ids": (a.encode("", True), b.encode("", True)),
    }
    notes = [f"{name} {x} in A and {y} in B" for name, (x, y) in facts.items() if x != y]
    return notes if a.chat_template == b.chat_template else [*notes, "the chat templates differ"]


def _encode(tokenizer: Tokenizer, text: str) -> list[int] | None:
    try:
        return tokenizer.encode(text)
    except PromptError:
        return None


@dataclass(frozen=True)
class Report:
    settings: list[Difference]
    tokenizers: list[str] | None  # None if either checkpoint has none
    tensors: list[TensorGap]  # those that differ, in the order that a token meets them
    layers: list[LayerGap]  # all that were run
    notes: list[str]  # differences in how the model is used, which leave it the same model

    @property
    def first_different_layer(self) -> LayerGap | None:
        return next((layer for layer in self.layers if layer.differs), None)

    @property
    def is_same(self) -> bool:
        return not (self.settings or self.tokenizers or self.tensors or self.first_different_layer)


def compare_checkpoints(a: Checkpoint, b: Checkpoint, advance: Advance = ignore_progress) -> Report:
    """`advance` is told of each of `a`'s weights twice: when compared, and when run."""
    sizes = sorted(side.config.vocab_size for side in (a, b))
    a, b = without_padding(a, b), without_padding(b, a)
    has_tokenizers = not any(isinstance(side.tokenizer, MissingTokenizer) for side in (a, b))
    # Whether the output is tied is how it is stored. The tables themselves are compared.
    untied = (replace(side.config, tied_output=False) for side in (a, b))
    notes = compare_conventions(a.tokenizer, b.tokenizer) if has_tokenizers else []
    if has_tokenizers and sizes[0] < sizes[1] and a.config.vocab_size == b.config.vocab_size:
        notes.append(f"rows from {sizes[0]} are not compared: only one's files name their tokens")
    first, second = (len(side.config.mtp_layers) for side in (a, b))
    if first != second:
        notes.append(f"multi-token prediction has depth {first} in A and {second} in B")
    settings = find_differences(*untied)
    if a.head and b.head and a.head.pad_id != b.head.pad_id:
        settings.append(Difference("pad_token_id", a.head.pad_id, b.head.pad_id))
    if not settings and _are_identical(a, b, advance):  # so the same kernels give the same bits
        last, allowed = int(_positions(a, b)[-1]), _allowance(a, b)
        tensors = []
        layers = [LayerGap(index, 0.0, allowed, last) for index in range(a.config.num_layers)]
    else:
        tensors, layers = list(compare_weights(a, b, advance)), list(compare_layers(a, b, advance))
    return Report(
        settings=settings,
        tokenizers=compare_tokenizers(a.tokenizer, b.tokenizer) if has_tokenizers else None,
        tensors=tensors,
        layers=layers,
        notes=notes,
    )


def without_padding(checkpoint: Checkpoint, other: Checkpoint) -> Checkpoint:
    """With no tokenizer, only the other checkpoint can tell which rows are padding.

    So too for tokens that transformers makes up, since a trainer then saves them as real ones.
    """
    own, its = checkpoint.tokenizer, other.tokenizer
    is_made_up = other.config.vocab_size == its.real_rows(own.vocab_size) < its.vocab_size
    if not (isinstance(own, MissingTokenizer) or (is_made_up and own.vocab_size == its.vocab_size)):
        return checkpoint
    vocab_size = min(checkpoint.config.vocab_size, other.config.vocab_size)
    config = replace(checkpoint.config, vocab_size=vocab_size)
    head = checkpoint.head_weights
    body = {name: tensor for name, tensor in checkpoint.weights.items() if name not in head}
    return replace(checkpoint, config=config, weights=match_schema(config, body) | head)
