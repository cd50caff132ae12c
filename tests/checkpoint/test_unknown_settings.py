"""Each saved setting is read, known to leave the maths alone, or named."""

import json
import shutil

import pytest
import torch
import yaml

import megarun
from megarun.checkpoint.loader import open_checkpoint
from support import twins
from support.commands import run_megarun
from support.fixtures import BRIDGE, DEEPSEEK, LLAMA3, MIXTRAL, Fixture
from support.saves import assert_gives_logits, copy_run, edit_args, edit_states, iteration_of

QWEN3_V08 = Fixture("bridge-qwen3-v08")
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def edit_yaml(path, edit):
    values = yaml.safe_load(path.read_text())
    edit(values)
    path.write_text(yaml.safe_dump(values, sort_keys=False))


def edit_model(run, edit):
    edit_yaml(iteration_of(run) / "run_config.yaml", lambda values: edit(values["model"]))


def in_args(folder, **values):
    edit_args(run := copy_run(LLAMA3, folder), **values)
    return run


def in_run_config(folder, **values):
    edit_model(
        run := copy_run(QWEN3_V08, folder), lambda model: model["transformer"].update(values)
    )
    return run


def in_config_json(folder, **values):
    copy = shutil.copytree(QWEN3_V08.folder / "hf", folder / "hf")
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | values))
    return copy


def in_nemo2(folder, **values):
    run = copy_run(Fixture("nemo2-llama32-tp2"), folder)
    edit_yaml(run / "context/model.yaml", lambda saved: saved["config"].update(values))
    return run


def in_nemo1(folder, **values):
    shutil.unpack_archive(Fixture("nemo1-gpt2b-tp2pp2").path, folder, "tar")
    edit_yaml(folder / "model_config.yaml", lambda saved: saved.update(values))
    return folder


@pytest.mark.parametrize("place", [in_args, in_run_config, in_config_json, in_nemo2, in_nemo1])
def test_a_setting_that_nobody_knows_is_named_once_and_in_inspect(place, tmp_path):
    run = run_megarun("inspect", place(tmp_path, attention_wobble_scale=0.25, unset=None), "--json")
    (refusal,) = json.loads(run.stdout)["refusals"]
    assert "attention_wobble_scale=0.25" in refusal
    assert json.loads(run.stdout)["unknown_settings"] == {"attention_wobble_scale": 0.25}


def test_the_refusal_names_only_what_is_on(tmp_path):
    run = in_args(tmp_path, **{f"flag_{i}": False for i in range(300)}, wobble=True)
    with pytest.raises(megarun.CheckpointError, match=r"know them: wobble=True\."):
        open_checkpoint(run)


def test_a_setting_that_is_harmless_at_one_value_is_named_at_another(tmp_path):
    run = in_args(tmp_path, task_type="seq_cls", train_type="full")
    with pytest.raises(megarun.CheckpointError, match="them: task_type='seq_cls'\\."):
        open_checkpoint(run)


def test_an_unknown_rotary_parameter_is_named(tmp_path):
    folder = in_config_json(tmp_path, rope_parameters={"rope_theta": 1e4, "wobble": 2})
    with pytest.raises(megarun.CheckpointError, match="rope_parameters.wobble=2"):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("name", "assumed"), [("rotary_base", 1e4), ("layernorm_epsilon", 1e-5), ("window_size", None)]
)
def test_an_absent_setting_is_refused_until_it_is_given(name, assumed, tmp_path):
    edit_model(run := copy_run(BRIDGE, tmp_path), lambda model: model.pop(name))
    with pytest.raises(megarun.CheckpointError, match=f"--set {name}={json.dumps(assumed)}"):
        open_checkpoint(run)
    assert not open_checkpoint(run, config={name: assumed}).settings.assumed


def test_the_rotary_scaling_that_ms_swift_writes(tmp_path, caplog):
    run = in_args(tmp_path, use_rope_scaling=False, rope_scaling=LLAMA3_ROPE)
    assert_gives_logits(run, LLAMA3)
    assert not caplog.messages


def test_the_yarn_that_ms_swift_writes_for_latent_attention(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0}
    yarn["original_max_position_embeddings"] = 4096
    edit_args(run := copy_run(DEEPSEEK, tmp_path), rotary_scaling_factor=1.0, rope_scaling=yarn)
    assert_gives_logits(run, DEEPSEEK)


def test_dropping_tokens_is_named(tmp_path, caplog):
    edit_args(run := copy_run(MIXTRAL, tmp_path), moe_expert_capacity_factor=1.25)
    assert_gives_logits(run, MIXTRAL)
    assert "moe_expert_capacity_factor=1.25" in caplog.text


@pytest.mark.parametrize(
    ("change", "remedy"),
    [
        ({"_target_": "my.WobblyProvider"}, {"_target_": "GPTModelProvider"}),
        ({"transformer_layer_spec": {"_target_": "my.Wobbly"}}, {"transformer_layer_spec": None}),
    ],
)
def test_unknown_code_is_refused_until_the_user_vouches_for_it(change, remedy, tmp_path):
    edit_model(run := copy_run(QWEN3_V08, tmp_path), lambda model: model.update(change))
    with pytest.raises(megarun.CheckpointError, match=f"Wobbly.*--set {next(iter(remedy))}="):
        open_checkpoint(run)
    assert_gives_logits(run, QWEN3_V08, config=remedy)
    assert_gives_logits(run, QWEN3_V08, config=QWEN3_V08.folder / "hf/config.json")


@pytest.mark.parametrize(("fields", "windowed"), [({}, 1), ({"hf_model_revision": None}, 0)])
def test_bridge_moved_the_windows_of_gemma_2(fields, windowed, tmp_path):
    gemma = Fixture("nemo2-gemma2-tp2")
    run = copy_run(gemma, tmp_path)
    origins = open_checkpoint(run).settings.origins
    implied = ("window_attn", "post_norm", "apply_embedding", "tokenizer", "config")
    model = {name: value for name, (value, _) in origins.items() if not name.startswith(implied)}
    model |= {"_target_": "megatron.bridge.models.gemma.Gemma2ModelProvider", **fields}
    model |= {"rope_scaling": False, "seq_len_interpolation_factor": None, "no_rope_freq": None}
    iteration = (run / "weights").rename(tmp_path / "iter_0000000")
    torch.save({}, iteration / "common.pt")
    (iteration / "run_config.yaml").write_text(yaml.safe_dump({"model": model}))
    config = open_checkpoint(iteration).config
    has_window = [bool(layer.window) for layer, _ in config.layers]
    assert has_window == [index % 2 == windowed for index in range(config.num_layers)]
    if not windowed:
        kinds = twins.build("gemma2").config.layer_types
        assert has_window[:2] == [kind == "sliding_attention" for kind in kinds[:2]]


def test_an_export_names_the_layers_that_it_drops(tmp_path):
    def add_layer(state):
        state["model"]["mtp.layers.0.enorm.weight"] = torch.ones(4)

    edit_states(run := copy_run(MIXTRAL, tmp_path), add_layer)
    exported = run_megarun("export", run, tmp_path / "out")
    assert exported.status == 0
    assert "multi-token prediction layers: mtp.layers.0.enorm.weight" in exported.stderr
