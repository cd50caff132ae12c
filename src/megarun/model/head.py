"""What a reward model, a critic or a classifier has in place of logits over the vocabulary."""

from dataclasses import dataclass
from typing import Literal

HEAD_WEIGHT, HEAD_BIAS = "head.weight", "head.bias"  # canonical names


@dataclass(frozen=True)
class Head:
    """Such a model's config ties its output to the embedding, and those logits are never read."""

    kind: Literal["sequence classifier", "token classifier", "critic", "backbone"]
    labels: tuple[str, ...] = ()  # one for each output; a bare backbone has none
    pad_id: int | None = None  # a sequence's last token is the last that is not this
    problem_type: str | None = None  # as in transformers, which says what loss it was trained on

    @property
    def refusal(self) -> str:
        use = "classify or embed" if self.labels else "embed"
        return f"this model is a {self.kind}, so it cannot generate or score text; use {use}"
