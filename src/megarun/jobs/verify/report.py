"""Compares two checkpoints in every way, and gathers what was found."""

from dataclasses import dataclass, replace

from megarun.checkpoint.canonical import match_schema
from megarun.checkpoint.types import Checkpoint
from megarun.jobs.verify.layers import LayerGap, compare_layers
from megarun.jobs.verify.tokenizers import compare_conventions, compare_tokenizers
from megarun.jobs.verify.weights import TensorGap, compare_weights
from megarun.model.description import Difference, find_differences
from megarun.text.tokenizer import MissingTokenizer
from megarun.util.progress import Advance, ignore_progress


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
    a, b = _without_padding(a, b), _without_padding(b, a)
    has_tokenizers = not any(isinstance(side.tokenizer, MissingTokenizer) for side in (a, b))
    # Whether the output is tied is how it is stored. The tables themselves are compared.
    untied = (replace(side.config, tied_output=False) for side in (a, b))
    notes = compare_conventions(a.tokenizer, b.tokenizer) if has_tokenizers else []
    if has_tokenizers and sizes[0] < sizes[1] and a.config.vocab_size == b.config.vocab_size:
        notes.append(f"rows from {sizes[0]} are not compared: only one's files name their tokens")
    first, second = (len(side.config.predictors) for side in (a, b))
    if first != second:
        notes.append(f"multi-token prediction has depth {first} in A and {second} in B")
    return Report(
        settings=find_differences(*untied),
        tokenizers=compare_tokenizers(a.tokenizer, b.tokenizer) if has_tokenizers else None,
        tensors=list(compare_weights(a, b, advance)),
        layers=list(compare_layers(a, b, advance)),
        notes=notes,
    )


def _without_padding(checkpoint: Checkpoint, other: Checkpoint) -> Checkpoint:
    """With no tokenizer, only the other checkpoint can tell which rows are padding.

    So too for tokens that transformers makes up, since a trainer then saves them as real ones.
    """
    own, its = checkpoint.tokenizer, other.tokenizer
    is_made_up = other.config.vocab_size == its.real_rows(own.vocab_size) < its.vocab_size
    if not (isinstance(own, MissingTokenizer) or (is_made_up and own.vocab_size == its.vocab_size)):
        return checkpoint
    vocab_size = min(checkpoint.config.vocab_size, other.config.vocab_size)
    config = replace(checkpoint.config, vocab_size=vocab_size)
    return replace(checkpoint, config=config, weights=match_schema(config, checkpoint.weights))
