"""From a config.json to a `ModelConfig`."""

import math
from collections.abc import Iterator
from dataclasses import fields, replace
from functools import cached_property
from typing import Any

from megarun.checkpoint.huggingface.families import FAMILIES
from megarun.checkpoint.huggingface.family import FULL, LINEAR, Family, FamilySettings
from megarun.checkpoint.huggingface.quantized import refuse_other_methods
from megarun.checkpoint.huggingface.rope import Rope, read_local_rotary, read_rope
from megarun.checkpoint.saved_settings import Doubt, SavedSettings
from megarun.errors import CheckpointError
from megarun.model.config import Layer, ModelConfig
from megarun.model.layers.attention import AttentionConfig, HeadsConfig, usual_alibi_slopes
from megarun.model.layers.base import unless_one
from megarun.model.layers.indexer import IndexerConfig
from megarun.model.layers.layer_input import LayerInputConfig
from megarun.model.layers.mla import MlaConfig
from megarun.model.layers.mlp import FeedForwardConfig, MlpConfig
from megarun.model.layers.moe import MoeConfig
from megarun.model.layers.recurrent import DeltaNetConfig, MambaConfig
from megarun.ops.types import Activation, Routing
from megarun.text.tokenizer import Tokenizer

_MOST_ALIBI_HEADS = 1 << 16  # each gets a slope before any tensor has been checked
_NO_LIMIT = (math.inf, 1e308, {"__float__": "Infinity"})  # JSON has no way to say it

_REFUSED = ("compression_config", "quantization")
# The letter of each kind of layer in Nemotron-H's pattern, by the names in its list.
_LETTERS = {
    LINEAR: "M",
    "mamba": "M",
    FULL: "*",
    "attention": "*",
    "mlp": "-",
    "moe": "E",
}


class Sublayers:
    """Each is read when a layer first needs it, so a kind that none has needs no settings."""

    def __init__(self, settings: FamilySettings) -> None:
        self._settings = settings
        self._hidden_size = settings.require(int, "hidden_size")
        self._num_heads = settings.require(int, "num_attention_heads")
        self._is_latent = "kv_lora_rank" in settings.family.settings
        if self._is_latent:
            self._rotary_size = settings.require(int, "qk_rope_head_dim")
            self._head_size = self._rotary_size + settings.require(int, "qk_nope_head_dim")
        else:
            usual_size = self._hidden_size // max(1, self._num_heads)
            self._rotary_size = self._head_size = settings.get(int, "head_dim") or usual_size
        self.rope: Rope = read_rope(settings, self._rotary_size)

    @cached_property
    def attention(self) -> HeadsConfig:
        """Of a layer that sees every token."""
        settings = self._settings
        heads: dict[str, Any] = {
            "num_heads": self._num_heads,
            "head_size": self._head_size,
            "rotary": None if settings.is_on("has_no_rope") else self.rope.rotary,
            "attention_scale": self._attention_scale(),
            "attention_softcap": settings.get(float, "attn_logit_softcapping"),
            "attention_output_bias": settings.is_on("attention_output_bias"),
        }
        if self._is_latent:
            megatrons_epsilon = settings.saved.get(float, "attention_latent_norm_epsilon")
            return MlaConfig(
                **heads,
                q_lora_rank=settings.get(int, "q_lora_rank"),
                kv_lora_rank=settings.require(int, "kv_lora_rank"),
                rotary_size=self._rotary_size,
                value_size=settings.require(int, "v_head_dim"),
                norm_epsilon=megatrons_epsilon or settings.get(float, "latent_norm_epsilon"),
                indexer=self._indexer(),
            )
        qk_norm = settings.is_on("qk_norm")
        is_weightless = qk_norm and settings.is_on("qk_norm_weightless")
        if is_weightless and self.rope.rotary and self.rope.rotary.amplitude != 1:
            raise CheckpointError("use_qk_norm is not supported with YaRN's attention_factor")
        value_size, power = settings.get(int, "v_head_dim"), settings.get(tuple, "query_power")
        strength, period = power or self.rope.query_scale
        return AttentionConfig(
            **heads,
            num_kv_heads=settings.get(int, "num_key_value_heads") or self._num_heads,
            qk_norm=qk_norm,
            qk_norm_weightless=is_weightless,
            qk_norm_across_heads=settings.is_on("qk_norm_across_heads"),
            qkv_bias=settings.is_on("qkv_bias"),
            output_gate=settings.is_on("output_gate"),
            sinks=settings.is_on("sinks"),
            alibi_slopes=self._alibi_slopes(),
            query_scale_strength=strength,
            query_scale_period=period,
            query_scale_is_power=bool(power),
            value_size=None if value_size == self._head_size else value_size,
            value_scale=unless_one(settings.get(float, "attention_value_scale")),
            value_norm=settings.is_on("value_norm"),
            values_from_keys=settings.is_on("values_from_keys"),
            gate_per_head=settings.is_on("gate_per_head"),
            gate_bias=settings.is_on("gate_bias"),
            shares_cache_of=settings.get(int, "shares_cache_of"),
        )

    def attention_of(self, layer_type: str, rotates: bool) -> HeadsConfig:
        settings, heads = self._settings, self.attention
        has_window = settings.is_on("use_sliding_window")
        window = settings.get(int, "sliding_window") if has_window else None
        if layer_type != FULL:
            is_chunked = layer_type == "chunked_attention" and window is not None
            rotary = read_local_rotary(settings, self._rotary_size) or heads.rotary
            heads = replace(heads, window=window, chunked_window=is_chunked, rotary=rotary)
        elif window is not None and settings.is_on("rope_only_in_windows"):
            heads = replace(heads, rotary=None)
        if rotates or not isinstance(heads, AttentionConfig):
            return heads
        heads = replace(heads, rotary=None, qk_norm=False, qk_norm_weightless=False)
        if not settings.get(object, "attn_temperature_tuning"):  # a number, in the first releases
            return heads
        return replace(
            heads,
            query_scale_strength=settings.require(float, "attn_scale"),
            query_scale_period=settings.require(int, "floor_scale"),
            query_scale_offset=1,
        )

    @cached_property
    def delta_net(self) -> DeltaNetConfig:
        settings = self._settings
        if settings.require(str, "hidden_act") not in ("silu", "swish"):
            raise settings.unsupported("hidden_act")
        return DeltaNetConfig(
            num_heads=settings.require(int, "linear_num_value_heads"),
            num_groups=settings.require(int, "linear_num_key_heads"),
            key_size=settings.require(int, "linear_key_head_dim"),
            value_size=settings.require(int, "linear_value_head_dim"),
            conv_width=settings.require(int, "linear_conv_kernel_dim"),
            decays_by_key=settings.is_on("decays_by_key"),
        )

    @cached_property
    def mamba(self) -> MambaConfig:
        settings = self._settings
        match settings.get(list, "time_step_limit") or [0, math.inf]:
            case [int() | float() as least, most] if 0 <= least < 1e30 and most in _NO_LIMIT:
                min_dt = float(least)
            case _:
                raise settings.unsupported("time_step_limit")
        return MambaConfig(
            num_heads=settings.require(int, "mamba_num_heads"),
            num_groups=settings.require(int, "n_groups"),
            key_size=settings.require(int, "ssm_state_size"),
            value_size=settings.require(int, "mamba_head_dim"),
            conv_width=settings.require(int, "conv_kernel"),
            conv_bias=settings.is_on("use_conv_bias"),
            projection_bias=settings.is_on("mamba_bias"),
            norm_epsilon=settings.require(float, "norm_epsilon"),
            min_dt=min_dt,
            has_norm=(has_norm := settings.get(bool, "mamba_rms_norm") is not False),
            norms_before_gate=has_norm and settings.is_on("mamba_norm_before_gate"),
            projection_scales=settings.get(tuple, "mamba_projection_scales"),
            output_scale=unless_one(settings.get(float, "ssm_out_multiplier")),
        )

    @cached_property
    def mlp(self) -> MlpConfig:
        settings = self._settings
        activation = settings.family.activations.get(settings.require(str, "hidden_act"))
        if activation is None:
            raise settings.unsupported("hidden_act")
        is_clamped = settings.family.settings.get("swiglu_limit") is not None
        return MlpConfig(
            mlp_size=settings.get(int, "intermediate_size") or 4 * self._hidden_size,
            activation=activation,
            xielu=activation == Activation.NONE,
            gated=settings.is_on("gated"),
            mlp_bias=settings.is_on("mlp_bias"),
            glu_limit=settings.require(float, "swiglu_limit") if is_clamped else None,
            glu_offset=settings.get(float, "glu_offset") or 0.0,
            limits_activation=settings.is_on("limits_activation"),
            gate_scale=unless_one(settings.get(float, "gate_scale")),
            up_scale=unless_one(settings.get(float, "up_scale")),
        )

    def layer_input(self, index: int) -> list[LayerInputConfig]:
        """If the model has embeddings for each layer."""
        if not (size := self._settings.get(int, "hidden_size_per_layer_input")):
            return []
        num_rows = self._settings.require(int, "vocab_size_per_layer_input")
        activation = self.mlp.activation
        return [LayerInputConfig(size=size, num_rows=num_rows, activation=activation, index=index)]

    @cached_property
    def experts(self) -> MoeConfig:
        settings, dense_size = self._settings, self.mlp.mlp_size
        shared = {each.name: getattr(self.mlp, each.name) for each in fields(FeedForwardConfig)}
        shared_limit = None
        if (limit := settings.get(float, "routed_limit")) is not None:
            shared["glu_limit"] = limit or None
            if shared["glu_limit"] != self.mlp.glu_limit:
                shared_limit = self.mlp.glu_limit or math.inf
        size = settings.get(int, "moe_intermediate_size") or dense_size
        shared_size = settings.get(int, "shared_expert_intermediate_size")
        scale = settings.get(float, "routed_scaling_factor")
        routing = Routing(
            settings.require(int, "num_experts_per_tok"),
            settings.is_on("sigmoid_routing"),
            settings.is_on("norm_topk_prob"),
            1.0 if scale is None else scale,
            *self._expert_groups(),
        )
        return MoeConfig(
            **shared,
            num_experts=settings.require(int, "num_experts"),
            size=size,
            dense_size=dense_size,
            routing=routing,
            router_bias=settings.is_on("router_bias"),
            choice_bias=settings.is_on("choice_bias"),
            shared_size=shared_size or size * (settings.get(int, "n_shared_experts") or 0),
            shared_gate=settings.is_on("shared_gate"),
            latent_size=settings.get(int, "moe_latent_size") or 0,
            weighs_inputs=settings.is_on("weighs_inputs"),
            shared_glu_limit=shared_limit,
            separate_norms=settings.is_on("separate_norms"),
        )

    def _indexer(self) -> IndexerConfig | None:
        if "index_topk" not in self._settings.family.settings:
            return None
        return IndexerConfig(
            num_heads=self._settings.require(int, "index_n_heads"),
            head_size=self._settings.require(int, "index_head_dim"),
            top_k=self._settings.require(int, "index_topk"),
        )

    def _attention_scale(self) -> float | None:
        settings = self._settings
        if settings.saved.is_overridden("softmax_scale"):  # Megatron's, which no family has
            return settings.saved.get(float, "softmax_scale")
        if not settings.is_on("scale_attn_weights"):
            return 1.0
        if (multiplier := settings.get(float, "attention_multiplier")) is not None:
            return multiplier
        if gain := unless_one(settings.get(float, "score_gain")):
            return float(gain * max(1, self._head_size) ** -0.5)
        if (scalar := settings.get(float, "query_pre_attn_scalar")) is not None:
            if scalar <= 0:
                raise settings.unsupported("query_pre_attn_scalar")
            return float(scalar**-0.5)
        if self._is_latent and self._head_size > 0:
            return float(self._head_size**-0.5 * self.rope.latent_score_gain)
        return None

    def _alibi_slopes(self) -> tuple[float, ...] | None:
        if not self._settings.is_on("alibi"):
            return None
        if not 0 < self._num_heads <= _MOST_ALIBI_HEADS:
            raise self._settings.unsupported("num_attention_heads")
        is_scaled = self._settings.is_on("alibi_before_scale")
        gain = max(1, self._head_size) ** -0.5 if is_scaled else 1
        return tuple(slope * gain for slope in usual_alibi_slopes(self._num_heads))

    def _expert_groups(self) -> tuple[int, int, int]:
        settings = self._settings
        method = settings.get(str, "topk_method") or "greedy"
        if method not in ("greedy", "group_limited_greedy"):
            raise settings.unsupported("topk_method")
        if method == "greedy":
            return 1, 1, 1
        return (
            settings.require(int, "n_group"),
            settings.require(int, "topk_group"),
            settings.require(int, "group_score_size"),
        )


def read_config(
    saved: SavedSettings, num_tensors: int, tokenizer: Tokenizer, num_mtp_layers: int = 0
) -> ModelConfig:
    """`num_tensors` bounds the number of layers that the file may claim."""
    settings = FamilySettings(find_family(saved), saved, num_mtp_layers=num_mtp_layers)
    num_layers = settings.require(int, "num_hidden_layers")
    if num_layers > num_tensors:
        raise CheckpointError(f"{num_layers} layers cannot be in {num_tensors} tensors")
    num_rows = settings.require(int, "vocab_size")
    keeps_padding = saved.get(bool, "keep_padding_rows")  # as the trainer's softmax does
    return to_model_config(settings, num_rows if keeps_padding else tokenizer.real_rows(num_rows))


def find_family(saved: SavedSettings) -> Family:
    model_type = saved.require(str, "model_type")
    if model_type not in FAMILIES:
        known = ", ".join(dict.fromkeys(family.model_type for family in FAMILIES.values()))
        raise CheckpointError(f"{saved.unsupported('model_type')}; these are: {known}")
    family = FAMILIES[model_type]
    return FAMILIES.get(FamilySettings(family, saved).get(str, "variant") or "", family)


def to_model_config(settings: FamilySettings, vocab_size: int) -> ModelConfig:
    _refuse_other_maths(settings)
    hidden_size = settings.require(int, "hidden_size")
    norm_epsilon = settings.require(float, "norm_epsilon")
    num_layers = settings.require(int, "num_hidden_layers")
    sublayers = Sublayers(settings)
    if "layer_pattern" in settings.family.settings:
        layers = _read_pattern(settings, sublayers, "layer_pattern")
        if len(layers) != num_layers:
            raise CheckpointError(
                f"num_hidden_layers is {num_layers}, but {len(layers)} are listed"
            )
    else:
        layers = tuple(_read_layers(settings, sublayers, num_layers))
    post_norm_epsilon = settings.saved.get(float, "post_norm_epsilon") or norm_epsilon
    config = ModelConfig(
        layers=layers,
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        context_length=sublayers.rope.context_length,
        learned_positions=settings.is_on("learned_positions"),
        embedding_scale=_embedding_scale(settings, hidden_size),
        logit_scale=_logit_scale(settings),
        residual_scale=unless_one(settings.get(float, "residual_multiplier")),
        embedding_norm=settings.is_on("embedding_norm"),
        tied_output=settings.is_on("tie_word_embeddings"),
        logit_softcap=settings.get(float, "final_logit_softcapping"),
        layer_norm=settings.is_on("layer_norm"),
        norm_epsilon=norm_epsilon,
        post_norm_epsilon=post_norm_epsilon if settings.is_on("post_norms") else None,
        no_input_norms=settings.is_on("no_input_norms"),
        residual_from_norm=settings.is_on("residual_from_norm"),
        parallel_sublayers=settings.is_on("parallel_attn"),
        shares_input_norm=settings.is_on("shares_input_norm"),
        depth_scaled_residual=settings.is_on("depth_scaled_residual"),
        parallel_mixers=settings.is_on("parallel_mixers"),
        layer_scalars=settings.is_on("layer_scalars"),
    )
    if settings.family.own_maths:
        config = settings.family.own_maths(settings, config)
    if not settings.num_mtp_layers:
        return config
    if "layer_pattern" in settings.family.settings:
        mtp_layer = _read_pattern(settings, sublayers, "mtp_pattern")
    else:
        mixer, *others = layers[-1]
        mixer = mixer.sharing_indexer(False) if isinstance(mixer, MlaConfig) else mixer
        mtp_layer = ((mixer if mixer.slot == "attention" else sublayers.attention, *others),)
    return replace(config, mtp_layers=(mtp_layer,) * settings.num_mtp_layers)


def _embedding_scale(settings: FamilySettings, hidden_size: int) -> float:
    if settings.is_on("scaled_embedding"):
        return float(abs(hidden_size) ** 0.5)
    multiplier = settings.get(float, "embedding_multiplier")
    return 1.0 if multiplier is None else multiplier


def _logit_scale(settings: FamilySettings) -> float | None:
    if (multiplier := settings.get(float, "lm_head_multiplier")) is not None:
        return unless_one(multiplier)
    divisor = settings.get(float, "logits_scaling")
    if divisor == 0:
        raise settings.unsupported("logits_scaling")
    return unless_one(divisor and 1 / divisor)


def _refuse_other_maths(settings: FamilySettings) -> None:
    saved = settings.saved
    saved.refuse(*_REFUSED)
    saved.refuse("use_bidirectional_attention", harmless=["vision"])
    if "per_layer_config" not in settings.family.settings:
        saved.refuse("per_layer_config")
    saved.get(object, *settings.family.copies)
    refuse_other_methods(saved)
    _doubt_custom_code(settings)
    for name in ("is_causal", *settings.family.required):
        if saved.get(bool, name) is False:
            raise saved.unsupported(name)
    for name, harmless in settings.family.refused.items():
        saved.refuse(name, harmless=harmless)


def _doubt_custom_code(settings: FamilySettings) -> None:
    """A release often ships its family's own class. A class of another name is other code."""
    saved, classes = settings.saved, settings.saved.peek("auto_map")
    own = classes.get("AutoModelForCausalLM") if isinstance(classes, dict) else None
    if not own:
        return
    names = str(own).rpartition(".")[2], settings.family.architecture
    if len({name.replace("_", "").lower() for name in names}) > 1:
        problem = f"The model's auto_map names code of its own, {own!s:.200}, which is never run"
        choices = [f"--ignore-settings auto_map  if that computes what {names[1]} does"]
        saved.doubts.append(Doubt("auto_map", problem, choices))


def _read_pattern(settings: FamilySettings, sublayers: Sublayers, name: str) -> tuple[Layer, ...]:
    """Layers of one sublayer each, given as a text or a list."""
    kinds = {"M": "mamba", "*": "attention", "-": "mlp", "E": "experts"}
    pattern: Any = settings.require(object, name)
    letters = [_LETTERS.get(str(it), str(it)) for it in pattern] if _has_items(pattern) else [""]
    if not set(letters) <= kinds.keys():
        raise settings.unsupported(name)
    return tuple((getattr(sublayers, kinds[letter]),) for letter in letters)


def _has_items(value: object) -> bool:
    return isinstance(value, str | list) and len(value) > 0


def _read_layers(settings: FamilySettings, usual: Sublayers, count: int) -> Iterator[Layer]:
    """Each has a mixer and an MLP, and in some families more."""
    rotates = _read_rotating(settings, count)
    kinds, sparse = _read_layer_types(settings, rotates), _find_experts(settings, count)
    shared, in_layer = _find_shared_indexers(settings, count), settings.family.in_layer
    for index, kind in enumerate(kinds):
        own = (
            Sublayers(settings.with_fixed(in_layer(settings, index, kinds))) if in_layer else usual
        )
        mixer = own.delta_net if kind == LINEAR else own.attention_of(kind, rotates[index])
        if shared[index] and isinstance(mixer, MlaConfig):
            mixer = mixer.sharing_indexer(True)
        mixers = (mixer, own.mamba) if settings.is_on("parallel_mixers") else (mixer,)
        yield *mixers, own.experts if sparse[index] else own.mlp, *own.layer_input(index)


def _find_shared_indexers(settings: FamilySettings, count: int) -> list[bool]:
    if types := settings.by_layer("indexer_types", count, ("full", "shared")):
        return [kind == "shared" for kind in types]
    if (pattern := settings.get(object, "index_topk_pattern")) is not None:
        kinds = list(pattern) if isinstance(pattern, str | list) else []
        if len(kinds) != count or any(kind not in ("F", "S", "full", "shared") for kind in kinds):
            raise settings.unsupported("index_topk_pattern")
        return [kind in ("S", "shared") for kind in kinds]
    period = max(1, settings.get(int, "index_topk_freq") or 1)
    offset = settings.get(int, "index_skip_topk_offset") or 0
    return [max(index + 1 - offset, 0) % period != 0 for index in range(count)]


def _read_rotating(settings: FamilySettings, count: int) -> list[bool]:
    # Despite its name, the list has 1 for a layer that rotates.
    if settings.get(list, "no_rope_layers"):
        return list(map(bool, settings.by_layer("no_rope_layers", count, (0, 1)) or ()))
    period = settings.get(int, "no_rope_layer_interval")
    return [not period or (index + 1) % period != 0 for index in range(count)]


def _read_layer_types(settings: FamilySettings, rotates: list[bool]) -> list[str]:
    local = settings.family.local_layer_type
    if types := settings.by_layer("layer_types", len(rotates), (FULL, local)):
        return types
    indices = range(len(rotates))
    if local == "chunked_attention":
        is_local = rotates
    elif settings.is_on("windows_without_rope"):
        is_local = [not it for it in rotates]
    elif period := settings.get(int, "full_attention_interval"):
        is_local = [(index + 1) % period != 0 for index in indices]
    else:
        limit = settings.get(int, "max_window_layers") or 0
        is_local = [settings.family.is_windowed(index, limit) for index in indices]
    return [local if it else FULL for it in is_local]


def _find_experts(settings: FamilySettings, count: int) -> list[bool]:
    if not settings.get(int, "num_experts") or settings.get(bool, "enable_moe_block") is False:
        return [False] * count
    if types := settings.by_layer("mlp_layer_types", count, ("dense", "sparse")):
        return [kind == "sparse" for kind in types]
    if (listed := settings.get(list, "moe_layers")) is not None:
        return [index in listed for index in range(count)]
    first, last = (settings.get(int, it) for it in ("first_k_dense_replace", "moe_layer_end_index"))
    span = range(first or 0, count if last is None or last == -1 else last + 1)
    step = settings.get(int, "decoder_sparse_step") or 1
    dense = settings.get(list, "mlp_only_layers") or []
    return [i in span and (i + 1) % step == 0 and i not in dense for i in range(count)]
