"""Exports, as transformers reads them."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

import megarun
from megarun.checkpoint.loader import open_checkpoint
from megarun.errors import CheckpointError
from megarun.jobs.export import export_checkpoint
from megarun.jobs.verify import compare_checkpoints
from support import twins
from support.commands import run_megarun
from support.fixtures import LLAMA3, ROOT, Fixture

pytestmark = pytest.mark.slow

TWINS = {
    "bridge-llama32-tp2pp2": "llama",
    "megatron-deepseek-dist-pp2ep2": "deepseek_v3",
    "megatron-gpt2-precore-tp2pp2": "gpt2",
    "megatron-gpt3-dist-optim-tp2pp2": "gpt2",
    "megatron-llama2-dist-v012": "llama",
    "megatron-llama3-dist-tp2pp2": "llama",
    "megatron-mixtral-torch-ep2-release": "mixtral",
    "megatron-nemotron-torch-vpp": "nemotron",
    "megatron-qwen2-torch-tp2pp2": "qwen2",
    "megatron-qwen3-dist-v021": "qwen3",
    "nemo1-gpt2bpe-gzip": "gpt2",
    "nemo1-lightning-tp2": "llama",
    "nemo1-mcore-torchdist-o2": "qwen2",
    "nemo1-mcore-zarr-tp2": "llama",
    "nemo2-gemma": "gemma",
    "nemo2-llama32-lora": "llama",
    "nemo2-llama32-tp2": "llama",
    "nemo2-mixtral-ep2": "mixtral",
    "nemo2-nemotron-pp2": "nemotron",
}
WITHOUT_TWIN = {
    "megatron-gpt-zarr-tp2pp2": "layer_norm",
    "megatron-qwen2moe-torch-grouped": "shared_gate",
    "nemo1-gpt2b-tp2pp2": "gated",
    "nemo2-gemma2-tp2": "post_norm_epsilon",  # NeMo fixes it, and transformers has only one
    "modern/bridge-gemma3-tp2": "post_norm_epsilon",
    "modern/megatron-llama4-dist-tp2": "qk_norm",  # Megatron norms the layers without rope too
}


@pytest.mark.parametrize("name", TWINS)
def test_an_export_gives_the_writers_logits_and_ids_and_verifies(name, tmp_path):
    fixture, out = Fixture(name), tmp_path / "out"
    base = ["--base", Fixture("nemo2-llama32-tp2").path] if "lora" in name else []
    run = run_megarun("export", fixture.path, out, "--max-shard-gb", 3e-5, *base)
    assert (run.status, "other ids" in run.stderr) == (0, False), run.stderr

    model = twins.load_in_transformers(out)
    assert model.config.model_type == TWINS[name]
    vocab_size = model.config.vocab_size
    for ids, logits in zip(fixture.expected["input_ids"], fixture.expected["logits"], strict=True):
        actual = twins.logits_in_transformers(model, ids)
        torch.testing.assert_close(actual, logits[:, :vocab_size], atol=2e-4, rtol=0)

    tokenizer, about = transformers.AutoTokenizer.from_pretrained(out), fixture.about["tokenizer"]
    for sample in about.get("samples") or [{"text": about["sample"], "ids": about["sample_ids"]}]:
        assert tokenizer(sample["text"]).input_ids == sample["ids"]
        decoded = tokenizer.decode(sample["ids"], skip_special_tokens=True)
        assert decoded == sample.get("decoded", sample["text"])
    assert tokenizer.eos_token_id == about.get("eod", about.get("eos_id"))
    if chat := about.get("chat"):
        ids = tokenizer.apply_chat_template(chat["messages"], add_generation_prompt=True).input_ids
        assert ids == chat["ids"]

    run = run_megarun("verify", fixture.path, out, *base)
    assert (run.status, "Notes" in run.stdout) == (0, False), run.stdout


@pytest.mark.parametrize(
    ("name", "architecture", "num_mtp_layers"),
    [
        ("bridge-gptoss-ep2", "GptOss", 0),
        ("bridge-nemotronh-latent-tp2", "NemotronH", 0),
        ("bridge-qwen35moe-tp2", "Qwen3_5Moe", 0),
        ("megatron-deepseek-mtp-dist-pp2", "DeepseekV3", 1),
    ],
)
def test_newer_saves_export_with_their_predictors(name, architecture, num_mtp_layers, tmp_path):
    fixture = Fixture(f"modern/{name}")
    checkpoint = open_checkpoint(fixture.path)
    assert export_checkpoint(checkpoint, tmp_path).kind == f"{architecture}ForCausalLM"
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    actual = twins.logits_in_transformers(model, fixture.expected["input_ids"][0])
    expected = fixture.expected["logits"][0, :, : actual.shape[1]]
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)
    exported = open_checkpoint(tmp_path)
    assert len(exported.config.mtp_layers) == num_mtp_layers
    assert compare_checkpoints(checkpoint, exported).is_same


@pytest.mark.parametrize("name", ["bridge-dsv4-ep2", "bridge-qwen4exp-tp2"])
def test_tables_of_integers_pass_through_an_export_and_an_update(name, tmp_path):
    """DeepSeek V4's has padding rows."""
    fixture = Fixture(f"frontier/{name}")
    assert run_megarun("export", fixture.path, tmp_path, "--dtype", "float32").status == 0
    ids, expected = fixture.expected["input_ids"][0], fixture.expected["logits"][0]
    actual = twins.logits_in_transformers(twins.load_in_transformers(tmp_path), ids)
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)
    assert run_megarun("verify", fixture.path, tmp_path).status == 0
    with megarun.load(fixture.path, dtype="float32") as llm:
        for source in fixture.path, load_file(tmp_path / "model.safetensors"):
            llm.update(source)
            torch.testing.assert_close(llm.logits(ids), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", WITHOUT_TWIN)
def test_a_model_with_no_twin_is_refused_with_the_setting(name, tmp_path):
    run = run_megarun("export", Fixture(name).path, tmp_path / "out")
    assert run.status == 2
    assert "no exact Hugging Face equivalent" in run.stderr
    assert WITHOUT_TWIN[name] in run.stderr
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("case", twins.CASES)
def test_every_family_exports_as_itself(case, tmp_path):
    model = twins.build(case)
    model.save_pretrained(tmp_path / "in")
    export_checkpoint(open_checkpoint(tmp_path / "in"), tmp_path / "out")
    exported, ids = twins.load_in_transformers(tmp_path / "out"), twins.token_ids()
    assert type(exported) is type(model)
    expected = twins.logits_in_transformers(model, ids)
    actual = twins.logits_in_transformers(exported, ids)
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


def test_the_saved_type_is_kept_unless_another_is_asked_for(tmp_path):
    path = Fixture("megatron-nemotron-torch-vpp").path
    for name, dtype in (("auto", torch.bfloat16), ("float16", torch.float16)):
        assert run_megarun("export", path, tmp_path / name, "--dtype", name).status == 0
        tensors = load_file(tmp_path / name / "model.safetensors")
        assert {tensor.dtype for tensor in tensors.values()} == {dtype}
        assert transformers.AutoConfig.from_pretrained(tmp_path / name).dtype == dtype


def test_values_that_overflow_the_chosen_type_are_refused(tmp_path):
    model = twins.build("llama")
    model.lm_head.weight.data[0, 0] = 1e6
    model.save_pretrained(tmp_path / "in")
    run = run_megarun("export", tmp_path / "in", tmp_path / "out", "--dtype", "float16")
    assert (run.status, "lm_head.weight has values too large" in run.stderr) == (2, True)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_a_failure_part_way_leaves_nothing(tmp_path):
    source = shutil.copytree(LLAMA3.folder, tmp_path / "source")
    checkpoint = open_checkpoint(source / "checkpoint")
    next(source.rglob("__3_0.distcp")).write_bytes(b"")
    with pytest.raises(CheckpointError, match="cut short"):
        export_checkpoint(checkpoint, tmp_path / "out", max_shard_bytes=20_000)
    assert list(tmp_path.iterdir()) == [source]


def test_only_a_new_or_empty_folder_is_written(tmp_path):
    assert run_megarun("export", LLAMA3.path, tmp_path).status == 0
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for target in (tmp_path, tmp_path / "config.json", tmp_path / "config.json" / "below"):
        run = run_megarun("export", LLAMA3.path, target)
        assert (run.status, str(target) in run.stderr) == (2, True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_every_end_token_is_kept(tmp_path):
    twins.build("llama", eos_token_id=[2, 7]).save_pretrained(tmp_path / "in")
    assert run_megarun("export", tmp_path / "in", tmp_path / "out").status == 0
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [2, 7]


def test_the_token_that_ends_ngrams_stays_first(tmp_path):
    twins.build("qwen4_exp_text", eos_token_id=[45, 2]).save_pretrained(tmp_path / "in")
    assert run_megarun("export", tmp_path / "in", tmp_path / "out").status == 0
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").eos_token_id == 45
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [2, 45]


@pytest.mark.parametrize("case", ["deepseek_v3", "deepseek_v4", "ernie4_5_moe", "sarvam_moe"])
def test_a_routers_bias_is_never_rounded(case, tmp_path):
    twins.build(case).save_pretrained(tmp_path / "in")
    export_checkpoint(
        source := open_checkpoint(tmp_path / "in"), tmp_path / "out", dtype=torch.bfloat16
    )
    exported = open_checkpoint(tmp_path / "out").weights
    biases = [name for name in source.weights if name.endswith("choice_bias")]
    assert biases
    assert all(torch.equal(exported[it].read(), source.weights[it].read()) for it in biases)


def test_the_message_names_the_run_and_the_save(tmp_path):
    run = run_megarun("export", ROOT.parent / "runs/stories/checkpoint", tmp_path)
    assert "Wrote stories · iter_0000400 as a LlamaForCausalLM" in run.stderr
