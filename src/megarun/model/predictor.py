"""Multi-token prediction: layers that guess the token after the next."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from megarun.model.decoder import Decoder, Stack, embed
from megarun.model.weights import Weights
from megarun.ops.types import Epilogue, StepCache


class Predictor:
    """One of `ModelConfig.predictors`, on the last stage. `weights` has `own_predictor_weights`."""

    def __init__(self, weights: Weights, depth: int, decoder: Decoder) -> None:
        self.ops, self.mesh, self.config = weights.ops, decoder.mesh, weights.config
        self.embedding = decoder.embedding or weights.matrix("embedding")
        own = weights / f"predictors.{depth}"
        self.embedding_norm, self.hidden_norm = own.norm("embedding_norm"), own.norm("hidden_norm")
        self.join = own.matrix("join", Epilogue(in_float32=True))
        alone = replace(self.config, layers=self.config.predictors[depth])
        self.stack = Stack(replace(own, config=alone), range(alone.num_layers), self.mesh)
        self.final_norm = own.norm("final_norm")

    def __call__(
        self, hidden: Tensor, next_ids: Tensor, positions: Tensor, cache: Sequence[StepCache]
    ) -> Tensor:
        """Hidden states whose `Decoder.logits` are for the tokens that follow `next_ids`.

        `hidden` comes from the decoder or the depth before, and its logits were for `next_ids`.
        """
        ops = self.ops
        tokens = embed(ops, self.config, self.mesh, self.embedding, next_ids)
        both = ops.join(ops.norm(tokens, self.embedding_norm), ops.norm(hidden, self.hidden_norm))
        residual = ops.linear(both, self.join)
        return ops.norm(residual, self.final_norm, add=self.stack(residual, positions, cache))
