"""The transformer decoder."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from megarun.model.sublayer import Step, SublayerConfig, sum_over
from megarun.model.weights import Weights
from megarun.ops.types import Epilogue, StepCache
from megarun.parallel.mesh import ALONE, Mesh


class _Residual:
    """A sublayer with its norms."""

    def __init__(self, config: SublayerConfig, weights: Weights, mesh: Mesh) -> None:
        self.norm = weights.norm(f"{config.slot}_norm")
        self.sublayer = config.build(weights / config.slot, mesh)
        self.has_cache = config.cache() is not None
        self.post_norm = None
        if (epsilon := weights.config.post_norm_epsilon) is not None:
            self.post_norm = weights.norm(f"{config.slot}_post_norm", epsilon)


class Stack:
    """Consecutive layers."""

    def __init__(self, weights: Weights, layers: range, mesh: Mesh = ALONE) -> None:
        config, self.ops = weights.config, weights.ops
        self.caches = config.caches(layers, mesh.tensor.size)
        self.residuals = [
            _Residual(sublayer, weights / f"layers.{index}", mesh)
            for index in layers
            for sublayer in config.layers[index]
        ]
        rotaries = dict.fromkeys(r for each in config.sublayers(layers) for r in each.rotaries())
        self.frequencies = {rotary: rotary.frequencies().to(self.ops.device) for rotary in rotaries}

    def __call__(self, residual: Tensor, positions: Tensor, cache: Sequence[StepCache]) -> Tensor:
        """Updates `residual` in place, all but the last addition, which it returns.

        Each addition is left to the norm that follows it, which saves a pass.
        """
        ops, caches, update = self.ops, iter(cache), None
        rotations = {
            rotary: ops.rotations(positions, frequencies, rotary.amplitude)
            for rotary, frequencies in self.frequencies.items()
        }
        step = Step(positions, rotations)
        for each in self.residuals:
            x = ops.norm(residual, each.norm, add=update)
            update = each.sublayer(x, step, next(caches) if each.has_cache else None)
            if each.post_norm:
                update = ops.norm(update, each.post_norm)
        assert update is not None
        return update


class Decoder:
    """One rank's part of the model, given its share of the weights. Alone, it is the whole."""

    def __init__(self, weights: Weights, mesh: Mesh = ALONE) -> None:
        self.config = config = weights.config
        self.ops = weights.ops
        self.mesh = mesh
        to_logits = Epilogue(softcap=config.logit_softcap or 0.0, in_float32=True)
        if weights.get("embedding.weight"):
            self.embedding = weights.matrix("embedding", to_logits)
        self.positions = weights.matrix("positions") if weights.get("positions.weight") else None
        self.stack = Stack(weights, mesh.own_layers(config.num_layers), mesh)
        if mesh.is_last_stage:
            self.final_norm = weights.norm("final_norm")
            is_tied = config.tied_output
            self.output = self.embedding if is_tied else weights.matrix("output", to_logits)

    def __call__(self, inputs: Tensor, positions: Tensor, cache: Sequence[StepCache]) -> Tensor:
        """From token ids to the final hidden states, [tokens, hidden_size].

        A pipeline's stages hand each other the residual stream instead, in fp32.
        """
        residual = self._embed(inputs) if self.mesh.is_first_stage else inputs
        if self.positions:
            self.ops.add(residual, self.ops.embed(positions, self.positions))
        update = self.stack(residual, positions, cache)
        if self.mesh.is_last_stage:
            return self.ops.norm(residual, self.final_norm, add=update)
        self.ops.add(residual, update)
        return residual

    def logits(self, hidden: Tensor, rows: Tensor) -> Tensor:
        """fp32 [rows, vocab_size]. Few rows at a time: a whole prompt's can run to gigabytes."""
        ops, ranks = self.ops, self.mesh.tensor
        own = ops.linear(ops.take_rows(hidden, rows), self.output)
        if ranks.size == 1:
            return own
        return ops.exchange(partial(ranks.join_columns, total=self.config.vocab_size), own)

    def _embed(self, token_ids: Tensor) -> Tensor:
        ranks, config = self.mesh.tensor, self.config
        first_id = ranks.share(config.vocab_size).start if ranks.size > 1 else None
        rows = self.ops.embed(token_ids, self.embedding, config.embedding_scale, first_id)
        return sum_over(self.ops, ranks, rows)
