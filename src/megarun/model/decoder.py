"""The transformer decoder."""

from collections.abc import Sequence

from torch import Tensor

from megarun.model.attention import Attention, LatentAttention
from megarun.model.config import LayerConfig
from megarun.model.mlp import MixtureOfExperts, Mlp
from megarun.model.weights import Weights
from megarun.ops.types import Epilogue, LayerCache, Paging
from megarun.parallel.mesh import ALONE, Mesh


class Layer:
    def __init__(self, weights: Weights, layer: LayerConfig, mesh: Mesh) -> None:
        self.ops = weights.ops
        self.rotary = layer.rotary
        attention = LatentAttention if weights.config.latent else Attention
        self.attention_norm = weights.norm("attention_norm")
        self.attention = attention(weights / "attention", layer, mesh)
        self.mlp_norm = weights.norm("mlp_norm")
        self.mlp = (
            MixtureOfExperts(weights / "mlp", mesh) if layer.has_experts else Mlp([weights / "mlp"])
        )
        self.mlp_ranks = mesh.experts if layer.has_experts else mesh.tensor
        self.attention_post_norm = self.mlp_post_norm = None
        if (epsilon := weights.config.post_norm_epsilon) is not None:
            self.attention_post_norm = weights.norm("attention_post_norm", epsilon)
            self.mlp_post_norm = weights.norm("mlp_post_norm", epsilon)

    def __call__(
        self,
        residual: Tensor,  # [tokens, hidden_size]; updated in place
        update: Tensor | None,
        rotations: Tensor | None,
        cache: LayerCache,
        paging: Paging,
    ) -> Tensor:
        """Each residual addition is left to the norm that follows it, which saves a pass."""
        norm = self.ops.norm
        x = norm(residual, self.attention_norm, add=update)
        update = self.attention(x, rotations, cache, paging)
        if self.attention_post_norm:
            update = norm(update, self.attention_post_norm)
        update = self.mlp_ranks.sum(self.mlp(norm(residual, self.mlp_norm, add=update)))
        return norm(update, self.mlp_post_norm) if self.mlp_post_norm else update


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
        self.layers = [
            Layer(weights / f"layers.{index}", config.layers[index], mesh)
            for index in mesh.own_layers(config.num_layers)
        ]
        if mesh.is_last_stage:
            self.final_norm = weights.norm("final_norm")
            is_tied = config.tied_output
            self.output = self.embedding if is_tied else weights.matrix("output", to_logits)
        self.frequencies = {
            rotary: rotary.frequencies().to(self.ops.device)
            for rotary in dict.fromkeys(layer.rotary for layer in self.layers)
            if rotary
        }

    def __call__(self, inputs: Tensor, cache: Sequence[LayerCache], paging: Paging) -> Tensor:
        """From token ids to the final hidden states, [tokens, hidden_size].

        A pipeline's stages hand each other the residual stream instead, in fp32.
        """
        residual = self._embed(inputs) if self.mesh.is_first_stage else inputs
        if self.positions:
            residual += self.ops.embed(paging.positions, self.positions)
        rotations = {
            rotary: self.ops.rotations(paging.positions, frequencies, rotary.amplitude)
            for rotary, frequencies in self.frequencies.items()
        }

        def run_layers() -> Tensor:
            update = None
            for layer, layer_cache in zip(self.layers, cache, strict=True):
                turns = rotations[layer.rotary] if layer.rotary else None
                update = layer(residual, update, turns, layer_cache, paging)
            assert update is not None
            return update

        update = self.ops.repeatable(cache, [residual, *rotations.values(), *paging], run_layers)
        if self.mesh.is_last_stage:
            return self.ops.norm(residual, self.final_norm, add=update)
        return residual + update

    def logits(self, hidden: Tensor, rows: Tensor) -> Tensor:
        """fp32 [rows, vocab_size]. Few rows at a time: a whole prompt's can run to gigabytes."""
        own = self.ops.linear(hidden.index_select(0, rows), self.output)
        return self.mesh.tensor.join_columns(own, self.config.vocab_size)

    def _embed(self, token_ids: Tensor) -> Tensor:
        if self.mesh.tensor.size == 1:
            rows = self.ops.embed(token_ids, self.embedding)
        else:
            own = self.mesh.tensor.share(self.config.vocab_size)
            nearest = token_ids.clamp(own.start, own.stop - 1)
            rows = self.ops.embed(nearest - own.start, self.embedding)
            rows = self.mesh.tensor.sum(rows.where((nearest == token_ids)[:, None], 0))
        if self.config.embedding_scale != 1:
            rows *= self.config.embedding_scale
        return rows
