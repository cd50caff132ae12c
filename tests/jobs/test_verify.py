"""`megarun verify`, on copies with one known fault each."""

import json
import shutil
from pathlib import Path

import pytest
import transformers
from safetensors.torch import load_file, save_file

from megarun.checkpoint.loader import open_checkpoint
from megarun.jobs.verify import compare_checkpoints
from support import twins
from support.commands import run_megarun
from support.fixtures import LLAMA2, LLAMA3, Fixture

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    assert run_megarun("export", LLAMA3.path, folder).status == 0
    return folder


@pytest.fixture
def copy(export, tmp_path):
    return shutil.copytree(export, tmp_path / "copy")


def edit_tensors(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


def edit_json(path, edit):
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))


def verify(a, b, *flags):
    run = run_megarun("verify", a, b, "--json", *flags)
    report = json.loads(run.stdout)
    assert run.status == (0 if report["same"] else 1)
    return report


def test_swapped_gate_and_up_are_named(copy):
    def swap(tensors):
        gate, up = (f"model.layers.2.mlp.{part}_proj.weight" for part in ("gate", "up"))
        tensors[gate], tensors[up] = tensors[up], tensors[gate]

    edit_tensors(copy, swap)
    run = run_megarun("verify", LLAMA3.path, copy)
    assert run.status == 1
    assert "layers.2.mlp.gate.weight differs" in run.stdout
    assert "B's is A's layers.2.mlp.up.weight" in run.stdout
    assert "layer 2 is the first to differ" in run.stdout


def test_a_changed_rotary_base_is_named(copy):
    edit_json(copy / "config.json", lambda config: config.update(rope_theta=10000))
    report = verify(LLAMA3.path, copy)
    assert report["settings"] == [{"name": "rotary_base", "a": 500000, "b": 10000}]
    assert (report["tensors"], report["first_different_layer"]) == ([], 0)
    assert verify(LLAMA3.path, copy, "--set-b", "rope_theta=500000")["same"]


def test_scaling_that_matters_only_at_long_positions_shows_in_the_outputs():
    path = Fixture("bridge-llama32-tp2pp2").path
    report = verify(path, path, "--set-b", "rope_scaling_factor=8")
    assert report["first_different_layer"] == 0
    assert report["layers"][0]["last_position"] == 131071


@pytest.mark.parametrize(
    ("scale", "problem"), [(1.01, "differs in 1 of"), (float("nan"), "has values that")]
)
def test_one_changed_value_is_found(copy, scale, problem):
    edit_tensors(copy, lambda tensors: tensors["lm_head.weight"][7, 3].mul_(scale))
    (gap,) = verify(LLAMA3.path, copy)["tensors"]
    assert (gap["name"], gap["problem"][:15]) == ("output.weight", problem)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("case", ["gpt2", "gemma2", "nemotron", "qwen3_moe", "deepseek_v3"])
def test_rounding_is_allowed_for_and_no_more(case, dtype, tmp_path):
    exact, rounded = tmp_path / "exact", tmp_path / "rounded"
    twins.build(case).save_pretrained(exact)
    assert run_megarun("export", exact, rounded, "--dtype", dtype).status == 0
    assert verify(exact, rounded)["same"]
    edit_tensors(rounded, lambda tensors: tensors[max(tensors)].mul_(1.03))
    assert len(verify(exact, rounded)["tensors"]) == 1


@pytest.mark.parametrize(
    ("case", "changed", "layer"),
    [
        ("nemotron_h", "backbone.layers.4.mixer.A_log", 4),
        ("qwen3_next", "model.layers.1.linear_attn.in_proj_ba.weight", 1),
        ("bloom", "transformer.h.2.self_attention.dense.weight", 2),
    ],
)
def test_a_fault_shows_in_its_own_layer_of_any_kind(case, changed, layer, tmp_path):
    for name in "ab":
        twins.build(case).save_pretrained(tmp_path / name)
    edit_tensors(tmp_path / "b", lambda tensors: tensors[changed].neg_())
    report = compare_checkpoints(open_checkpoint(tmp_path / "a"), open_checkpoint(tmp_path / "b"))
    assert [each.index for each in report.layers if each.differs] == [layer]


def test_a_tied_table_equals_two_copies_of_it(tmp_path):
    twins.build("llama-3").save_pretrained(tmp_path / "tied")
    untied = shutil.copytree(tmp_path / "tied", tmp_path / "untied")
    edit_json(untied / "config.json", lambda config: config.update(tie_word_embeddings=False))
    edit_tensors(untied, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"] + 0}))
    assert verify(tmp_path / "tied", untied)["same"]
    edit_tensors(untied, lambda tensors: tensors["lm_head.weight"].neg_())
    assert [gap["name"] for gap in verify(tmp_path / "tied", untied)["tensors"]] == [
        "output.weight"
    ]


def test_swapped_tokens_are_named(copy):
    def swap(tokenizer):
        vocab = tokenizer["model"]["vocab"]
        vocab["Q"], vocab["Z"] = vocab["Z"], vocab["Q"]

    edit_json(copy / "tokenizer.json", swap)
    assert verify(LLAMA3.path, copy)["tokenizers"] == ["token 48 is 'Q' in A and 'Z' in B"]


def test_other_end_tokens_get_a_note(copy):
    edit_json(copy / "generation_config.json", lambda config: config.update(eos_token_id=5))
    report = verify(LLAMA3.path, copy)
    assert (report["same"], report["notes"]) == (
        True,
        ["answers end at [419] in A and [5, 419] in B"],
    )


def test_padding_rows_are_no_difference_when_the_tokenizer_is_lost(export, tmp_path):
    alone = shutil.copytree(LLAMA3.path, tmp_path / "checkpoint")
    report = verify(alone, export)
    assert (report["same"], report["tokenizers"]) == (True, None)


@pytest.mark.parametrize(
    "other", [LLAMA2.name, "megatron-gpt3-dist-optim-tp2pp2", "megatron-mixtral-torch-ep2-release"]
)
def test_unrelated_models_differ(other):
    run = run_megarun("verify", LLAMA3.path, Fixture(other).path)
    assert (run.status, run.stdout.splitlines()[-1]) == (1, "They differ.")


def test_an_unreadable_checkpoint_is_an_error_and_not_a_difference(tmp_path):
    assert run_megarun("verify", LLAMA3.path, tmp_path).status == 2


@pytest.mark.slow
def test_a_token_that_transformers_made_up_and_saved_is_a_difference(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    twins.build("qwen2", vocab_size=448).save_pretrained(first)
    saved = Path(__file__).parents[1] / "checkpoints/bridge-qwen3-v08"
    shutil.copy(next(saved.rglob("tokenizer.json")), first)
    shutil.copytree(first, second)
    tokenizer = transformers.AutoTokenizer.from_pretrained(first)
    tokenizer.save_pretrained(second)
    report = compare_checkpoints(open_checkpoint(first), open_checkpoint(second))
    assert not report.is_same
    assert report.tokenizers[0] == f"A has {len(tokenizer) - 1} tokens and B has {len(tokenizer)}"
