"""The run_config.yaml of Megatron-Bridge, and of Megatron-LM from 0.21."""

import re
from pathlib import Path
from typing import Any

from megarun.checkpoint.megatron.config import last_name
from megarun.checkpoint.saved_settings import Layer
from megarun.checkpoint.storage.files import Blob, IncompleteError
from megarun.errors import CheckpointError

RUN_CONFIG = "run_config.yaml"

# Classes whose maths is all in their fields. Any other may add to it in code.
_PLAIN_MODELS = re.compile(
    r"GPTModel(Config|Provider)|GPTProvider\d+[MB]|(MLA|GLMMoE)ModelProvider|KimiK2Provider"
    r"|((Code)?Llama(2|3|31|32)?|Qwen(2|25|3|3MoE)|Mistral(Small3)?|Nemotron[34]?"
    r"|DeepSeek(V2|V2Lite|V3)?|Moonlight|GLM45(Air)?)ModelProvider(\d\w*)?"
)
_GEMMA = re.compile(r"(?:Code)?Gemma(2?)ModelProvider(\d\w*)?")
PLAIN_LAYER_SPECS = re.compile(
    r"(default|local|transformer_engine(_full)?|modelopt_transformer|gemma2)_layer_spec"
    r"|get_gpt_(decoder_block_spec|layer_local_spec|layer_with_transformer_engine_spec)"
)


def read_run_config(path: Path) -> Layer:
    values = Blob.of_file(path).read_written_settings()
    # YAML that was cut still parses, and the fields that it lost would take their defaults.
    if "model" not in values or ("checkpoint" in values and list(values)[-1] == "model"):
        raise IncompleteError(f"{path} is cut short: it lacks all or part of its model section")
    return flatten_run_config(Layer(RUN_CONFIG, values))


def flatten_run_config(layer: Layer) -> Layer:
    """Its model and tokenizer sections, as one. A layer of any other form is left as it is."""
    model = _section(layer.values, "model")
    if not model and layer.source != RUN_CONFIG:
        return layer
    if layer.values.get("peft"):
        raise CheckpointError(f"peft in {layer.source} is not supported: it holds adapters only")
    tokenizer = _section(layer.values, "tokenizer")
    values = tokenizer | _section(model, "transformer") | model
    spec = values.get("transformer_layer_spec")
    if spec and not PLAIN_LAYER_SPECS.fullmatch(last_name(spec)):
        raise CheckpointError(
            f"transformer_layer_spec={last_name(spec)} in {layer.source} is not supported"
        )
    if tokenizer.get("tokenizer_type") == "NullTokenizer":
        values["vocab_size"] = tokenizer.get("vocab_size") or model.get("vocab_size")
    return layer._replace(values=values).respelled(_implied_by_class(model, layer.source))


def _implied_by_class(model: dict[str, Any], source: str) -> dict[str, tuple[str, Any]]:
    name = last_name(model)
    implied: dict[str, Any] = {}
    if gemma := _GEMMA.fullmatch(name):
        implied["apply_embedding_scaling"] = True
        if gemma[1]:
            count = model.get("num_layers")
            count = count if type(count) is int and count < 1000 else 0
            implied["window_attn_skip_freq"] = [index % 2 for index in range(count)]
            implied["post_norm_epsilon"] = 1e-5  # the norm's own default, not the model's
    elif "_target_" in model and not _PLAIN_MODELS.fullmatch(name):
        raise CheckpointError(
            f"model._target_={model['_target_']} in {source} is not supported: "
            "its class may change the maths in ways that no field shows"
        )
    elif "scale_factor" in model:  # Llama 3.1, before Bridge used the rope_scaling of Megatron Core
        implied = {"rope_scaling": True, "rope_scaling_factor": model["scale_factor"]}
    return {setting: ("_target_", value) for setting, value in implied.items()}


def _section(values: Any, name: str) -> dict[str, Any]:
    section = values.get(name)
    return section if isinstance(section, dict) else {}
