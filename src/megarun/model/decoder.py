"""The transformer decoder, and the layers of multi-token prediction (MTP) after it."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from megarun.distributed.collectives import ALONE, Mesh
from megarun.model.config import ModelConfig, Wiring
from megarun.model.layers.attention import AttentionConfig
from megarun.model.layers.base import Step, SublayerConfig, multiplier, sum_over
from megarun.model.layers.layer_input import LayerInputConfig, LayerInputTable
from megarun.model.rope import Rotary
from megarun.model.streams import FINAL_STREAMS, connection_name
from megarun.model.weights import Linear, Weights
from megarun.ops.interface import Ops
from megarun.ops.types import CacheSpec, Epilogue

_OPTIONAL = ("embedding", "positions", "embedding_norm", "final_norm")
_LEAST_KEPT = 1e-3  # of the stream's variance, by a residual gate


class _Residual:
    """A sublayer with its norms."""

    def __init__(
        self,
        model: ModelConfig,
        config: SublayerConfig,
        wiring: Wiring,
        weights: Weights,
        mesh: Mesh,
    ) -> None:
        self.wiring, self.connection = wiring, None
        if model.streams and not config.has_own_norms:
            self.connection = model.streams.build(weights / connection_name(config), is_final=False)
        self.norm = weights.norm(f"{config.slot}_norm") if wiring.norm else None
        self.sublayer = config.build(weights / config.slot, mesh)
        self.post_norm = self.scales_before_norm = None
        epsilon, post_norm = wiring.output_norm_epsilon, f"{config.slot}_post_norm"
        if epsilon is not None and wiring.output_norm_weight == "after":
            self.post_norm = weights.norm(post_norm, epsilon=epsilon)
        elif epsilon is not None:
            self.post_norm = weights.weightless_norm(model.hidden_size, epsilon=epsilon)
            self.scales_before_norm = weights.optional_vector(f"{post_norm}.weight")
        self.output_scale = multiplier(weights.ops, wiring.output_scale)
        self.stream_scale = multiplier(weights.ops, wiring.stream_scale)
        if temperature := model.residual_gate_temperature:
            self._take_gates(weights, f"{config.slot}_residual_gate", temperature)
        self.layer_scalar: Tensor | None = None  # multiplies the stream, once it has added to it

    def _take_gates(self, weights: Weights, name: str, temperature: float) -> None:
        def of_output(gates: Tensor) -> Tensor:
            return torch.sigmoid(gates / temperature)

        def of_stream(gates: Tensor) -> Tensor:
            # 1 - b * b, in a form that stays precise as b nears 1.
            return (of_output(-gates) * (1 + of_output(gates))).clamp(min=_LEAST_KEPT).sqrt()

        self.output_scale = weights.vector(name, change=lambda it: it.in_float32(of_output))
        self.stream_scale = weights.vector(name, change=lambda it: it.in_float32(of_stream))

    def read(self, ops: Ops, residual: Tensor, update: Tensor | None) -> Tensor:
        """The sublayer's input, once `update` has joined the stream."""
        if self.norm and self.wiring.norm == "input":
            return ops.norm(residual, self.norm, add=update)
        if update is not None:
            ops.add(residual, update)
        if self.norm and self.wiring.norm == "stream":
            ops.norm_heads(residual, self.norm)
        return ops.rounded(residual)


class Stack:
    """Consecutive layers."""

    def __init__(
        self, config: ModelConfig, weights: Weights, layers: range, mesh: Mesh = ALONE
    ) -> None:
        self.residuals: list[_Residual] = []
        self.has_streams = config.streams is not None
        self.caches: dict[str, CacheSpec] = {}  # by the prefix of each sublayer's weights
        for index in layers:
            of_layer = weights / f"layers.{index}"
            layer = config.layers[index]
            for place, sublayer in enumerate(layer):
                wiring = config.wiring(index, layer, place)
                self.residuals.append(_Residual(config, sublayer, wiring, of_layer, mesh))
                for part, spec in sublayer.caches(mesh.tensor.size).items():
                    self.caches[(of_layer / sublayer.slot).prefix + part] = spec
                if isinstance(sublayer, AttentionConfig) and sublayer.shares_cache_of is not None:
                    # Known already, unless this layer is run alone.
                    self.caches.setdefault(sublayer.shared_cache, sublayer.cache(mesh.tensor.size))
            self.residuals[-1].layer_scalar = of_layer.optional_vector("scalar")
        rotaries = dict.fromkeys(r for each in config.sublayers(layers) for r in each.rotaries())
        device = weights.ops.device
        self.frequencies = {rotary: rotary.frequencies().to(device) for rotary in rotaries}

    def __call__(self, residual: Tensor, step: Step) -> Tensor | None:
        """Updates `residual` in place, all but perhaps the last addition, which it returns.

        Each addition is left to the norm that follows it, which saves a pass.
        """
        ops, update = step.ops, None
        rotations = {rotary: self._rotations(rotary, step) for rotary in self.frequencies}
        step = replace(step, rotations=rotations, selection=[])
        if self.has_streams:
            self._run_on_streams(residual, step)
            return None
        for each in self.residuals:
            is_parallel = each.wiring.is_parallel
            beside = update if is_parallel else None
            if each.norm or not is_parallel:
                x = each.read(ops, residual, None if is_parallel else update)
            update = each.sublayer(x, step)
            if each.scales_before_norm is not None:
                ops.scale(update, each.scales_before_norm)
            if each.post_norm:
                update = ops.norm(update, each.post_norm)
            if each.output_scale is not None:
                ops.scale(update, each.output_scale)
            if each.stream_scale is not None:
                ops.scale(residual, each.stream_scale)
            if beside is not None:
                ops.add(update, beside)
            if each.norm and each.wiring.norm == "sum":
                ops.add(residual, update)
                ops.norm_heads(residual, each.norm)
                update = None
            if each.layer_scalar is not None:
                if update is not None:
                    ops.add(residual, update)
                ops.scale(residual, each.layer_scalar)
                update = None
        return update

    def _run_on_streams(self, streams: Tensor, step: Step) -> None:
        ops = step.ops
        for each in self.residuals:
            if not each.connection:
                ops.add(streams, each.sublayer(streams, step))
                continue
            x, weights = each.connection(streams, step)
            ops.write_streams(streams, each.sublayer(each.read(ops, x, None), step), weights)

    def _rotations(self, rotary: Rotary, step: Step) -> Tensor:
        ops, frequencies = step.ops, self.frequencies[rotary]
        at = partial(ops.rotations, step.positions, scale=rotary.amplitude, lag=rotary.lag)
        if frequencies.dim() == 1:
            return at(frequencies)
        if step.rotation_rows is None:  # `verify` runs to the end of the context
            return at(frequencies[1])
        short_and_long = ops.join(at(frequencies[0]), at(frequencies[1]))
        return ops.take_rows(short_and_long.view(-1, rotary.num_dims), step.rotation_rows)


class Decoder:
    """One rank's part of the model, given its share of the weights. Alone, it is the whole."""

    def __init__(self, config: ModelConfig, weights: Weights, mesh: Mesh = ALONE) -> None:
        self.config, self.ops, self.mesh = config, weights.ops, mesh
        to_logits = Epilogue(softcap=config.logit_softcap or 0.0, in_float32=True)
        held = {name for name in _OPTIONAL if f"{name}.weight" in weights}

        self.embedding = None
        if "embedding" in held:
            self.embedding = weights.linear("embedding", epilogue=to_logits)
        self.positions = weights.table("positions") if "positions" in held else None
        self.embedding_norm = weights.norm("embedding_norm") if "embedding_norm" in held else None
        if config.weightless_embedding_norm and mesh.is_first_stage:
            self.embedding_norm = weights.weightless_norm(config.hidden_size)
        self.layer_inputs = None
        if inputs := config.first(LayerInputConfig):
            self.layer_inputs = LayerInputTable(inputs, weights / "layer_inputs")
        self.stack = Stack(config, weights, mesh.local_layers(config.num_layers), mesh)
        self.final_norm = weights.norm("final_norm") if "final_norm" in held else None
        self.final_streams = None
        if mesh.is_last_stage and config.streams:
            self.final_streams = config.streams.build(weights / FINAL_STREAMS, is_final=True)
        if mesh.is_last_stage:
            tied = self.embedding if config.tied_output else None
            self.output = tied or weights.linear("output", epilogue=to_logits)
        if "head.weight" in weights:  # whole on every rank of the last stage
            self.head = weights.linear("head", epilogue=Epilogue(in_float32=True))
        self.logit_scale = multiplier(self.ops, config.logit_scale)

    def __call__(self, inputs: Tensor, step: Step) -> Tensor:
        """From token ids to the final hidden states, [tokens, hidden_size].

        A pipeline's stages hand each other the residual stream instead, in fp32.
        """
        ops, residual = step.ops, inputs
        if self.mesh.is_first_stage:
            assert self.embedding
            residual = self.embed(self.embedding, inputs)
        if self.positions:
            scale = self.config.position_scale or 1.0
            ops.add(residual, ops.embed(step.positions, self.positions.packed, scale))
        if self.embedding_norm:
            ops.norm_heads(residual, self.embedding_norm)
        if self.layer_inputs:
            step = replace(step, layer_inputs=self.layer_inputs(inputs, residual, step))
        if self.config.streams and self.mesh.is_first_stage:
            residual = ops.join(*[residual] * self.config.streams.count)
        update = self.stack(residual, step)
        if self.final_streams:
            residual, _ = self.final_streams(residual, step)
        if self.final_norm:
            return ops.norm(residual, self.final_norm, add=update)
        if update is not None:
            ops.add(residual, update)
        return ops.rounded(residual) if self.mesh.is_last_stage else residual

    def embed(self, table: Linear, token_ids: Tensor) -> Tensor:
        ranks = self.mesh.tensor
        first_id = ranks.share(self.config.vocab_size).start if ranks.size > 1 else None
        local = self.ops.embed(token_ids, table.packed, self.config.embedding_scale, first_id)
        return sum_over(self.ops, ranks, local)

    def logits(self, hidden: Tensor, rows: Tensor) -> Tensor:
        """fp32 [rows, vocab_size]. Few rows at a time: a whole prompt's can run to gigabytes."""
        ops, ranks = self.ops, self.mesh.tensor
        hidden = ops.take_rows(hidden, rows)
        if self.logit_scale is not None:
            ops.scale(hidden, self.logit_scale)
        local = ops.linear(hidden, self.output.packed)
        if ranks.size == 1:
            return local
        return ops.collective(partial(ranks.join_columns, total=self.config.vocab_size), local)


class MtpLayer:
    """One of `ModelConfig.mtp_layers`, on the last stage. `weights` has `local_mtp_weights`."""

    def __init__(self, weights: Weights, depth: int, decoder: Decoder) -> None:
        self.embed = partial(decoder.embed, decoder.embedding or weights.linear("embedding"))
        weights /= f"mtp_layers.{depth}"
        self.embedding_norm = weights.norm("embedding_norm")
        self.hidden_norm = weights.norm("hidden_norm")
        self.join = weights.linear("join", epilogue=Epilogue(in_float32=True))
        alone = replace(decoder.config, layers=decoder.config.mtp_layers[depth])
        self.stack = Stack(alone, weights, range(alone.num_layers), decoder.mesh)
        self.final_norm = weights.norm("final_norm")

    def __call__(self, hidden: Tensor, next_ids: Tensor, step: Step) -> Tensor:
        """Hidden states whose `Decoder.logits` are for the tokens that follow `next_ids`.

        `hidden` comes from the decoder or the depth before, and its logits were for `next_ids`.
        """
        ops, tokens = step.ops, self.embed(next_ids)
        both = ops.join(ops.norm(tokens, self.embedding_norm), ops.norm(hidden, self.hidden_norm))
        residual = step.linear(both, self.join)
        return ops.norm(residual, self.final_norm, add=self.stack(residual, step))
