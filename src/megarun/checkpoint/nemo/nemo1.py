"""NeMo 1: a `.nemo` archive or its members, or a checkpoint of a Lightning run."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from megarun.checkpoint.megatron.rank_files import from_ranks
from megarun.checkpoint.megatron.save import assemble
from megarun.checkpoint.megatron.saved_model import SavedModel
from megarun.checkpoint.megatron.spellings import Changes, core_settings
from megarun.checkpoint.nemo.classes import gemma2_settings
from megarun.checkpoint.nemo.config_files import Interpolated, from_omegaconf
from megarun.checkpoint.nemo.files import (
    CONFIG,
    PER_RANK,
    SHARDED,
    RankFiles,
    open_packed,
    read_rank_files,
    read_sharded,
    refuse_nemo1_adapter,
    state_dicts,
)
from megarun.checkpoint.nemo.tokenizer import add_chat_layout, nemo1_tokenizer
from megarun.checkpoint.saved_settings import Overrides, SavedSettings, SettingsSource, is_known
from megarun.checkpoint.storage.files import Blob, DiskFolder, Folder, IncompleteError, parsing
from megarun.checkpoint.storage.pickles import read_torch_save
from megarun.checkpoint.types import Checkpoint
from megarun.errors import CheckpointError
from megarun.text.tokenizer import Tokenizer

WRITERS = ("nemo", "megatron")
_GPT_CLASSES = re.compile(r"(.*\.)?(MegatronGPT(SFT|DPO|Actor)?Model|GPTSFTModel)")
_SECTIONS = (("tokenizer",), ("data", "chat_prompt_tokens"))
_CUSTOM = "mcore_customization_config"

# NeMo reads these and no others, so that a stray `rotary_percent`, say, has no effect.
_ALWAYS_READ = re.compile(
    r"target|mcore_gpt|(tokenizer|data)\..*|.*_model_parallel_size|num_layers|hidden_size"
    r"|ffn_hidden_size|num_attention_heads|num_query_groups|kv_channels|encoder_seq_length"
    r"|max_position_embeddings|normalization|layernorm_epsilon|bias|activation|openai_gelu"
    r"|bias_activation_fusion|position_embedding_type|rotary_percentage|rotary_base"
    r"|seq_len_interpolation_factor|apply_embedding_scaling|share_embeddings_and_output_weights"
    r"|sample_rate|nemo_version"
)
_READ_BEFORE_CORE = re.compile(
    r"megatron_legacy|normalize_attention_scores|apply_query_key_layer_scaling|onnx_safe"
    r"|transformer_block_type|headscale"
)
_READ_BY_CORE = re.compile(
    r"name|drop_layers|qkv_bias|qk_layernorm|layernorm_zero_centered_gamma|rotary_interleaved"
    r"|scale_positional_embedding|scale_factor|(low|high)_freq_factor|old_context_len|window_size"
    r"|softmax_scale|no_rope_freq|num_moe_experts|moe_.*|heterogeneous_block_specs|is_hybrid_model"
    r"|multi_latent_attention|(q|kv)_lora_rank|(qk|qk_pos_emb|v)_head_dim|rope_type|mscale.*"
    r"|rotary_scaling_factor|beta_(fast|slow)|original_max_position_embeddings"
)
_ADDED_IN_2 = ("apply_embedding_scaling", "scale_positional_embedding")
_ADDED_TO_CORE_IN_2 = (*_ADDED_IN_2, "openai_gelu", "layernorm_zero_centered_gamma")

_RENAMES = {
    "bias": "add_bias_linear",
    "qkv_bias": "add_qkv_bias",
    "rotary_percentage": "rotary_percent",
    "scale_positional_embedding": "rope_scaling",
    "scale_factor": "rope_scaling_factor",
}
_NORMS = {
    "layernorm": "LayerNorm",
    "layernorm1p": "LayerNorm",
    "low_precision_layernorm": "LayerNorm",
    "rmsnorm": "RMSNorm",
}
_ACTIVATIONS = {
    "gelu": "gelu",
    "approx-gelu": "quick_gelu",
    "squared-relu": "squared_relu",
    **dict.fromkeys(("geglu", "fast-geglu"), "gelu"),
    **dict.fromkeys(("reglu", "fast-reglu"), "relu"),
    **dict.fromkeys(("swiglu", "fast-swiglu"), "silu"),
}
_FALCON = "megatron_falcon_gpt"
_USUAL_LAYERS = ("te_gpt", "modelopt", "decoder_block_gpt", "megatron_gpt_full_te_layer_autocast")

_HPARAMS, _PICKLED = "hparams.yaml", "hyper_parameters"


def read_settings(
    saved: Sequence[SettingsSource], overrides: Sequence[SettingsSource]
) -> SavedSettings:
    """A file among `overrides` may be a training config, or another `hparams.yaml`."""
    saved = [layer._replace(writers=WRITERS) for layer in saved]
    layers = [_flatten(layer) for layer in (*overrides, *saved)]
    is_core = bool(SavedSettings(layers).get(bool, "mcore_gpt"))
    translated: list[SettingsSource] = []
    so_far: dict[str, Any] = {}
    for layer in reversed(layers):
        if not layer.is_override or (_is_nemo_config(layer) and not layer.is_explicit):
            layer = _keep_what_nemo_reads(layer, is_core)
        so_far |= layer.values
        translated.insert(0, layer.respelled(_respell(layer.values, so_far, is_core)))
    defaults = SettingsSource("default", {"bias_activation_fusion": True, "seq_length": 512})
    settings = core_settings(
        translated[: len(overrides)], [*translated[len(overrides) :], defaults]
    )

    _check_is_gpt(settings)
    settings.get(bool, "mcore_gpt")
    settings.get(bool, "openai_gelu")
    if settings.get(str, "activation", default="gelu") not in _ACTIVATIONS:
        raise settings.unsupported("activation")
    if is_core:
        _apply_layer_spec(settings)
    else:
        _apply_precore_rules(settings)
    return settings


def _flatten(layer: SettingsSource) -> SettingsSource:
    """The model's own section, resolved, with names such as `tokenizer.model`."""
    if layer.is_explicit:
        return layer
    config = Interpolated(layer.values)
    root = next(((key,) for key in ("cfg", "model") if config.names(key)), ())
    if "num_layers" in layer.values:
        root = ()
    values = {str(name): config.get(*root, name) for name in config.names(*root)}
    for section in _SECTIONS:
        for name in config.names(*root, *section):
            values[".".join([*section, str(name)])] = config.get(*root, *section, name)
    for name in ("chat", "reset_position_ids", "reset_attention_mask", "eod_mask_loss"):
        if name in config.names(*root, "data"):
            values[f"data.{name}"] = config.get(*root, "data", name)
    custom = config.names(*root, _CUSTOM)
    values[_CUSTOM] = {str(name): config.get(*root, _CUSTOM, name) for name in custom}
    # `???` leaves a value to be filled in: here, by the checkpoint.
    return layer._replace(values={n: v for n, v in values.items() if v != "???"})


def _is_nemo_config(layer: SettingsSource) -> bool:
    return "encoder_seq_length" in layer.values or "mcore_gpt" in layer.values


def _keep_what_nemo_reads(layer: SettingsSource, is_core: bool) -> SettingsSource:
    also_read = _READ_BY_CORE if is_core else _READ_BEFORE_CORE
    # Builds made between 1.23 and 2.0, such as the one that converted Gemma, are all 1.23.0rc0.
    is_version_1 = re.match(r"1\.(?!23\.0rc)", str(layer.values.get("nemo_version")))
    too_new: tuple[str, ...] = ()
    if is_version_1:
        too_new = _ADDED_TO_CORE_IN_2 if is_core else _ADDED_IN_2
        if layer.values.get("tokenizer.library") != "huggingface":
            too_new += ("tokenizer.special_tokens",)
    # What megarun has never heard of stays, so that it is reported.
    values = {
        name: value
        for name, value in layer.values.items()
        if name not in too_new
        if _ALWAYS_READ.fullmatch(name)
        or also_read.fullmatch(name)
        or not (layer.is_override or is_known(WRITERS, name, value) or _is_read_anywhere(name))
    }
    return layer._replace(values=values | (layer.values[_CUSTOM] if is_core else {}))


def _is_read_anywhere(name: str) -> bool:
    return bool(_READ_BEFORE_CORE.fullmatch(name) or _READ_BY_CORE.fullmatch(name))


def _respell(own: Mapping[str, Any], so_far: Mapping[str, Any], is_core: bool) -> Changes:
    """`so_far` is `own` over the layers below, for the settings that have two sources."""
    changes = {new: (old, own[old]) for old, new in _RENAMES.items() if old in own}
    norm = str(so_far.get("normalization") or "layernorm").lower()
    if "normalization" in own:
        changes["normalization"] = ("normalization", _NORMS.get(norm, norm))
        is_zero_centered = norm == "layernorm1p" or so_far.get("layernorm_zero_centered_gamma")
        if norm == "layernorm1p" or "layernorm_zero_centered_gamma" not in own:
            changes["layernorm_zero_centered_gamma"] = ("normalization", is_zero_centered)

    activation = str(so_far.get("activation") or "gelu")
    if cause := next((name for name in ("activation", "openai_gelu") if name in own), None):
        function = "openai_gelu" if so_far.get("openai_gelu") else _ACTIVATIONS.get(activation)
        changes["activation_func"] = (cause, function)
        changes["gated_linear_unit"] = (cause, activation.endswith("glu"))

    lengths = [
        n for n in ("encoder_seq_length", "max_position_embeddings") if type(own.get(n)) is int
    ]
    if lengths and not so_far.get("multi_latent_attention"):
        name = max(lengths, key=own.__getitem__)
        if so_far.get("position_embedding_type") != "rope":
            name = lengths[0 if is_core else -1]  # the one that sizes the table
        length, factor = own[name], so_far.get("seq_len_interpolation_factor")
        if not is_core and isinstance(factor, int | float) and factor >= 1:
            # Beyond this, the older layers rescale every position as the sequence grows.
            length = int(min(length, own[lengths[-1]] * factor))
        changes["max_position_embeddings"] = (name, length)
    return changes


def _check_is_gpt(settings: SavedSettings) -> None:
    target = settings.get(str, "target")
    if target is not None and not _GPT_CLASSES.fullmatch(target):
        kind = "a speech model" if re.search(r"\.(asr|tts|audio)\.", target) else "not a GPT model"
        raise CheckpointError(
            f"target={target[:200]} is {kind}: megarun runs GPT-style text models"
        )
    if target is None and settings.peek("sample_rate"):
        raise settings.unsupported("sample_rate", "marks a speech model, which megarun cannot run")


def _apply_layer_spec(settings: SavedSettings) -> None:
    settings.refuse("drop_layers")
    settings.refuse("name", harmless=[*_USUAL_LAYERS, "megatron_gemma2", _FALCON])
    if settings.peek("name") == _FALCON:
        _apply_falcon_layer(settings)
    # The converter adds the name, so a training config has only the layer's settings.
    is_unnamed_gemma2 = not settings.peek("name") and settings.peek("query_pre_attn_scalar")
    if settings.peek("name") == "megatron_gemma2" or is_unnamed_gemma2:
        settings.overrule_saved(SettingsSource("the Gemma 2 layer", gemma2_settings(settings)))
    else:
        settings.refuse("query_pre_attn_scalar", "attn_logit_softcapping")


def _apply_falcon_layer(settings: SavedSettings) -> None:
    has_two_norms = settings.get(bool, "new_decoder_architecture")
    if settings.get(bool, "parallel_attention") or has_two_norms:
        if settings.peek("bias") is not False:
            raise settings.unsupported(
                "name", "is not supported with biases, some of which it drops"
            )
        values = {"parallel_sublayers": True, "shares_input_norm": not has_two_norms}
        settings.overrule_saved(SettingsSource("the Falcon layer", values))


def _apply_precore_rules(settings: SavedSettings) -> None:
    settings.refuse("headscale")
    if settings.peek("position_embedding_type") == "alibi":
        # NeMo adds the bias while the scores are still divided by the layer's number.
        grows = settings.get(bool, "apply_query_key_layer_scaling", default=True)
        values = {"has_alibi": True, "alibi_grows_with_layer": grows}
        settings.overrule_saved(SettingsSource("ALiBi", values))
    activation = settings.get(str, "activation", default="gelu")
    is_gelu = _ACTIVATIONS[activation] == "gelu"
    if not is_gelu:
        settings.refuse("onnx_safe")
    is_fused = settings.get(bool, "bias_activation_fusion") and settings.peek("bias") is not False
    if is_fused and not is_gelu and activation not in ("reglu", "swiglu"):
        raise settings.unsupported(
            "activation",
            "is not supported with bias_activation_fusion, under which NeMo applied no activation",
        )
    if not settings.get(bool, "normalize_attention_scores", default=True):
        if settings.get(bool, "apply_query_key_layer_scaling", default=True):
            raise settings.unsupported(
                "normalize_attention_scores", "is not supported with apply_query_key_layer_scaling"
            )
        settings.overrule_saved(
            SettingsSource("normalize_attention_scores", {"softmax_scale": 1.0})
        )


def read_packed(path: Path, overrides: Overrides, archive: Blob | None = None) -> Checkpoint:
    """`archive` is for one that is not at `path` yet."""
    folder = open_packed(path, archive)
    if CONFIG not in folder:
        hint = "; extract this NeMo 2 save first" if "context" in folder else ""
        raise CheckpointError(f"{path} has no {CONFIG}{hint}")
    saved = SettingsSource(CONFIG, folder.blob(CONFIG).read_settings())
    settings = read_settings([saved], overrides.settings)
    weights = folder / SHARDED if SHARDED in folder else read_rank_files(folder, PER_RANK)
    tokenizer = partial(nemo1_tokenizer, settings, path, folder, overrides.tokenizer)
    return _assemble(path, "NeMo 1", weights, settings, tokenizer)


def read_lightning(path: Path, overrides: Overrides) -> Checkpoint:
    weights: Folder | RankFiles
    if path.is_dir():
        weights = DiskFolder(path)
        common = read_torch_save(weights.blob("common.pt"))
    else:
        weights = read_rank_files(DiskFolder(path.parent), path.name)
        common = next(iter(weights.values()))
    run = path.parent.parent if path.parent.name == "checkpoints" else path.parent
    files = [folder / _HPARAMS for folder in (path.parent, run) if (folder / _HPARAMS).is_file()]
    saved = [SettingsSource(_HPARAMS, Blob.of_file(file).read_settings()) for file in files[:1]]
    # What a short or empty hparams.yaml lacks must not be left to the defaults.
    with parsing(path):
        saved.append(SettingsSource(_PICKLED, dict(from_omegaconf(common.get(_PICKLED, {})))))
    settings = read_settings(saved, overrides.settings)
    tokenizer = partial(nemo1_tokenizer, settings, path.parent, None, overrides.tokenizer)
    return _assemble(path, "NeMo 1 Lightning", weights, settings, tokenizer)


def _assemble(
    path: Path,
    writer: str,
    weights: Folder | RankFiles,
    settings: SavedSettings,
    find_tokenizer: Callable[[int], Tokenizer],
) -> Checkpoint:
    def finish(model: SavedModel, backend: str) -> Checkpoint:
        tokenizer = find_tokenizer(model.num_embedding_rows)
        add_chat_layout(tokenizer, settings)
        return assemble(model, settings, tokenizer, path=path, format=f"{writer} {backend}")

    if isinstance(weights, Folder):
        model, backend = read_sharded(weights)
        refuse_nemo1_adapter(model.tensors)
        return finish(model, backend)

    states = {rank: state_dicts(file) for rank, file in weights.items()}
    version = 0 if settings.get(bool, "megatron_legacy") else 3
    try:
        return finish(from_ranks(states, settings, version), "torch")
    except CheckpointError as error:
        # A stale config may miscount the ranks, so it is believed only once the tensors fail.
        tp, pp = (
            settings.get(int, f"{kind}_model_parallel_size") or 1 for kind in ("tensor", "pipeline")
        )
        absent = ((t, p) for p in range(pp) for t in range(tp) if (t, p, 0) not in weights)
        if rank := next(absent, None):
            name = "tp_rank_{:02}_pp_rank_{:03}" if pp > 1 else "mp_rank_{:02}"
            raise IncompleteError(f"{path} lacks {name.format(*rank)}: {error}") from error
        raise
