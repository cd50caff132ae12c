"""Adapters that megarun wrote, as PEFT reads them."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file

from support import twins
from support.commands import run_megarun
from support.fixtures import LLAMA3, ROOT, Fixture

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:peft")]


def export(adapter, base, out):
    run = run_megarun("export", adapter, out, "--format", "peft", "--base", base)
    assert run.status == 0, run.stderr
    return json.loads((out / "adapter_config.json").read_text())


def logits_in_peft(base, adapter, ids):
    model = peft.PeftModel.from_pretrained(twins.load_in_transformers(base), adapter)
    return twins.logits_in_transformers(model, ids)


@pytest.mark.parametrize(
    ("folder", "base"),
    [
        ("adapters/bridge-lora", "bridge-qwen3-v08"),
        ("adapters/bridge-canonical", "bridge-qwen3-v08"),
        ("nemo2-llama32-lora", "nemo2-llama32-tp2"),
    ],
)
def test_peft_gives_the_trainers_logits(folder, base, tmp_path):
    adapter = Fixture(folder).path if "nemo" in folder else ROOT / folder
    export(adapter, Fixture(base).path, tmp_path / "adapter")
    assert run_megarun("export", Fixture(base).path, tmp_path / "base").status == 0
    expected = load_file(ROOT / folder / "expected.safetensors")
    actual = logits_in_peft(tmp_path / "base", tmp_path / "adapter", expected["input_ids"][0])
    torch.testing.assert_close(
        actual, expected["logits"][0, :, : actual.shape[1]], atol=2e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        (
            "llama",
            {"use_rslora": True, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"up_proj": 3}},
        ),
        ("gpt2", {"fan_in_fan_out": True}),
        ("deepseek_v3", {"target_modules": ["q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"]}),
    ],
)
def test_all_modules_get_one_rank_and_alpha(case, settings, tmp_path):
    model, ids = twins.build(case), twins.token_ids()
    model.save_pretrained(tmp_path / "base")
    settings = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | settings
    adapted = peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()
    adapted.save_pretrained(tmp_path / "theirs")
    config = export(tmp_path / "theirs", tmp_path / "base", tmp_path / "own")
    assert (config["r"], "rank_pattern" in config) == (4, False)
    actual = logits_in_peft(tmp_path / "base", tmp_path / "own", ids)
    torch.testing.assert_close(
        actual, twins.logits_in_transformers(adapted, ids), atol=2e-4, rtol=0
    )


def test_a_whole_model_is_refused(tmp_path):
    run = run_megarun("export", LLAMA3.path, tmp_path / "out", "--format", "peft")
    assert (run.status, "is a whole model" in run.stderr) == (2, True)
