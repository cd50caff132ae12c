"""Saves as Pai-Megatron-Patch, MindSpeed-LLM and converters write them, often with no args."""

import json
import shutil
import sys
from argparse import Namespace
from types import ModuleType

import pytest
import torch

import megarun
from megarun.checkpoint.loader import open_checkpoint
from megarun.checkpoint.saved_settings import SettingsSource
from support import saves
from support.commands import run_megarun
from support.fixtures import DEEPSEEK, LLAMA3, MIXTRAL, NEMOTRON, PRECORE, QWEN2, QWEN2_MOE
from support.saves import assert_gives_logits

pytestmark = pytest.mark.slow

_SIZES = {"hidden_size": 64, "num_attention_heads": 4, "max_position_embeddings": 128}
_GROUPED = {**_SIZES, "num_key_value_heads": 2, "rms_norm_eps": 1e-5}
# Each fixture's flags, as the config.json of the same model.
CONFIGS = {
    QWEN2: {
        **_GROUPED,
        "model_type": "qwen2",
        "num_hidden_layers": 4,
        "num_attention_heads": 8,
        "intermediate_size": 96,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "sliding_window": 4,
        "use_sliding_window": False,
        "tie_word_embeddings": True,
    },
    LLAMA3: {
        **_GROUPED,
        "model_type": "llama",
        "num_hidden_layers": 4,
        "intermediate_size": 96,
        "rope_theta": 5e5,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    },
    MIXTRAL: {
        **_GROUPED,
        "model_type": "mixtral",
        "num_hidden_layers": 2,
        "intermediate_size": 48,
        "num_local_experts": 4,
        "rope_theta": 1e4,
        "sliding_window": 6,
    },
    NEMOTRON: {
        **_SIZES,
        "model_type": "nemotron",
        "num_hidden_layers": 4,
        "intermediate_size": 128,
    },
    PRECORE: {**_SIZES, "model_type": "gpt2", "n_layer": 4, "n_inner": 128},
    DEEPSEEK: {
        **_SIZES,
        "model_type": "deepseek_v3",
        "num_hidden_layers": 3,
        "intermediate_size": 64,
        "q_lora_rank": 24,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 12,
        "qk_rope_head_dim": 8,
        "v_head_dim": 16,
        "first_k_dense_replace": 1,
        "n_routed_experts": 8,
        "n_shared_experts": 2,
        "moe_intermediate_size": 8,
        "num_experts_per_tok": 4,
        "n_group": 4,
        "topk_group": 2,
        "rope_scaling": {
            "type": "yarn",
            "factor": 40,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "original_max_position_embeddings": 4096,
        },
    },
}
QWEN2_FLAGS = {
    "num_layers": 4,
    "hidden_size": 64,
    "num_attention_heads": 8,
    "num_query_groups": 2,
    "ffn_hidden_size": 96,
    "max_position_embeddings": 128,
    "normalization": "RMSNorm",
    "norm_epsilon": 1e-6,
    "swiglu": True,
    "position_embedding_type": "rope",
    "rotary_base": 1000000,
}


def converted(fixture, folder):
    """As a converter leaves it: no args, and the tokenizer's files in the run's folder."""
    run = saves.copy_run(fixture, folder)
    saves.drop_args(run)
    for file in (run.parent / "tokenizer").glob("*"):
        shutil.move(file, run)
    return run


def write_config(path, fixture, **changes):
    vocabulary = {"vocab_size": fixture.about["vocab_size"]}
    path.write_text(json.dumps(CONFIGS[fixture] | vocabulary | changes))
    return path


@pytest.fixture
def qwen(tmp_path):
    return converted(QWEN2, tmp_path)


@pytest.mark.parametrize("fixture", CONFIGS, ids=lambda fixture: fixture.name)
def test_a_config_json_beside_the_save_describes_it(fixture, tmp_path):
    run = converted(fixture, tmp_path)
    write_config(run / "config.json", fixture)
    assert_gives_logits(run, fixture)
    assert_gives_logits(saves.iteration_of(run), fixture)


def test_with_no_description_the_error_says_how_to_give_one(qwen):
    with pytest.raises(megarun.MegarunError, match="no args or config.json.*--config.*--set"):
        open_checkpoint(qwen)
    with pytest.raises(megarun.MegarunError, match="--set hidden_size="):
        open_checkpoint(qwen, config={"num_layers": 4})


def test_a_named_config_beats_the_one_beside(qwen, tmp_path):
    write_config(qwen / "config.json", QWEN2, rope_theta=10.0)
    assert_gives_logits(qwen, QWEN2, config=write_config(tmp_path / "config.json", QWEN2))
    assert_gives_logits(qwen, QWEN2, config=tmp_path)


@pytest.mark.parametrize("name", ["rope_theta", "rotary_base", "--rotary-base"])
def test_one_setting_beats_the_config_in_any_spelling(qwen, name):
    write_config(qwen / "config.json", QWEN2, rope_theta=10.0)
    assert_gives_logits(qwen, QWEN2, config={name: 1e6})


def test_megatrons_flags_in_a_yaml_file(qwen, tmp_path):
    lines = [f"{name.replace('_', '-')}: {value}" for name, value in QWEN2_FLAGS.items()]
    (tmp_path / "FLAGS.YAML").write_text("\r\n".join([*lines, "lr: 1e-4"]), encoding="utf-8-sig")
    assert_gives_logits(qwen, QWEN2, config=tmp_path / "FLAGS.YAML")


def test_set_alone_on_the_command_line(qwen):
    flags = [f"--set={name}={value}" for name, value in QWEN2_FLAGS.items()]
    run = run_megarun("verify", qwen, QWEN2.path, *flags)
    assert run.status == 0, run.stdout + run.stderr


def test_a_training_command_line_has_its_unused_flags_reported(qwen, caplog):
    flags = SettingsSource("the flags", QWEN2_FLAGS | {"lr": 1}, is_override=True, is_lenient=True)
    assert_gives_logits(qwen, QWEN2, config=flags)
    assert "No effect on this model: lr in the flags" in caplog.text


@pytest.mark.parametrize("name", ["rotary_base", "rope_theta"])
def test_a_setting_beats_the_saved_args(name, tmp_path):
    run = saves.copy_run(QWEN2, tmp_path)
    saves.edit_args(run, rotary_base=10)
    assert_gives_logits(run, QWEN2, config={name: 1e6})


def test_saved_args_beat_a_config_beside_but_not_a_named_one(tmp_path):
    run = saves.copy_run(QWEN2, tmp_path)
    config = write_config(run / "config.json", QWEN2, rope_theta=10.0)
    assert_gives_logits(run, QWEN2)
    assert open_checkpoint(run, config=config).config.layers[0][0].rotary.base == 10


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"num_hidden_layers": 3}, "num_layers is 3, but the tensors hold 4"),
        ({"num_key_value_heads": 4}, "linear_qkv.* has shape"),
        ({"model_type": "llama"}, "unused: .*linear_qkv.bias"),
        ({"model_type": "chatglm"}, "model_type='chatglm'"),
    ],
)
def test_the_config_of_another_model_is_refused(qwen, changes, named):
    write_config(qwen / "config.json", QWEN2, **changes)
    with pytest.raises(megarun.MegarunError, match=named):
        open_checkpoint(qwen)


def test_pais_extra_rows_hold_real_tokens(tmp_path):
    run = saves.copy_run(QWEN2, tmp_path)
    for file in (run.parent / "tokenizer").iterdir():
        shutil.move(file, run)
    write_config(run / "config.json", QWEN2, vocab_size=380)
    pai = {"patch_tokenizer_type": "Qwen2Tokenizer", "extra_vocab_size": 10, "vocab_size": -1}
    saves.edit_args(run, tokenizer_type="NullTokenizer", tokenizer_model=None, **pai)
    assert_gives_logits(run, QWEN2)
    about = QWEN2.about["tokenizer"]
    assert open_checkpoint(run).tokenizer.encode(about["sample"], True) == about["sample_ids"]


def test_pais_older_names(tmp_path):
    def as_pai(state):
        saves.rename(state["model"], ".shared_experts.", ".shared_expert.")
        state["model"]["decoder.layers.0.self_attention.rotary_emb.inv_freq"] = torch.ones(8)

    run = saves.copy_run(QWEN2_MOE, tmp_path)
    saves.edit_states(run, as_pai)
    assert_gives_logits(run, QWEN2_MOE)


def test_mindspeeds_tensors_names_and_tokenizer(tmp_path, monkeypatch):
    def _rebuild_npu_tensor(*args):
        raise AssertionError("a function that the file names was called")

    class OnNpu:
        def __init__(self, tensor):
            self.tensor = tensor

        def __reduce_ex__(self, protocol):
            _, args = self.tensor.__reduce_ex__(protocol)
            return _rebuild_npu_tensor, (*args[:6], Namespace(format="ND"))

    module = ModuleType("torch_npu.utils.storage")
    module._rebuild_npu_tensor = _rebuild_npu_tensor
    _rebuild_npu_tensor.__module__ = module.__name__
    _rebuild_npu_tensor.__qualname__ = _rebuild_npu_tensor.__name__
    for name in ("torch_npu", "torch_npu.utils", module.__name__):
        monkeypatch.setitem(sys.modules, name, module)

    def as_mindspeed(state):
        model = {name: t for name, t in state["model"].items() if isinstance(t, torch.Tensor)}
        if "output_layer.weight" in model:
            saves.rename(model, "decoder.final_layernorm", "final_layernorm")
            model["mtp.layers.0.enorm.weight"] = torch.ones(64)
        state["model"] = {name: OnNpu(tensor) for name, tensor in model.items()}

    run = saves.copy_run(QWEN2, tmp_path)
    tokenizer = {"tokenizer_name_or_path": "/gone/tokenizer/", "tokenizer_model": None}
    saves.edit_args(run, tokenizer_type="PretrainedFromHF", **tokenizer)
    saves.edit_states(run, as_mindspeed)
    assert_gives_logits(run, QWEN2)
    assert "mtp.layers.0.enorm.weight" in open_checkpoint(run).ignored


def test_mindspeeds_whole_experts_on_tensor_parallel_ranks(tmp_path):
    run = saves.copy_run(QWEN2_MOE, tmp_path)
    for stage in ("000", "001"):
        paths = sorted(run.glob(f"*/mp_rank_*_{stage}/*.pt"))
        states = [saves.load_state(path) for path in paths]
        first, second = (f"decoder.layers.0.mlp.experts.weight{i}" for i in (1, 2))
        # [experts, hidden, gate or up, width] and [experts, width, hidden]
        ups = torch.cat([state["model"][first].view(4, 64, 2, -1) for state in states], dim=3)
        downs = torch.cat([state["model"][second].view(4, -1, 64) for state in states], dim=1)
        for path, state, up, down in zip(paths, states, ups.chunk(2), downs.chunk(2), strict=True):
            state["model"] |= {first: up.reshape(64, -1), second: down.reshape(-1, 64)}
            state["args"].moe_tp_extend_ep = True
            torch.save(state, path)
    assert_gives_logits(run, QWEN2_MOE)
