"""From a config.json to a `ModelConfig`. Defaults are those of transformers."""

from typing import Any

from megarun.checkpoint.saved_settings import Layer, SavedSettings
from megarun.errors import CheckpointError
from megarun.model.config import LayerConfig, ModelConfig
from megarun.model.rotary import LinearScaling, Llama3Scaling, Rotary
from megarun.ops.types import Activation
from megarun.text.tokenizer import Tokenizer

_ACTIVATIONS = {
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "relu": Activation.RELU,
    "silu": Activation.SILU,
}


def read_config(saved: SavedSettings, num_tensors: int, tokenizer: Tokenizer) -> ModelConfig:
    family = {"gpt2": _gpt2, "llama": _llama}.get(saved.require(str, "model_type"))
    if family is None:
        raise saved.unsupported("model_type")
    saved.refuse("quantization_config")
    num_layers = saved.require(int, "num_hidden_layers", "n_layer")
    if num_layers > num_tensors:
        raise CheckpointError(f"{num_layers} layers cannot be in {num_tensors} tensors")
    vocab_size = tokenizer.real_rows(saved.require(int, "vocab_size"))
    return family(saved, num_layers, vocab_size)


def _gpt2(saved: SavedSettings, num_layers: int, vocab_size: int) -> ModelConfig:
    saved.refuse("scale_attn_by_inverse_layer_idx", "add_cross_attention")
    hidden_size, num_heads = saved.require(int, "n_embd"), saved.require(int, "n_head")
    return ModelConfig(
        layers=(LayerConfig(),) * num_layers,
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        context_length=saved.get(int, "n_positions", default=1024),
        learned_positions=True,
        tied_output=saved.get(bool, "tie_word_embeddings", default=True),
        layer_norm=True,
        norm_epsilon=saved.get(float, "layer_norm_epsilon", default=1e-5),
        num_heads=num_heads,
        num_groups=num_heads,
        head_size=hidden_size // max(1, num_heads),
        attention_scale=None if saved.get(bool, "scale_attn_weights", default=True) else 1.0,
        qkv_bias=True,
        attention_output_bias=True,
        mlp_size=saved.get(int, "n_inner", default=4 * hidden_size),
        activation=_activation(saved, "activation_function", "gelu_new"),
        gated=False,
        mlp_bias=True,
    )


def _llama(saved: SavedSettings, num_layers: int, vocab_size: int) -> ModelConfig:
    hidden_size = saved.require(int, "hidden_size")
    num_heads = saved.require(int, "num_attention_heads")
    head_size = saved.get(int, "head_dim", default=hidden_size // max(1, num_heads))
    attention_bias = saved.get(bool, "attention_bias", default=False)
    return ModelConfig(
        layers=(LayerConfig(_rotary(saved, head_size)),) * num_layers,
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        context_length=saved.get(int, "max_position_embeddings", default=2048),
        tied_output=saved.get(bool, "tie_word_embeddings", default=False),
        norm_epsilon=saved.get(float, "rms_norm_eps", default=1e-6),
        num_heads=num_heads,
        num_groups=saved.get(int, "num_key_value_heads", default=num_heads),
        head_size=head_size,
        qkv_bias=attention_bias,
        attention_output_bias=attention_bias,
        mlp_size=saved.require(int, "intermediate_size"),
        activation=_activation(saved, "hidden_act", "silu"),
        gated=True,
        mlp_bias=saved.get(bool, "mlp_bias", default=False),
    )


def _activation(saved: SavedSettings, name: str, default: str) -> Activation:
    activation = _ACTIVATIONS.get(saved.get(str, name, default=default))
    if activation is None:
        raise saved.unsupported(name)
    return activation


def _rotary(saved: SavedSettings, num_dims: int) -> Rotary:
    values: dict[str, Any] = saved.get(dict, "rope_parameters", "rope_scaling") or {}
    rope = SavedSettings([Layer("the rope settings", values)])
    base = saved.get(float, "rope_theta") or rope.get(float, "rope_theta", default=10000.0)
    match rope.get(str, "rope_type", "type", default="default"):
        case "default":
            return Rotary(num_dims, base)
        case "linear":
            return Rotary(num_dims, base, LinearScaling(rope.require(float, "factor")))
        case "llama3":
            scaling = Llama3Scaling(
                rope.require(float, "factor"),
                rope.require(float, "low_freq_factor"),
                rope.require(float, "high_freq_factor"),
                rope.require(int, "original_max_position_embeddings"),
            )
            return Rotary(num_dims, base, scaling)
        case other:
            raise CheckpointError(f"rope_type={other!r} is not supported")
