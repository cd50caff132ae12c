"""What the layer specs of slime's plugins add to Megatron's arguments."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megarun.checkpoint.saved_settings import SavedSettings, SettingsSource
from megarun.checkpoint.storage.files import Blob
from megarun.tensors import LazyTensor
from megarun.urls import is_file

_DELTA_NET = (
    *("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim"),
    *("linear_value_head_dim", "linear_conv_kernel_dim"),
)


def read_spec(settings: SavedSettings, tensors: Mapping[str, LazyTensor]) -> None:
    """Replaces a `spec` that is known with the settings that it stands for."""
    implied: dict[str, Any]
    match settings.peek("spec"):
        case ["slime_plugins.models.glm4", "get_glm_spec"]:
            names = "post_self_attn_layernorm", "post_mlp_layernorm"
            if not all(settings.get(bool, name) for name in names):
                return
            implied = {"post_norm_epsilon": settings.get(float, "layernorm_epsilon", default=1e-5)}
        case ["slime_plugins.models.minimax_m2", "get_minimax_m2_layer_spec"]:
            implied = {"qk_norm_across_heads": True}
        case ["slime_plugins.models.qwen3_5", "get_qwen3_5_spec"]:
            implied = _delta_nets(settings, tensors)
        case ["slime_plugins.models.qwen3_next", "get_qwen3_next_spec"]:
            implied = _delta_nets(settings, tensors)
        case _:
            return
    settings.overrule_saved(SettingsSource("slime's spec", implied | {"spec": None}))


def _delta_nets(settings: SavedSettings, tensors: Mapping[str, LazyTensor]) -> dict[str, Any]:
    """The plugin ignores Megatron's arguments for them, and reads the release's config.json."""
    settings.get(bool, "use_gated_attention")  # an older spelling, beside attention_output_gate
    if not settings.get(bool, "layernorm_zero_centered_gamma"):
        raise settings.unsupported("spec", "is not supported without apply_layernorm_1p")
    path = Path(settings.get(str, "hf_checkpoint") or "/", "config.json")
    release = Blob.of_file(path).read_settings() if is_file(path) else {}
    text = release["text_config"] if isinstance(release.get("text_config"), dict) else release
    if missing := [it for it in _DELTA_NET if it not in text and not settings.is_overridden(it)]:
        raise settings.unsupported(
            "spec",
            f"takes its sizes from {path}, which lacks them. Add --set hf_checkpoint=FOLDER, "
            f"or a --set for each of {', '.join(missing)}",
        )
    layers = range(min(settings.require(int, "num_layers"), len(tensors)))
    return {name: text.get(name) for name in _DELTA_NET} | {
        "experimental_attention_variant": "gdn",
        "linear_attention_freq": [
            int(f"decoder.layers.{index}.self_attention.linear_attn.A_log" in tensors)
            for index in layers
        ],
    }
