"""Megatron saves with one known fault each, which the message has to name."""

import os
import re
import shutil

import pytest
import torch

import megarun
from megarun.checkpoint.loader import open_checkpoint
from support import saves
from support.commands import run_megarun
from support.fixtures import BRIDGE, DEEPSEEK, GPT3, LLAMA3, MIXTRAL, NEMOTRON, PRECORE, QWEN2, ZARR

TRACKER = "latest_checkpointed_iteration.txt"
SHARDS = [
    (LLAMA3, "__2_0.distcp"),
    (LLAMA3, ".metadata"),
    (LLAMA3, "metadata.json"),
    (LLAMA3, "common.pt"),
    (BRIDGE, "run_config.yaml"),
    (ZARR, "decoder.layers.mlp.linear_fc2.weight/2.0.1"),
    (ZARR, "output_layer.weight/.zarray"),
    (QWEN2, "mp_rank_01_001/model_optim_rng.pt"),
]


def assert_refused(path, named, **options):
    with pytest.raises(megarun.MegarunError, match=named) as caught:
        open_checkpoint(path, **options)
    assert len(str(caught.value)) < 700


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("damage", [cut_short, os.unlink, lambda path: path.write_bytes(b"")])
@pytest.mark.parametrize(("fixture", "file"), SHARDS)
def test_an_unfinished_iteration_is_refused_or_skipped(fixture, file, damage, tmp_path, caplog):
    run = saves.copy_run(fixture, tmp_path)
    whole = saves.iteration_of(run)
    damage(shutil.copytree(whole, run / "iter_0000020") / file)
    (run / TRACKER).write_text("20")
    assert_refused(run / "iter_0000020", re.escape(file.split("/")[0]))
    assert_refused(run, "names iter_0000020")
    (run / TRACKER).unlink()
    assert open_checkpoint(run).path == whole
    assert "Skipped iter_0000020" in caplog.text


def test_a_run_config_cut_between_lines_does_not_fall_back_on_defaults(tmp_path):
    run = saves.copy_run(BRIDGE, tmp_path)
    path = saves.iteration_of(run) / "run_config.yaml"
    path.write_text(path.read_text().partition("  share_embeddings_and_output_weights")[0])
    assert_refused(run, "run_config.yaml is cut short")


@pytest.mark.parametrize(
    ("fixture", "folders"),
    [(QWEN2, "mp_rank_01_001"), (QWEN2, "mp_rank_01_*"), (MIXTRAL, "mp_rank_00_001")],
)
def test_missing_ranks_are_named(fixture, folders, tmp_path):
    run = saves.copy_run(fixture, tmp_path)
    for folder in list(run.glob(f"*/{folders}")):
        shutil.rmtree(folder)
    assert_refused(run, f"lacks {folders.rstrip('*')}")


def test_ranks_from_two_iterations(tmp_path):
    run = saves.copy_run(QWEN2, tmp_path)
    path = saves.state_files(run)[1]
    torch.save(saves.load_state(path) | {"iteration": 20}, path)
    assert_refused(run, "different iterations")


def test_an_iteration_newer_than_the_tracker_is_not_used(tmp_path, caplog):
    run = saves.copy_run(LLAMA3, tmp_path)
    (run / "iter_0000020").mkdir()
    assert open_checkpoint(run).path.name == "iter_0000010"
    assert "Skipped iter_0000020" in caplog.text
    assert_refused(run / "iter_0000020", "has no metadata.json")


@pytest.mark.parametrize("text", [b"10\r\n", b"\xef\xbb\xbf10", b" 0000010 ", b"", None])
def test_a_tracker_that_is_typed_or_lost(text, tmp_path):
    run = saves.copy_run(LLAMA3, tmp_path)
    (run / TRACKER).unlink() if text is None else (run / TRACKER).write_bytes(text)
    assert open_checkpoint(run).path.name == "iter_0000010"


def test_a_tracker_that_names_nothing(tmp_path):
    run = saves.copy_run(LLAMA3, tmp_path)
    (run / TRACKER).write_text("../elsewhere")
    assert_refused(run, "neither a number nor 'release'")


FC2 = "decoder.layers.1.mlp.linear_fc2.weight"


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda model: model.pop(FC2), f"missing: {FC2}"),
        (lambda model: model.update(gain=torch.ones(3)), "unused: gain"),
        (
            lambda model: saves.rename(model, "0.mlp.linear_fc1.layer_norm", "0.mlp.ln"),
            "missing: decoder.layers.0.pre_mlp_layernorm.*unused: decoder.layers.0.mlp.ln_weight",
        ),
        (lambda model: model.update({FC2: model[FC2].char()}), f"{FC2} is torch.int8"),
        (lambda model: model.update({FC2: model[FC2][1:]}), f"{FC2} has shape"),
        (lambda model: model.update({FC2: "text"}), f"{FC2} is not a plain tensor"),
        (
            lambda model: model.update({FC2: torch.ones(1).expand(10**6, 10**6)}),
            "needs 4000000000000",
        ),
        (lambda model: model.update({"lm_head.dense.weight": torch.ones(1)}), "BERT"),
    ],
)
def test_tensors_are_held_to_the_settings(edit, named, tmp_path):
    def edit_first_stage(state):
        if "embedding.word_embeddings.weight" in state["model"]:
            edit(state["model"])

    run = saves.copy_run(QWEN2, tmp_path)
    saves.edit_states(run, edit_first_stage)
    assert_refused(run, named)


def test_a_tensor_that_one_rank_lacks(tmp_path):
    run = saves.copy_run(QWEN2, tmp_path)
    path = saves.state_files(run)[2]
    state = saves.load_state(path)
    del state["model"][FC2]
    torch.save(state, path)
    assert_refused(run, f"missing at tp 1, pp 0.*{FC2}")


@pytest.mark.parametrize(
    ("fixture", "changes", "named"),
    [
        (LLAMA3, {"num_layers": 5}, "num_layers is 5, but the tensors hold 4"),
        (LLAMA3, {"hidden_size": 32}, "word_embeddings.weight has shape"),
        (LLAMA3, {"num_query_groups": 4}, "linear_qkv.weight has shape"),
        (LLAMA3, {"num_query_groups": 3}, "4 heads do not divide into 3"),
        (LLAMA3, {"swiglu": False}, "linear_fc1.weight has shape"),
        (LLAMA3, {"normalization": "LayerNorm"}, "missing: .*bias"),
        (LLAMA3, {"qk_layernorm": True}, "missing: .*q_layernorm"),
        (LLAMA3, {"untie_embeddings_and_output_weights": False}, "output_layer.weight is unused"),
        (LLAMA3, {"hidden_size": "wide"}, "hidden_size in --set should be of type int"),
        (LLAMA3, {"rotary_bass": 1}, "did you mean rotary_base"),
        (GPT3, {"untie_embeddings_and_output_weights": True}, "missing: output_layer.weight"),
        (GPT3, {"position_embedding_type": "rope"}, "unused: embedding.position_embeddings"),
        (NEMOTRON, {"normalization": "RMSNorm"}, "unused: .*bias"),
        (MIXTRAL, {"num_experts": 8}, "missing: .*experts.4"),
        (MIXTRAL, {"moe_router_topk": 5}, "cannot choose 5 of 4 experts"),
        (DEEPSEEK, {"kv_lora_rank": 8}, "has shape"),
    ],
)
def test_settings_that_contradict_the_tensors(fixture, changes, named):
    assert_refused(fixture.path, named, config=changes)


SWITCHES = """add_output_layer_bias add_rmsnorm_offset attention_output_gate
    geglu gelu_tanh input_embeds_norm is_hybrid_model moe_shortcut_connection
    norm_topk_prob post_norm qk_l2_norm use_alibi_mask use_glm_rope use_mup"""
NUMBERS = """activation_func_tanh_clamp_scale attn_logit_softcapping
    embedding_multiplier_scale final_logit_softcapping glu_linear_offset
    moe_mlp_glu_interleave_size moe_num_hash_layers output_logit_softcapping output_multiplier_scale
    qk_nope_head_dim scale_depth scale_emb shared_moe_ffn_hidden_size sliding_window"""
REFUSED = {
    **dict.fromkeys(SWITCHES.split(), True),
    **dict.fromkeys(NUMBERS.split(), 4),
    "experimental_attention_variant": "dsa",
    "heterogeneous_layers_config_path": "blocks.json",
    "hybrid_layer_pattern": "M*D",
    "hybrid_override_pattern": "M*+",
    "moe_router_score_function": "sparsemax",
    "position_embedding_type": "mrope",
    "rope_scaling_type": "longrope",
    "softmax_type": "off-by-one",
    "spec": ["my.specs", "layer"],
    "window_size": (4, 4),
}


@pytest.mark.parametrize("name", REFUSED)
def test_other_maths_is_refused_by_name(name, tmp_path):
    run = saves.copy_run(DEEPSEEK, tmp_path)
    saves.edit_args(run, **{name: REFUSED[name]})
    assert_refused(run, f"{name}=.* in args")


def test_a_residual_from_the_norm_only_had_effect_before_the_core():
    config = {"apply_residual_connection_post_layernorm": True}
    with megarun.load(PRECORE.path, config=config) as llm:
        assert llm.checkpoint.config.residual_from_norm
    saves.assert_gives_logits(QWEN2.path, QWEN2, config=config)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("ModelProvider\n", "OtherProvider\n", "model._target_=.*OtherProvider"),
        ("peft: null", "peft: {dim: 8}", "peft"),
        ("default_layer_spec", "my_layer_spec", "transformer_layer_spec=my_layer_spec"),
        ("functional.silu", "functional.mish", "activation_func"),
    ],
)
def test_a_run_config_with_other_maths(old, new, named, tmp_path):
    run = saves.copy_run(BRIDGE, tmp_path)
    path = saves.iteration_of(run) / "run_config.yaml"
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    assert_refused(run, named)


def test_a_quantised_save(tmp_path):
    run = saves.copy_run(LLAMA3, tmp_path)
    (saves.iteration_of(run) / "modelopt_state").mkdir()
    assert_refused(run, "modelopt_state")


def test_metadata_cannot_lead_out_of_the_save(tmp_path):
    iteration = saves.iteration_of(saves.copy_run(LLAMA3, tmp_path))
    (iteration / "__2_0.distcp").rename(iteration.parent / "_0.distcp")
    metadata = iteration / ".metadata"
    metadata.write_bytes(metadata.read_bytes().replace(b"__2_0.distcp", b"../_0.distcp"))
    assert_refused(iteration, "outside it")


def test_a_git_lfs_pointer(tmp_path):
    run = saves.copy_run(MIXTRAL, tmp_path)
    saves.state_files(run)[0].write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0")
    assert_refused(run, "git lfs pull")


def test_without_its_tokenizer_a_save_takes_ids_and_says_where_it_looked(tmp_path):
    run = shutil.copytree(PRECORE.path, tmp_path / "moved" / "run")
    with megarun.load(run, config={"vocab_size": 512}) as llm:
        assert len(llm.generate([5, 6], max_tokens=2)[0].token_ids) == 2
        with pytest.raises(megarun.MegarunError, match="moved/tokenizer/vocab.json.*--tokenizer"):
            llm.generate("text")
    saves.assert_gives_logits(run, PRECORE, tokenizer=PRECORE.folder / "tokenizer")


@pytest.mark.parametrize("command", ["generate", "inspect", "export", "verify"])
def test_commands_print_the_cause_and_exit_2(command, tmp_path):
    run = saves.copy_run(LLAMA3, tmp_path)
    cut_short(saves.iteration_of(run) / "__1_0.distcp")
    rest = {"generate": ["Hi"], "export": [tmp_path / "out"], "verify": [LLAMA3.path]}
    result = run_megarun(command, run, *rest.get(command, []))
    assert (result.status, "__1_0.distcp is cut short" in result.stderr) == (2, True)


def test_a_vocab_size_that_the_tokenizer_overrules_is_reported():
    run = run_megarun("inspect", LLAMA3.path, "--set", "vocab_size=400")
    assert "No effect: vocab_size in --set. The tokenizer has 420 tokens." in run.stderr
