"""The language model inside a multimodal release."""

import re
from collections.abc import Mapping
from typing import Any

# The `model_type` of a release, and that of its `text_config` where it names none.
_RELEASES = {
    "gemma3": "gemma3_text",
    "llama4": "llama4_text",
    "mistral3": "mistral",
    "qwen2_5_vl": "qwen2",
    "qwen3_vl": "qwen3",
    "qwen3_vl_moe": "qwen3_moe",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
# These rotate by an image's rows and columns too, which for text all equal the position.
_WITH_IMAGE_POSITIONS = ("qwen2_5_vl", "qwen2_5_vl_text", "qwen3_vl_text", "qwen3_vl_moe_text")
# Where their defaults are not those of the text model.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "qwen2_5_vl": {"rope_theta": 1e6, "rms_norm_eps": 1e-5},
    "qwen3_vl": {"rope_theta": 5e5},
    "qwen3_vl_moe": {"rope_theta": 5e5, "norm_topk_prob": True},
}
_OF_THE_WHOLE = ("tie_word_embeddings", "quantization_config", "dtype", "torch_dtype")
_ABOUT_IMAGES = re.compile("vision_|image_|video_")
_OTHER_TENSORS = re.compile(r"(model\.)?(vision_tower|vision_model|visual|multi_modal_projector)\.")
_PREFIX = re.compile(r"^(model\.)?language_model\.(model\.)?")


def is_multimodal(values: Mapping[str, Any]) -> bool:
    return str(values.get("model_type")) in _RELEASES


def language_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    text = values.get("text_config")
    if not isinstance(text, dict):  # Qwen2.5-VL has them at the top
        text = {name: value for name, value in values.items() if not _ABOUT_IMAGES.match(name)}
    settings = text | {name: values[name] for name in _OF_THE_WHOLE if values.get(name) is not None}
    if values.get("eos_token_id") is not None:
        settings["eos_token_id"] = values["eos_token_id"]
    if text.get("model_type") in (None, values["model_type"], *_WITH_IMAGE_POSITIONS):
        settings["model_type"] = _RELEASES[values["model_type"]]
    return _DEFAULTS.get(values["model_type"], {}) | settings


def language_name(name: str) -> str | None:
    """The name that a tensor has in a text model; None if it is for images."""
    if _OTHER_TENSORS.match(name):
        return None
    return _PREFIX.sub("model.", name).replace("model.lm_head.", "lm_head.")
