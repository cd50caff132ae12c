"""Models and tokenizers from a hub that fails."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

import megarun
from megarun.checkpoint.loader import open_checkpoint
from megarun.hub import Repository
from support.commands import run_megarun
from support.fixtures import LLAMA3, Fixture
from support.hub import COMMIT, mock_hub
from support.saves import assert_gives_logits, copy_run, edit_args

QWEN3 = Fixture("bridge-qwen3-v08")
NAME = "org/tiny"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.folder = shutil.copytree(QWEN3.folder / "hf", tmp_path / "repository")
        yield hub


@pytest.mark.parametrize("failures", [[429], [503], [None, 500], [None, None, 503]])
def test_a_passing_failure_is_retried(failures, hub):
    hub.failures = list(failures)
    assert_gives_logits(NAME, QWEN3)


def test_the_hubs_rate_limit_is_obeyed(hub, monkeypatch):
    hub.failures, pauses = ["limit"], []
    monkeypatch.setattr("megarun.hub.time", SimpleNamespace(sleep=pauses.append))
    assert_gives_logits(NAME, QWEN3)
    assert pauses == [55]


def test_a_lasting_failure_names_its_status(hub):
    hub.failures = [503] * 99
    run = run_megarun("generate", NAME, "The")
    assert (run.status, "HTTP 503" in run.stderr) == (2, True)


@pytest.mark.parametrize("has_listing", [True, False])
def test_the_cache_stands_in_for_a_hub_that_never_answers(has_listing, hub, tmp_path, monkeypatch):
    open_checkpoint(NAME)
    if not has_listing:
        shutil.rmtree(next((tmp_path / "cache").glob("*/trees")))
    monkeypatch.setattr("megarun.hub._TIMEOUT_IF_CACHED_SECONDS", 0.1)
    hub.failures, hub.requests = ["silence"] * 99, []
    assert open_checkpoint(NAME).version == COMMIT
    assert len(hub.requests) == (0 if has_listing else 1)


def test_an_outage_is_not_taken_for_a_missing_tokenizer(hub, tmp_path, caplog):
    run = copy_run(LLAMA3, tmp_path)
    shutil.rmtree(run.parent / "tokenizer")
    edit_args(run, tokenizer_model=NAME)
    hub.failures = [503] * 99
    failed = run_megarun("generate", run, "The")
    assert (failed.status, "tokenizer" in failed.stderr, "HTTP 503" in failed.stderr) == (2, 1, 1)
    hub.failures = [404] * 99
    megarun.load(run).close()
    assert "there is no tokenizer" in caplog.text


def test_inspect_leaves_the_weights_on_the_hub(hub):
    summary = json.loads(run_megarun("inspect", NAME, "--json").stdout)
    assert summary["parameters"] == open_checkpoint(hub.folder).num_parameters
    assert hub.bytes_sent["model.safetensors"] < 4000
    assert_gives_logits(NAME, QWEN3)


def test_a_refusal_comes_before_the_weights(hub):
    (hub.folder / "config.json").write_text('{"model_type": "wobble"}')
    with pytest.raises(megarun.CheckpointError, match="wobble"):
        megarun.load(NAME)
    assert "model.safetensors" not in hub.bytes_sent


def test_a_gated_repository_says_how_to_get_in(hub):
    hub.failures = ["gated"] * 99
    with pytest.raises(megarun.CheckpointError, match=f"access at .*/{NAME}.*HF_TOKEN"):
        megarun.load(NAME)


def test_a_nemo_file_on_the_hub(hub, tmp_path):
    nemo = Fixture("nemo1-mcore-torchdist-o2")
    (folder := tmp_path / "nemo").mkdir()
    shutil.copy(nemo.path, folder / "tiny.nemo")
    hub.folder = folder
    assert "NeMo 1" in run_megarun("inspect", NAME).stdout
    assert not any((tmp_path / "cache").rglob("*.nemo"))
    assert open_checkpoint(NAME).config == open_checkpoint(nemo.path).config


def test_a_revision_is_asked_for_and_is_refused_for_a_path(hub):
    open_checkpoint(NAME, revision="step-100")
    assert hub.requests[0].endswith("/revision/step-100")
    assert not any(path.endswith("/main") for path in hub.requests)
    with pytest.raises(megarun.OptionError, match="revision"):
        megarun.load(hub.folder, revision="main")


@pytest.mark.parametrize("is_begun", [False, True])
def test_a_mirror_that_lists_no_commit_and_no_size(hub, is_begun):
    hub.is_mirror = True
    if is_begun:
        assert run_megarun("inspect", NAME).status == 0
        assert hub.bytes_sent["model.safetensors"] < 4000
    assert_gives_logits(NAME, QWEN3)
    hub.failures = [503] * 99
    assert_gives_logits(NAME, QWEN3)


def test_a_hub_that_fails_between_two_downloads_is_asked_four_times(hub):
    repository = Repository(NAME)
    repository.download(["config.json"])
    hub.failures, hub.requests = [503] * 99, []
    with pytest.raises(megarun.CheckpointError, match="HTTP 503"):
        repository.download(["model.safetensors"])
    assert len(hub.requests) == 4


def test_an_adapter_is_inspected_without_its_bases_weights(hub, tmp_path):
    (adapter := tmp_path / "run/checkpoint-5").mkdir(parents=True)
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "base_model_name_or_path": NAME}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    name = "model.layers.0.mlp.up_proj"
    rows, columns = load_file(hub.folder / "model.safetensors")[f"{name}.weight"].shape
    factors = {"A": torch.ones(1, columns), "B": torch.ones(rows, 1)}
    saved = {f"base_model.model.{name}.lora_{side}.weight": t for side, t in factors.items()}
    save_file(saved, adapter / "adapter_model.safetensors")
    assert [save.complete for save in megarun.saves(adapter.parent)] == [True]
    assert "LoRA on Hugging Face" in run_megarun("inspect", adapter.parent).stdout
    assert not any((tmp_path / "cache").rglob("*.safetensors"))
    assert open_checkpoint(adapter).base.name == COMMIT
