"""The transformer decoder, and the layers of multi-token prediction (MTP) after it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from megarun.distributed.collectives import ALONE, Mesh
from megarun.model.config import ModelConfig
from megarun.model.layers.base import Step, SublayerConfig, sum_over
from megarun.model.weights import Weights
from megarun.ops.interface import Ops
from megarun.ops.types import Epilogue, PackedLinear, StepCache

_OPTIONAL = ("embedding", "positions", "embedding_norm", "final_norm")


class _Residual:
    """A sublayer with its norms."""

    def __init__(self, config: SublayerConfig, place: int, weights: Weights, mesh: Mesh) -> None:
        self.is_parallel = place > 0 and weights.config.parallel_sublayers  # to the one before
        name = f"{config.slot}_norm"
        self.norm = weights.norm(name) if weights.get(f"{name}.weight") else None
        self.sublayer = config.build(weights / config.slot, mesh)
        self.has_cache = config.cache() is not None
        self.post_norm = None
        if (epsilon := weights.config.post_norm_epsilon) is not None:
            self.post_norm = weights.norm(f"{config.slot}_post_norm", epsilon)


class Stack:
    """Consecutive layers."""

    def __init__(self, weights: Weights, layers: range, mesh: Mesh = ALONE) -> None:
        self.config = config = weights.config
        self.ops = weights.ops
        self.caches = config.caches(layers, mesh.tensor.size)
        self.residuals = [
            _Residual(sublayer, place, weights / f"layers.{index}", mesh)
            for index in layers
            for place, sublayer in enumerate(config.layers[index])
        ]
        rotaries = dict.fromkeys(r for each in config.sublayers(layers) for r in each.rotaries())
        self.frequencies = {rotary: rotary.frequencies().to(self.ops.device) for rotary in rotaries}

    def __call__(
        self,
        residual: Tensor,
        positions: Tensor,
        cache: Sequence[StepCache],
        routes: list[Tensor] | None = None,
    ) -> Tensor | None:
        """Updates `residual` in place, all but perhaps the last addition, which it returns.

        Each addition is left to the norm that follows it, which saves a pass.
        """
        ops, caches, update = self.ops, iter(cache), None
        rotations = {
            rotary: ops.rotations(positions, frequencies, rotary.amplitude)
            for rotary, frequencies in self.frequencies.items()
        }
        step = Step(positions, rotations, routes)
        for each in self.residuals:
            beside = update if each.is_parallel else None
            if each.norm or not each.is_parallel:
                x = self._read(each, residual, None if each.is_parallel else update)
            update = each.sublayer(x, step, next(caches) if each.has_cache else None)
            if each.post_norm:
                update = ops.norm(update, each.post_norm)
            if beside is not None:
                ops.add(update, beside)
            if self.config.post_ln and each.norm:
                ops.add(residual, update)
                ops.norm_heads(residual, each.norm)
                update = None
        return update

    def _read(self, each: _Residual, residual: Tensor, update: Tensor | None) -> Tensor:
        """A sublayer's input, once `update` has joined the stream."""
        ops, norm = self.ops, None if self.config.post_ln else each.norm
        if norm and not self.config.residual_from_norm:
            return ops.norm(residual, norm, add=update)
        if update is not None:
            ops.add(residual, update)
        if norm:
            ops.norm_heads(residual, norm)
        return ops.rounded(residual)


class Decoder:
    """One rank's part of the model, given its share of the weights. Alone, it is the whole."""

    def __init__(self, weights: Weights, mesh: Mesh = ALONE) -> None:
        self.config = config = weights.config
        self.ops = weights.ops
        self.mesh = mesh
        to_logits = Epilogue(softcap=config.logit_softcap or 0.0, in_float32=True)
        held = {name for name in _OPTIONAL if weights.get(f"{name}.weight")}
        self.embedding = weights.matrix("embedding", to_logits) if "embedding" in held else None
        self.positions = weights.matrix("positions") if "positions" in held else None
        self.embedding_norm = weights.norm("embedding_norm") if "embedding_norm" in held else None
        self.stack = Stack(weights, mesh.local_layers(config.num_layers), mesh)
        self.final_norm = weights.norm("final_norm") if "final_norm" in held else None
        if mesh.is_last_stage:
            tied = self.embedding if config.tied_output else None
            self.output = tied or weights.matrix("output", to_logits)

    def __call__(
        self,
        inputs: Tensor,
        positions: Tensor,
        cache: Sequence[StepCache],
        routes: list[Tensor] | None = None,  # see `Step`
    ) -> Tensor:
        """From token ids to the final hidden states, [tokens, hidden_size].

        A pipeline's stages hand each other the residual stream instead, in fp32.
        """
        ops, residual = self.ops, inputs
        if self.mesh.is_first_stage:
            assert self.embedding
            residual = embed(ops, self.config, self.mesh, self.embedding, inputs)
        if self.positions:
            ops.add(residual, ops.embed(positions, self.positions))
        if self.embedding_norm:
            ops.norm_heads(residual, self.embedding_norm)
        update = self.stack(residual, positions, cache, routes)
        if self.final_norm:
            return ops.norm(residual, self.final_norm, add=update)
        if update is not None:
            ops.add(residual, update)
        return ops.rounded(residual) if self.mesh.is_last_stage else residual

    def logits(self, hidden: Tensor, rows: Tensor) -> Tensor:
        """fp32 [rows, vocab_size]. Few rows at a time: a whole prompt's can run to gigabytes."""
        ops, ranks = self.ops, self.mesh.tensor
        own = ops.linear(ops.take_rows(hidden, rows), self.output)
        if ranks.size == 1:
            return own
        return ops.collective(partial(ranks.join_columns, total=self.config.vocab_size), own)


def embed(
    ops: Ops, config: ModelConfig, mesh: Mesh, table: PackedLinear, token_ids: Tensor
) -> Tensor:
    ranks = mesh.tensor
    first_id = ranks.share(config.vocab_size).start if ranks.size > 1 else None
    return sum_over(ops, ranks, ops.embed(token_ids, table, config.embedding_scale, first_id))


class MtpLayer:
    """One of `ModelConfig.mtp_layers`, on the last stage. `weights` has `local_mtp_weights`."""

    def __init__(self, weights: Weights, depth: int, decoder: Decoder) -> None:
        self.ops, self.mesh, self.config = weights.ops, decoder.mesh, weights.config
        self.embedding = decoder.embedding or weights.matrix("embedding")
        own = weights / f"mtp_layers.{depth}"
        self.embedding_norm, self.hidden_norm = own.norm("embedding_norm"), own.norm("hidden_norm")
        self.join = own.matrix("join", Epilogue(in_float32=True))
        alone = replace(self.config, layers=self.config.mtp_layers[depth])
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
