"""`megarun inspect`, against what each fixture's writer recorded."""

import json
import re
import shutil
from unittest import mock

import pytest

from megarun.checkpoint.storage.tensor_files import Stored
from support import twins
from support.commands import run_megarun
from support.fixtures import GPT3, LLAMA3, ROOT, Fixture

SIZES = {
    "num_layers": ("num_layers", "num_hidden_layers"),
    "hidden_size": ("hidden_size",),
    "num_heads": ("num_attention_heads",),
    "num_kv_heads": ("num_query_groups", "num_key_value_heads"),
    "head_size": ("kv_channels",),
    "rotary_base": ("rotary_base", "rope_theta"),
    "num_experts": ("num_experts", "num_moe_experts"),
}


def summary_of(*args):
    run = run_megarun("inspect", *args, "--json")
    assert run.status == 0, run.stderr
    return json.loads(run.stdout)


def recorded_settings(about):
    if "flags" in about:
        pairs = re.findall(r"--([a-z-]+) (\d+)\b", about["flags"])
        return {name.replace("-", "_"): int(value) for name, value in pairs}
    recorded = about.get("hf_config") or about["architecture"]
    is_latent = "kv_lora_rank" in recorded  # which has no groups
    return {n: v for n, v in recorded.items() if not (is_latent and n == "num_key_value_heads")}


@pytest.mark.parametrize("name", sorted(path.parent.name for path in ROOT.glob("*/about.json")))
def test_it_agrees_with_the_writer(name):
    about = Fixture(name).about
    base = ["--base", Fixture("nemo2-llama32-tp2").path] if "lora" in name else []
    summary = summary_of(Fixture(name).path, *base)
    assert summary["complete"]
    assert about.get("format", "NeMo") in summary["format"].replace("per-rank", "torch")
    assert about.get("dtype", summary["dtype"]).removeprefix("torch.") == summary["dtype"]
    for axis in ("tp", "pp", "vpp", "ep"):
        assert summary["saved_layout"].get(axis, 1) == (about["layout"].get(axis) or 1), axis
    assert summary["tokenizer"]["vocab_size"] == (about | about["tokenizer"])["vocab_size"]
    assert (
        about["tokenizer"].get("eod", about["tokenizer"].get("eos_id"))
        in summary["tokenizer"]["end_ids"]
    )
    recorded = recorded_settings(about)
    expected = {ours: recorded[n] for ours, names in SIZES.items() for n in names if n in recorded}
    assert len(expected) >= 3
    assert {ours: summary["architecture"].get(ours) for ours in expected} == expected


@pytest.mark.parametrize("case", ["gpt2", "qwen2_moe", "deepseek_v2"])
def test_sizes_are_those_of_transformers_and_no_weight_is_read(case, tmp_path):
    model = twins.build(case)
    model.save_pretrained(tmp_path)
    with mock.patch.object(Stored, "read_box", side_effect=AssertionError):
        summary = summary_of(tmp_path)
    assert summary["exports_as"] == type(model).__name__
    assert summary["parameters"] == model.num_parameters()
    assert summary["memory"]["weights_bytes"] == 4 * model.num_parameters()
    cache = model(twins.token_ids()[None, :1]).past_key_values
    cached_bytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    assert summary["memory"]["cpu_cache_bytes_per_token"] == cached_bytes


@pytest.mark.parametrize("case", ["nemotron_h", "qwen3_next"])
def test_a_recurrent_state_is_counted_once_a_sequence(case, tmp_path):
    twins.build(case).save_pretrained(tmp_path)
    memory = summary_of(tmp_path)["memory"]
    # Two recurrent layers of 6 heads, whose values are padded to 32, and one of attention.
    state, recent = (6 * 12 * 32, 3 * 96) if case == "nemotron_h" else (6 * 8 * 32, 2 * 104)
    assert memory["state_bytes_per_sequence"] == 2 * 4 * (state + recent)
    assert memory["cpu_cache_bytes_per_token"] == 4 * 2 * 2 * 16


def test_each_setting_says_where_it_came_from():
    settings = summary_of(LLAMA3.path, "--set", "rotary_base=123")["settings"]
    assert settings["rotary_base"] == {"value": 123, "source": "--set"}
    assert settings["hidden_size"] == {"value": 64, "source": "args"}


def test_the_report_for_people():
    run = run_megarun("inspect", GPT3.path)
    for line in ("Complete +yes", "Saved layout +tp 2, pp 2", "num_layers +2 +.args", "optimizer"):
        assert re.search(line, run.stdout), run.stdout


def test_an_incomplete_save_is_reported(tmp_path):
    run_folder = shutil.copytree(LLAMA3.path, tmp_path / "run")
    newest = shutil.copytree(run_folder / "iter_0000010", run_folder / "iter_0000020")
    (run_folder / "latest_checkpointed_iteration.txt").write_text("20")
    (newest / "__2_0.distcp").write_bytes(b"PK")

    run = run_megarun("inspect", newest, "--json")
    summary = json.loads(run.stdout)
    assert (run.status, summary["complete"]) == (2, False)
    assert "__2_0.distcp" in summary["problem"]

    (run_folder / "latest_checkpointed_iteration.txt").unlink()
    summary = summary_of(run_folder)
    assert summary["path"].endswith("iter_0000010")
    assert "iter_0000020" in summary["skipped"][0]
