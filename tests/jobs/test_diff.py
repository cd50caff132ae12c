"""`megarun diff`, and the error of a model that has diverged."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file

import megarun
from support import twins
from support.commands import run_megarun
from support.fixtures import LLAMA3, QWEN2

DOWN = "model.layers.1.mlp.experts.{}.down_proj.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    twins.build("qwen3_moe").save_pretrained(folder)
    return folder


def edited(original, folder, edits):
    shutil.copytree(original, folder)
    twins.edit_tensors(folder, lambda saved: saved | {n: f(saved[n]) for n, f in edits.items()})
    return folder


def with_nans(tensor):
    return tensor.flatten().index_fill(0, torch.tensor([3, 7]), math.nan).view_as(tensor)


def test_the_figures_are_pytorchs_and_the_worst_comes_first(original, tmp_path):
    edits = {
        "lm_head.weight": lambda t: t + 0.01,
        "model.norm.weight": lambda t: t * 1e30,  # whose squares overflow
        DOWN.format(2): with_nans,
    }
    later = edited(original, tmp_path / "later", edits)
    run = run_megarun("diff", original, later, "--json")
    broken, huge, moved, still, *_ = json.loads(run.stdout)["tensors"]
    assert (broken["name"], broken["non_finite"]) == ("layers.1.mlp.experts.2.down.weight", 2)
    assert (huge["name"], huge["relative_change"]) == ("final_norm.weight", pytest.approx(1e30))
    a, b = (load_file(it / "model.safetensors")["lm_head.weight"] for it in (original, later))
    expected = [b.square().mean().sqrt(), b.abs().max(), (b - a).norm() / a.norm()]
    actual = [moved["rms"], moved["max_abs"], moved["relative_change"]]
    assert actual == pytest.approx([float(each) for each in expected], rel=1e-5)
    assert still["relative_change"] == 0


def test_a_run_names_what_went_wrong_and_when(original, tmp_path):
    grown = {DOWN.format(index): lambda t: t * 5 for index in range(6)}
    edited(original, tmp_path / "run/step_1", {})
    edited(original, tmp_path / "run/step_2", grown)
    edited(original, tmp_path / "run/step_3", grown | {"lm_head.weight": with_nans})
    run = run_megarun("diff", tmp_path / "run", "--out", tmp_path / "page.html")
    first, second = run.stdout.split("step_2 to step_3")
    assert "5 times" in first
    assert "(and 5 more of layers.1.mlp.experts.*.down.weight)" in first
    assert "Not finite\n    output.weight  2 of 3,072 values" in second
    assert "embedding.weight" in second.partition("Never moved")[2]
    page = (tmp_path / "page.html").read_text()
    assert (page.count('<td class="broken"'), page.count('<td class="grown"')) == (1, 1)


def test_other_models_and_other_files_are_refused(tmp_path):
    run = run_megarun("diff", LLAMA3.path, QWEN2.path)
    assert (run.status, "are not saves of one model" in run.stderr) == (2, True)
    (tmp_path / "report.html").write_text("mine")
    assert run_megarun("diff", LLAMA3.path, LLAMA3.path, "--out", tmp_path).status == 2
    assert (tmp_path / "report.html").read_text() == "mine"


@pytest.mark.parametrize(
    ("edit", "fault"),
    [
        (with_nans, "layers.1.attention.output.weight has values that are not finite"),
        (lambda tensor: tensor.sign() * 3e38, "layer 1 overflows"),
    ],
)
def test_a_diverged_error_names_the_first_fault(edit, fault, original, tmp_path):
    folder = edited(original, tmp_path / "a", {"model.layers.1.self_attn.o_proj.weight": edit})
    with megarun.load(folder) as llm:
        with pytest.raises(megarun.DivergedError, match=fault):
            llm.score([1, 2, 3])
        with pytest.raises(megarun.DivergedError, match=fault):
            list(llm.stream([1, 2, 3]))


def test_a_report_of_0_3_is_known_by_its_title_and_replaced(tmp_path):
    page = tmp_path / "report.html"
    page.write_text("<title>iter_1 to iter_2 · megarun diff</title>")
    assert run_megarun("diff", LLAMA3.path, LLAMA3.path, "--out", tmp_path).status == 0
    assert "iter_0000010" in page.read_text()
