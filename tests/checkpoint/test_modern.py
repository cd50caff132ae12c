"""Saves with recurrent layers, newer attention, MTP and older norms, against their writers."""

import pytest
import torch

import megarun
from megarun.checkpoint.loader import open_checkpoint
from megarun.model.layers.recurrent import MambaConfig
from support import saves
from support.backends import make_ops
from support.fixtures import FRONTIER, MODERN, Fixture
from support.forward import logits_by_depth

MAMBA = Fixture("modern/megatron-mamba2-torch-tp2pp2")
WITH_MTP = Fixture("modern/megatron-hybrid-mtp-torch-tp2")


def assert_near(actual, expected):
    torch.testing.assert_close(actual, expected[:, : actual.shape[1]], atol=2e-4, rtol=0)


@pytest.mark.parametrize("fixture", MODERN + FRONTIER, ids=lambda fixture: fixture.name)
def test_logits(fixture, caplog):
    checkpoint, ops, expected = open_checkpoint(fixture.path), make_ops("cpu"), fixture.expected
    assert not caplog.messages
    own, *ahead = logits_by_depth(ops, checkpoint, expected["input_ids"][0].tolist())
    assert_near(own, expected["logits"][0])
    for actual, theirs in zip(ahead, expected.get("mtp_logits", [()])[0], strict=True):
        assert_near(actual[: len(theirs)], theirs)
    if "long_logits" in expected:
        own, *_ = logits_by_depth(ops, checkpoint, expected["long_input_ids"][0].tolist())
        assert_near(own[-16:], expected["long_logits"][0])


@pytest.mark.slow
@pytest.mark.parametrize("fixture", MODERN + FRONTIER, ids=lambda fixture: fixture.name)
def test_greedy_tokens(fixture):
    prompts, greedy = fixture.expected["input_ids"][:, :8], fixture.expected["greedy"]
    with megarun.load(fixture.path, dtype="float32") as llm:
        results = llm.generate(prompts, temperature=0, max_tokens=greedy.shape[1], ignore_eos=True)
    assert [result.token_ids for result in results] == greedy.tolist()


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("qwen4exp-tp2", "rotary_interleaved", True),
        ("qwen4exp-tp2", "layernorm_zero_centered_gamma", False),
        ("musespark-tp2", "layernorm_zero_centered_gamma", False),
        ("dsv4-ep2", "moe_router_load_balancing_type", "sinkhorn"),
    ],
)
def test_a_setting_that_reaches_only_part_of_a_model_is_refused(name, setting, value):
    with pytest.raises(megarun.MegarunError, match=setting):
        open_checkpoint(Fixture(f"frontier/bridge-{name}").path, config={setting: value})


def test_a_hybrid_that_saved_only_ratios(tmp_path):
    run = saves.copy_run(MAMBA, tmp_path)
    patterns = dict.fromkeys(("hybrid_layer_pattern", "hybrid_override_pattern"))
    saves.edit_args(run, hybrid_attention_ratio=0.17, hybrid_mlp_ratio=0.33, **patterns)
    config = open_checkpoint(run).config
    assert config == open_checkpoint(MAMBA.path).config
    assert len(config.every(MambaConfig)) == 3


def test_a_model_runs_without_predictors_that_lack_a_tensor(tmp_path, caplog):
    run = saves.copy_run(WITH_MTP, tmp_path)
    saves.edit_states(run, lambda state: state["model"].pop("mtp.layers.1.hnorm.weight"))
    checkpoint = open_checkpoint(run)
    assert "mtp_layers.1.hidden_norm.weight" in caplog.text
    (logits,) = logits_by_depth(make_ops("cpu"), checkpoint, WITH_MTP.expected["input_ids"][0])
    assert_near(logits, WITH_MTP.expected["logits"][0])
