"""Multimodal releases, families whose code is not in transformers, and predictors."""

import re
from copy import deepcopy

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import modeling_layers
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

import megarun
from megarun.checkpoint.loader import open_checkpoint
from megarun.jobs.export import export_checkpoint
from megarun.jobs.verify import compare_checkpoints
from megarun.model.decoder import Decoder, MtpLayer
from megarun.model.weights import Weights
from megarun.ops.cpu.backend import CpuOps
from support import twins
from support.forward import whole_pass

pytestmark = pytest.mark.slow

_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_VISION |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 8}
_QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}
_QWEN_VISION |= {"out_hidden_size": 32}
_THREE_AXES = {"rope_scaling": {"rope_type": "default", "mrope_section": [2, 1, 1]}, "head_dim": 8}


@pytest.mark.parametrize(
    ("release", "case", "text", "vision"),
    [
        ("gemma3", "gemma3_text", {}, _VISION),
        ("gemma4", "gemma4_text", {}, None),
        ("llama4", "llama4_text", {}, _VISION | {"vision_output_dim": 16}),
        ("mistral3", "ministral3", {"model_type": "ministral3"}, _VISION),
        ("qwen2_5_vl", "qwen2", _THREE_AXES, _QWEN_VISION),
        ("qwen3_vl", "qwen3", _THREE_AXES, _QWEN_VISION),
        ("qwen3_vl_moe", "qwen3_moe", _THREE_AXES | {"use_sliding_window": False}, _QWEN_VISION),
        ("qwen3_5", "qwen3_5_text", {}, _QWEN_VISION),
        ("qwen3_5_moe", "qwen3_5_moe_text", {}, _QWEN_VISION),
        ("qwen4", "qwen4_text", {}, _QWEN_VISION),
        ("qwen4_moe", "qwen4_moe_text", {}, _QWEN_VISION),
        ("qwen4_exp", "qwen4_exp_text", {}, _QWEN_VISION),
        ("qwen4_exp", "qwen4_exp_text", {"ple_layer_ids": []}, _QWEN_VISION),
    ],
)
def test_the_language_model_of_a_release(release, case, text, vision, tmp_path, caplog):
    own = {name: value for name, value in twins.settings_of(case).items() if name != "model_type"}
    config = transformers.AutoConfig.for_model(
        release, text_config=own | text, vision_config=vision
    )
    model = twins.randomized(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(tmp_path)
    twins.assert_matches(tmp_path, model)
    assert "Only its language model runs" in caplog.text
    assert "does not know" not in caplog.text
    whole = open_checkpoint(tmp_path).config
    own.pop("norm_topk_prob", None)  # Qwen3-VL always renormalises, and does not save this
    twins.edit_config(tmp_path, lambda saved: saved | {"text_config": own | text})
    assert open_checkpoint(tmp_path).config == whole


@pytest.mark.parametrize(
    ("model_type", "case"),
    [("kimi_k2", "deepseek_v3"), ("bailing_moe_v2", "sarvam_moe"), ("bailing_moe", "sarvam_moe")],
)
def test_a_family_with_the_maths_and_names_of_another(model_type, case, tmp_path):
    model = twins.build(case)
    model.save_pretrained(tmp_path)
    twins.edit_config(
        tmp_path, lambda config: config | twins.settings_of(case) | {"model_type": model_type}
    )
    twins.assert_matches(tmp_path, model)


def test_step_3p7_in_its_new_config_and_its_old(tmp_path):
    kinds = ["full_attention", "sliding_attention", "sliding_attention"]
    text = twins.settings_of("llama-linear") | {
        "model_type": "step3p5",
        "head_dim": 16,
        "layer_types": kinds,
        "sliding_window": 9,
        "attention_other_setting": {"num_attention_heads": 6},
        "rope_theta": [5e4, 100.0, 100.0],
        "partial_rotary_factors": [0.5, 1.0, 1.0],
        "rope_scaling": {"rope_type": "linear", "factor": 2.0},
        "moe_layers_enum": "1,2",
        "moe_num_experts": 6,
        "moe_top_k": 2,
        "moe_intermediate_size": 16,
        "share_expert_dim": 24,
        "moe_router_scaling_factor": 3.0,
        "swiglu_limits": [0.0, 0.7, 1.0],
        "swiglu_limits_shared": [0.5, 0.0, 0.8],
    }
    vision = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        "step3p7", text_config=deepcopy(text), vision_config=vision | {"image_size": 56}
    )
    model = twins.randomized(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(tmp_path)
    twins.assert_matches(tmp_path, model)
    twins.edit_config(tmp_path, lambda _: text)
    twins.assert_matches(tmp_path, model)


def test_muse_spark(tmp_path):
    text = twins.settings_of("llama-linear") | {
        "model_type": "muse_spark_text",
        "rope_scaling": None,
    }
    text |= {"head_dim": 16, "sliding_window": 9, "mlp_layer_types": ["dense", "sparse", "sparse"]}
    text |= {"num_local_experts": 6, "num_experts_per_tok": 2, "qk_scale_factor": 1.8}
    text |= {"moe_hidden_size": 24, "moe_intermediate_size": 16, "output_multiplier": 0.7}
    config = transformers.AutoConfig.for_model(
        "muse_spark",
        text_config=text,
        out_hidden_size=32,
        projector_hidden_size=8,
        vision_config={
            **dict.fromkeys(("hidden_size", "intermediate_size"), 8),
            **dict.fromkeys(("num_hidden_layers", "num_attention_heads"), 1),
            **dict.fromkeys(("patch_size", "pos_emb_height", "pos_emb_width"), 4),
        },
        audio_config={"hidden_sizes": [4] * 4, "depths": [1] * 4, "out_hidden_size": 32},
    )
    model = twins.randomized(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(tmp_path)
    twins.assert_matches(tmp_path, model)


def test_kimi_k25_and_its_own_names_in_a_fine_tune_and_an_update(tmp_path):
    model, text = twins.build("deepseek_v3"), twins.settings_of("deepseek_v3")
    model.save_pretrained(tmp_path)
    towers = {"vision_tower.a.weight": torch.ones(2), "mm_projector.b.weight": torch.ones(2)}
    twins.edit_tensors(
        tmp_path, lambda saved: towers | {f"language_model.{n}": t for n, t in saved.items()}
    )
    twins.assert_matches(tmp_path, model)
    release = {"model_type": "kimi_k25", "text_config": text | {"model_type": "kimi_k2"}}
    twins.edit_config(tmp_path, lambda _: release)
    twins.assert_matches(tmp_path, model)

    for weight in model.state_dict().values():
        weight *= 0.5
    state = {n.replace("model.", "model.language_model."): t for n, t in model.state_dict().items()}
    ids = twins.token_ids()
    with megarun.load(tmp_path, dtype="float32") as llm:
        llm.update(state | towers)
        expected = twins.logits_in_transformers(model, ids)
        torch.testing.assert_close(llm.logits(ids), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("alibi", [False, True])
def test_baichuan_is_llama_with_a_normed_head_and_perhaps_bloom_s_positions(alibi, tmp_path):
    model = twins.build("llama-linear", rope_scaling=None, num_key_value_heads=4)
    model.save_pretrained(tmp_path)

    def packed(tensors):
        for name in [name for name in tensors if "q_proj" in name]:
            parts = [tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
            tensors[name.replace("q_proj", "W_pack")] = torch.cat(parts)
        return tensors

    twins.edit_tensors(tmp_path, packed)
    twins.edit_config(tmp_path, lambda config: config | {"model_type": "baichuan"})
    with pytest.raises(megarun.MegarunError, match="--set alibi="):
        open_checkpoint(tmp_path)
    model.lm_head.weight.data = torch.nn.functional.normalize(model.lm_head.weight.data)
    if alibi:
        model.model.rotary_emb.inv_freq.zero_()
        count = twins.NUM_TOKENS
        mask = build_alibi_tensor(torch.ones(1, count), 4, torch.float32)[None]
        mask = mask + torch.full((count, count), -torch.inf).triu(1)
        model.register_forward_pre_hook(
            lambda _, args, kwargs: (args, {"attention_mask": mask}), with_kwargs=True
        )
    twins.assert_matches(tmp_path, model, config={"alibi": alibi, "norm_head": True})


# Where the releases keep the predictor's layer, then its enorm, hnorm, eh_proj and post_norm.
_PAST_THE_LAST = ("enorm", "hnorm", "eh_proj", "shared_head.norm")
_QWEN = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
_MIMO = ("token_layernorm", "hidden_layernorm", "input_proj", "final_layernorm")
_PREDICTORS = {
    "deepseek_v3": ("model.layers.3", [f"model.layers.3.{name}" for name in _PAST_THE_LAST]),
    "glm4_moe": ("model.layers.3", [f"model.layers.3.{name}" for name in _PAST_THE_LAST]),
    "qwen3_next": ("mtp.layers.0", [f"mtp.{name}" for name in _QWEN]),
    "qwen2-yarn": ("model.mtp_layers.0", [f"model.mtp_layers.0.{name}" for name in _MIMO]),
}


@torch.no_grad()
def write_with_predictor(case, folder):
    """Its layer is a copy of the model's last. Gives its logits by transformers' `MtpLayer`."""
    model, (prefix, names) = twins.build(case), _PREDICTORS[case]
    body, is_mimo = model.model, "mtp_layers" in prefix
    model.save_pretrained(folder)
    model.config.mtp_hidden_states_first = is_mimo
    ahead = twins.randomized(
        modeling_layers.MtpLayer(model.config, type(body.layers[2]), type(body.norm), 2)
    )
    ahead.mtp_block = body.layers[2]
    modules = zip(names, (ahead.enorm, ahead.hnorm, ahead.eh_proj, ahead.post_norm), strict=True)
    more = {f"{name}.weight": module.weight for name, module in modules}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if name.startswith("model.layers.2."):
            more[name.replace("model.layers.2", prefix)] = tensor.clone()
    twins.edit_tensors(folder, lambda tensors: tensors | more)
    if is_mimo:
        twins.edit_config(folder, lambda config: config | {"model_type": "mimo"})

    ids = twins.token_ids()[None]
    hidden, embedded = body(ids[:, :-1]).last_hidden_state, body.embed_tokens(ids[:, 1:])
    positions = torch.arange(hidden.shape[1])[None]
    mask = torch.full((hidden.shape[1],) * 2, -torch.inf).triu(1)[None, None]
    rotations = body.rotary_emb(hidden, positions)
    return model.lm_head(ahead(embedded, hidden, rotations, mask, positions, None))[0]


def predict(checkpoint):
    tensors, ops = {**checkpoint.weights, **checkpoint.mtp_weights}, CpuOps()
    weights = Weights(checkpoint.config, tensors, ops, torch.float32)
    decoder, ids = Decoder(checkpoint.config, weights), twins.token_ids().int()
    mtp_layer, positions = MtpLayer(weights, 0, decoder), torch.arange(len(ids) - 1).int()
    own, ahead = (whole_pass(ops, it.stack, len(positions)) for it in (decoder, mtp_layer))
    hidden = mtp_layer(decoder(ids[:-1], own), ids[1:], ahead)
    return decoder.logits(hidden, positions)


def test_a_hybrids_predictor_has_the_names_that_bridge_gives_it(tmp_path):
    twins.build("nemotron_h").save_pretrained(tmp_path / "in")

    def with_predictor(tensors):
        norms = ("0.enorm", "0.hnorm", "1.final_layernorm")
        more = {f"mtp.layers.{name}.weight": torch.rand(32) for name in norms}
        more["mtp.layers.0.eh_proj.weight"] = torch.rand(32, 64)
        for name, tensor in tensors.items():
            for place, copied in enumerate(("backbone.layers.2.", "backbone.layers.1.")):
                if name.startswith(copied):
                    more[name.replace(copied, f"mtp.layers.{place}.")] = tensor.clone()
        return tensors | more

    twins.edit_tensors(tmp_path / "in", with_predictor)
    checkpoint = open_checkpoint(tmp_path / "in")
    assert checkpoint.config.mtp_layers == (checkpoint.config.layers[2:0:-1],)
    export_checkpoint(checkpoint, tmp_path / "out")
    saved, exported = (load_file(tmp_path / name / "model.safetensors") for name in ("in", "out"))
    torch.testing.assert_close(exported, saved, atol=0, rtol=0)


@pytest.mark.parametrize("case", _PREDICTORS)
def test_a_predictor_is_read_and_exported(case, tmp_path):
    expected = write_with_predictor(case, tmp_path / "in")
    checkpoint = open_checkpoint(tmp_path / "in")
    assert not checkpoint.ignored
    torch.testing.assert_close(predict(checkpoint), expected, atol=2e-4, rtol=0)
    export_checkpoint(checkpoint, tmp_path / "out")
    exported = open_checkpoint(tmp_path / "out")
    torch.testing.assert_close(predict(exported), expected, atol=2e-4, rtol=0)
    assert compare_checkpoints(checkpoint, exported).is_same

    twins.edit_tensors(
        tmp_path / "out",
        lambda saved: {
            n: t * 2 if re.search(r"eh_proj|mtp\.fc", n) else t for n, t in saved.items()
        },
    )
    report = compare_checkpoints(checkpoint, open_checkpoint(tmp_path / "out"))
    assert [gap.name for gap in report.tensors] == ["mtp_layers.0.join.weight"]
