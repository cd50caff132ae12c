"""The mean of several saves, wherever a model is opened."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import megarun
from megarun.checkpoint.average import mean_of, plan_average
from megarun.checkpoint.loader import open_checkpoint
from megarun.jobs.eval.results import Results, by_run
from megarun.tensors import in_memory
from support import twins
from support.commands import run_megarun
from support.fixtures import LLAMA3, QWEN2

STORIES = Path(__file__).parents[1] / "runs/stories"
RUN = STORIES / "checkpoint"
SAVES = sorted(RUN.glob("iter_*"))
IDS = [5, 9, 2, 14, 7]


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    """Three bf16 saves by transformers, and their tensors in fp32."""
    run, model = tmp_path_factory.mktemp("run"), twins.build("llama").bfloat16()
    for step in (1, 2, 3):
        for tensor in model.state_dict().values():
            tensor.add_(torch.randn(tensor.shape, generator=torch.manual_seed(step)), alpha=0.05)
        model.save_pretrained(run / f"step_{step}")
    files = sorted(run.glob("*/model.safetensors"))
    return run, [{name: t.float() for name, t in load_file(file).items()} for file in files]


@pytest.mark.parametrize("dtype", [None, "float16", "float32"])
def test_an_export_is_rounded_once_and_names_its_saves(dtype, steps, tmp_path):
    run, (a, b, c) = steps
    flags = ["--average-weights", "1,2,5", "--average", 3]
    done = run_megarun("export", run, tmp_path, *flags, "--dtype", dtype or "auto")
    assert done.status == 0, done.stderr
    for name, tensor in load_file(tmp_path / "model.safetensors").items():
        expected = (a[name] + 2 * b[name] + 5 * c[name]) / 8
        assert torch.equal(tensor, expected.to(getattr(torch, dtype or "bfloat16")))
    source = json.loads((tmp_path / "megarun_export.json").read_text())
    assert source["version"] == "mean(0.125*step_1,0.25*step_2,0.625*step_3)"
    assert [each["weight"] for each in source["averaged"]] == [0.125, 0.25, 0.625]
    assert run_megarun("verify", run, tmp_path, *flags).status == 0
    assert run_megarun("verify", run, tmp_path).status == 1


def logits_of_mean(*saves):
    model = twins.build("llama")
    model.load_state_dict({name: sum(it[name] for it in saves) / len(saves) for name in saves[0]})
    return twins.logits_in_transformers(model, torch.tensor(IDS))


@pytest.mark.parametrize("tp", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_count_slides_with_an_update(tp, steps):
    run, (a, b, c) = steps
    with megarun.load(run / "step_2", average=2, dtype="float32", tp=tp) as llm:
        torch.testing.assert_close(llm.logits(IDS), logits_of_mean(a, b), atol=2e-4, rtol=0)
        llm.update(run)
        assert llm.version == "mean(step_2,step_3)"
        torch.testing.assert_close(llm.logits(IDS), logits_of_mean(b, c), atol=2e-4, rtol=0)


def test_a_list_of_paths_does_not(steps):
    run, (a, b, c) = steps
    with megarun.load([run / "step_1", run / "step_3"], dtype="float32") as llm:
        torch.testing.assert_close(llm.logits(IDS), logits_of_mean(a, c), atol=2e-4, rtol=0)
        llm.update(run / "step_2")
        torch.testing.assert_close(llm.logits(IDS), logits_of_mean(b), atol=2e-4, rtol=0)


def test_an_unfinished_save_is_passed_over(tmp_path):
    shutil.copytree(STORIES, tmp_path / "stories")
    (tmp_path / "stories/checkpoint/iter_0000300/metadata.json").unlink()
    checkpoint = open_checkpoint(tmp_path / "stories/checkpoint", average=2)
    assert checkpoint.version == "mean(iter_0000200,iter_0000400)"


@pytest.mark.parametrize(
    ("model", "keywords", "message"),
    [
        (SAVES[1], {"average": 3}, "has 2 whole saves up to iter_0000200"),
        (RUN, {"average": 0}, "average"),
        (RUN, {"average": 3, "average_weights": [1, 2]}, "2 numbers, for 3 saves"),
        (RUN, {"average_weights": [1, -1]}, "none negative"),
        (SAVES[:2], {"average": 3}, "2 paths were given"),
        ([LLAMA3.path, QWEN2.path], {}, "cannot be averaged with .* they differ in"),
    ],
)
def test_what_cannot_be_averaged_is_refused(model, keywords, message):
    with pytest.raises(megarun.MegarunError, match=message):
        open_checkpoint(model, **keywords)


def test_integers_must_be_equal():
    save, average = open_checkpoint(RUN), plan_average((), 2, None)
    a, b = (replace(save, other_towers={"ids": in_memory(torch.tensor([1, n]))}) for n in (2, 4))
    assert mean_of([a, a], average).other_towers["ids"].read().tolist() == [1, 2]
    with pytest.raises(megarun.CheckpointError, match="ids holds integers that differ"):
        mean_of([a, b], average)


@pytest.mark.slow
def test_eval_draws_a_sliding_mean_beside_the_saves(tmp_path):
    flags = ["--data", STORIES / "valid_text_document", "--max-tokens-per-set", 512]
    for more in ([], ["--average", 3]):
        run = run_megarun("eval", RUN, *flags, "--out", tmp_path / "eval", *more)
        assert run.status == 0, run.stderr
    rows = [json.loads(line) for line in (tmp_path / "eval/results.jsonl").read_text().splitlines()]
    means = [row for row in rows if row.get("average") == "mean of 3"]
    assert (len(rows), [row["iteration"] for row in means]) == (6, [300, 400])
    assert all(row["data"] and "earlier" not in row for row in rows)
    assert "mean of 3" in (tmp_path / "eval/report.html").read_text()

    run_megarun("eval", SAVES[-1], *flags, "--out", tmp_path / "alone", "--average", 3)
    assert json.loads((tmp_path / "alone/results.jsonl").read_text())["data"] == means[-1]["data"]


def test_a_stored_mean_opens_beside_its_save(tmp_path):
    stored = Path(__file__).parents[1] / "jobs/eval/stored/results-v1-average.jsonl"
    shutil.copy(stored, tmp_path / "results.jsonl")
    save, mean = map(json.loads, stored.read_text().splitlines())
    results, path = Results(tmp_path), Path(save["path"])
    assert (results.get(path), results.get(path, "mean of 2")) == (save, mean)
    assert list(by_run(results.comparable_rows({}, []))) == ["stories", "mean of 2"]
