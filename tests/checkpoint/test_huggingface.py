"""Hugging Face folders, against transformers."""

import json

import pytest
import torch
from hypothesis import given, settings, strategies
from safetensors.torch import load_file

import megarun
from megarun.checkpoint.loader import open_checkpoint
from support import twins
from support.twins import assert_matches, edit_tensors

pytestmark = pytest.mark.slow


def save(case, folder, **changes):
    model = twins.build(case)
    model.save_pretrained(folder)
    twins.edit_config(folder, lambda config: config | changes)
    return model


@pytest.mark.parametrize("case", twins.CASES)
def test_family_matches_transformers_with_new_and_old_configs(case, tmp_path, caplog):
    model = twins.build(case)
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_matches(tmp_path, model)
    new = open_checkpoint(tmp_path).config
    (tmp_path / "config.json").write_text(json.dumps(twins.settings_of(case)))
    assert open_checkpoint(tmp_path).config == new
    assert not [message for message in caplog.messages if "does not know" in message]


@pytest.mark.parametrize(
    "case",
    ["mixtral", "deepseek_v3", "deepseek_v4", "minimax_m2", "hy_v3", "ernie4_5_moe", "nemotron_h"],
)
def test_experts_saved_as_stacks(case, tmp_path):
    model = twins.build(case)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert any(
        name.endswith("experts.down_proj") for name in load_file(tmp_path / "model.safetensors")
    )
    assert_matches(tmp_path, model)


def test_pickled_weights_with_both_copies_of_a_tied_table(tmp_path):
    model = twins.build("llama-3")
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert_matches(tmp_path / "pytorch_model.bin", model)
    assert open_checkpoint(tmp_path).ignored == ["lm_head.weight"]


def test_a_tied_table_saved_as_the_output(tmp_path):
    model = save("llama-3", tmp_path)
    edit_tensors(tmp_path, lambda t: {"lm_head.weight": t.pop("model.embed_tokens.weight"), **t})
    assert_matches(tmp_path, model)


def test_an_incomplete_predictor_is_ignored(tmp_path):
    save("deepseek_v3", tmp_path)
    edit_tensors(tmp_path, lambda t: t | {"model.layers.3.enorm.weight": torch.ones(32)})
    assert open_checkpoint(tmp_path).ignored == ["model.layers.3.enorm.weight"]


def test_the_users_settings_beat_nested_ones(tmp_path):
    save("llama-linear", tmp_path)
    changed = twins.build(
        "llama-linear", rope_theta=77.0, rope_scaling={"type": "linear", "factor": 2.0}
    )
    assert_matches(tmp_path, changed, config={"rope_theta": 77, "factor": 2})


@pytest.mark.parametrize(
    "given",
    [{"rope_theta": 7.0}, {"compress_rope_theta": 9.0}, {"qk_rope_head_dim": 8}, {"factor": 2.0}],
    ids=str,
)
def test_the_users_settings_beat_both_of_deepseek_v4s_rotations(given, tmp_path):
    save("deepseek_v4", tmp_path)
    scaling = twins.settings_of("deepseek_v4")["rope_scaling"] | given
    changes = {"rope_scaling": scaling} if "factor" in given else given
    assert_matches(tmp_path, twins.build("deepseek_v4", **changes), config=given)


def test_an_absent_window_is_the_default_and_a_null_one_is_none(tmp_path):
    save("mistral", tmp_path, sliding_window=None)
    assert open_checkpoint(tmp_path).config.layers[0][0].window is None
    config = twins.settings_of("mistral")
    del config["sliding_window"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert open_checkpoint(tmp_path).config.layers[0][0].window == 4096


@pytest.mark.parametrize(
    ("case", "changes", "named"),
    [
        ("llama", {"model_type": "bert"}, "model_type='bert'"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ("llama", {"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ("llama", {"rope_parameters": {"full_attention": {}}}, "rope_parameters"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 0}}, "factor"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"hidden_act": "mish"}, "hidden_act='mish'"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"tie_word_embeddings": True}, "lm_head.weight differs"),
        ("llama", {"num_key_value_heads": 4}, "k_proj.weight has shape"),
        ("llama", {"vocab_size": 90}, "embed_tokens.weight has shape"),
        ("llama", {"num_hidden_layers": 2}, "unused: 'model.layers.2"),
        ("llama", {"num_hidden_layers": 4}, "missing: layers.3"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("qwen2", {"layer_types": ["linear_attention"] * 3}, "layer_types"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("mixtral", {"num_local_experts": 10**12}, "experts cannot be in"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha"),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv"),
        ("qwen3_next", {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate"),
        ("nemotron_h", {"time_step_limit": [0, 0.1]}, "time_step_limit"),
        ("nemotron_h", {"layers_block_type": ["kda"] * 5}, "layers_block_type"),
        ("falcon-two-norms", {"parallel_attn": False}, "parallel_attn"),
    ],
)
def test_other_maths_is_refused_by_name(case, changes, named, tmp_path):
    save(case, tmp_path, **changes)
    with pytest.raises(megarun.MegarunError, match=named):
        open_checkpoint(tmp_path)


def test_a_missing_shard_is_named(tmp_path):
    twins.build("llama").save_pretrained(tmp_path, max_shard_size="40KB")
    shard = max(tmp_path.glob("*.safetensors"))
    shard.unlink()
    with pytest.raises(megarun.MegarunError, match=f"{shard.name} is missing"):
        open_checkpoint(tmp_path)


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    cases = ("gpt2", "llama-3", "gemma2", "qwen2_moe", "deepseek_v3", "gemma3_text", "bloom")
    cases += ("gpt_oss", "llama4_text", "qwen3_next", "nemotron_h", "falcon", "minimax_m2")
    cases += ("deepseek_v4", "qwen4_exp_text", "phi3-longrope")
    folders = [tmp_path_factory.mktemp(case) for case in cases]
    for case, folder in zip(cases, folders, strict=True):
        save(case, folder)
    return folders


def assert_whole_or_refused(folder, **options):
    try:
        checkpoint = open_checkpoint(folder, **options)
    except megarun.MegarunError as error:
        assert 0 < len(str(error)) < 1000
        return
    assert all(weight.read().shape == weight.shape for weight in checkpoint.weights.values())
    for sublayer in checkpoint.config.sublayers():
        assert all(rotary.frequencies().isfinite().all() for rotary in sublayer.rotaries())


@settings(max_examples=400)
@given(data=strategies.data())
def test_any_value_of_any_setting_opens_or_is_refused(saves, data):
    folder = data.draw(strategies.sampled_from(saves))
    config = json.loads((folder / "config.json").read_text())
    name = data.draw(strategies.sampled_from([*config, *config.get("rope_parameters", [])]))
    odd = [None, 0, 1, -1, 3, 0.5, 10**15, float("nan"), "x", True, [], [[1]], {"a": 1}]
    assert_whole_or_refused(folder, config={name: data.draw(strategies.sampled_from(odd))})


@given(data=strategies.data())
def test_a_damaged_header_opens_or_is_refused(saves, data):
    file = saves[0] / "model.safetensors"
    whole = file.read_bytes()
    at = data.draw(strategies.integers(0, int.from_bytes(whole[:8], "little")))
    byte = data.draw(strategies.sampled_from(b'09-.,]"\xff'))
    try:
        file.write_bytes(whole[:at] + bytes([byte]) + whole[at + 1 :])
        assert_whole_or_refused(saves[0])
    finally:
        file.write_bytes(whole)


def test_longrope_on_each_side_of_its_original_length(tmp_path):
    model, ids = twins.build("phi3-longrope"), twins.token_ids()
    model.save_pretrained(tmp_path)
    with megarun.load(tmp_path, dtype="float32") as llm:
        for length in 32, 33, 20:
            expected = twins.logits_in_transformers(model, ids[:length])
            torch.testing.assert_close(llm.logits(ids[:length]), expected, atol=2e-4, rtol=0)


def test_a_table_that_routes_to_no_expert_is_refused(tmp_path):
    model = twins.build("deepseek_v4")
    model.model.layers[0].mlp.gate.tid2eid[5, 1] = 6
    model.save_pretrained(tmp_path)
    with pytest.raises(megarun.MegarunError, match="experts outside the 6"):
        megarun.load(tmp_path)


def test_ngrams_that_hash_past_their_table_are_refused(tmp_path):
    def shift(tensors):
        return {name: it + 10**6 if "heads_offsets" in name else it for name, it in tensors.items()}

    save("qwen4_exp_text", tmp_path)
    edit_tensors(tmp_path, shift)
    with pytest.raises(megarun.CheckpointError, match="outside the table"):
        megarun.load(tmp_path)
