"""From Megatron's arguments to a loaded model."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from megarun.checkpoint.saved_settings import SettingsSource
from megarun.compat.megatron.arguments import undeclared
from megarun.compat.shared.hardware import Hardware, load_on
from megarun.errors import OptionError
from megarun.llm import LLM
from megarun.parallel.layout import Layout
from megarun.text.files import holds_tokenizer
from megarun.util.fields import one_of

# These change the answer, but are not settings of the model, so its reader would pass over them.
_UNSUPPORTED = ("lora_load", "lora_target_modules", "qlora", "fp8_format", "yaml_cfg")
_SWITCHED_OFF = {
    "no_bias_gelu_fusion": "bias_gelu_fusion",
    "no_position_embedding": "add_position_embedding",
}


def load_model(args: Namespace) -> LLM:
    if not args.load:
        raise OptionError("no checkpoint was named; give its path, or pass --load")
    if args.patch_tokenizer_type == "BloomTokenizerFromCustom":
        raise OptionError("--patch-tokenizer-type BloomTokenizerFromCustom is not supported")
    if args.fp16 and args.bf16:
        raise OptionError("--fp16 and --bf16 exclude each other")
    layout = Layout(
        tp=args.tensor_model_parallel_size,
        pp=args.pipeline_model_parallel_size,
        ep=args.expert_model_parallel_size,
        cp=args.context_parallel_size,
    )
    dtype = "float16" if args.fp16 else "bfloat16" if args.bf16 else "float32"
    path = Path(args.load, f"iter_{args.ckpt_step:07d}") if args.ckpt_step else args.load
    tokenizer = args.tokenizer_name_or_path
    if args.patch_tokenizer_type and holds_tokenizer(Path(args.load)):
        tokenizer = tokenizer or args.load
    settings = _model_settings(args)
    config = (
        [SettingsSource("the flags", settings, is_override=True, is_lenient=True)]
        if settings
        else None
    )
    return load_on(Hardware(layout=layout, dtype=dtype), path, tokenizer=tokenizer, config=config)


def _model_settings(args: Namespace) -> dict[str, Any]:
    """In Megatron-LM's own spelling."""
    settings = undeclared(args)
    for name in _UNSUPPORTED:
        if settings.get(name):
            raise OptionError(f"--{name.replace('_', '-')} is not supported")
    for flag, name in _SWITCHED_OFF.items():
        if settings.pop(flag, False):
            settings[name] = False

    if groups := settings.pop("n_head_kv", None):
        settings.setdefault("num_query_groups", groups)
    head_type = settings.pop("attention_head_type", "multihead")
    if one_of("multihead", "multiquery")("--attention-head-type", head_type) == "multiquery":
        settings["num_query_groups"] = 1
    if size := settings.pop("intermediate_size", None):
        settings.setdefault("ffn_hidden_size", size)
    if settings.get("use_llama2_rotary_position_embeddings"):
        settings["position_embedding_type"] = "rope"

    if args.seq_length and "num_layers" in settings:  # the flags are a whole description
        settings.setdefault("max_position_embeddings", args.seq_length)
    if args.patch_tokenizer_type:
        settings["patch_tokenizer_type"] = args.patch_tokenizer_type
    return settings
