"""Every save once: choosing, resuming, failing and watching."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
from pytest import approx

import megarun
from megarun.jobs.eval import job, loss
from megarun.jobs.eval.results import Results, locked
from support.commands import run_megarun
from support.evaluating import (
    FIRST_SAVE,
    MASKED,
    STORIES,
    VALID,
    add_save,
    copy_run,
    evaluate,
    megatrons_loss,
    results_in,
    scale_weights,
)
from support.serving import Reference
from support.twins import edit_config

DATA = "--data", STORIES / VALID
STORED = Path(__file__).parent / "stored"


@pytest.fixture
def measured():
    """The save and set of each loss that is computed."""
    calls, real = [], loss.packed_loss

    def spy(llm, name, *others):
        calls.append((int(llm.version[5:]), name))
        return real(llm, name, *others)

    with mock.patch.object(loss, "packed_loss", spy):
        yield calls


def losses(rows):
    return {row["iteration"]: row["data"][VALID]["loss"] for row in rows if "error" not in row}


def megatrons(*iterations):
    return approx({each: megatrons_loss(STORIES, each)["loss"] for each in iterations}, abs=1e-5)


@pytest.mark.parametrize(
    ("chosen", "expected"), [("200", [200]), ("::200", [200, 400]), ("100:300:200", [100, 300])]
)
def test_a_range_or_stride(chosen, expected, tmp_path):
    rows = evaluate(tmp_path, STORIES / "checkpoint", *DATA, "--iterations", chosen)
    assert losses(rows) == megatrons(*expected)


def test_a_run_loads_once_and_is_left_as_it_was(tmp_path):
    run = copy_run(tmp_path / "run", 100, 200)
    before = {path: path.stat().st_mtime_ns for path in run.parent.rglob("*")}
    with mock.patch.object(job, "load", wraps=job.load) as load:
        rows = evaluate(tmp_path / "out", run, MASKED / "checkpoint", *DATA)
    assert (load.call_count, len(rows)) == (2, 3)
    assert before == {path: path.stat().st_mtime_ns for path in run.parent.rglob("*")}
    refused = run_megarun("eval", run, *DATA, "--out", run / "eval")
    assert "never writes into a run" in refused.stderr


@pytest.mark.parametrize("change", ["context", "template"])
def test_a_later_stage_of_a_run_is_measured_as_it_would_be_alone(change, tmp_path):
    run = tmp_path / "run"
    late = Reference.write(run / "checkpoint-2").folder
    early = shutil.copytree(late, run / "checkpoint-1")
    if change == "context":
        edit_config(early, lambda config: config | {"max_position_embeddings": 16})
        row = {"text": "The ferry leaves at seven. " * 400}
    else:
        template = (late / "chat_template.jinja").read_text()
        (early / "chat_template.jinja").write_text("Once upon a time. " + template)
        turns = ("user", "When?"), ("assistant", "At seven.")
        row = {"messages": [{"role": role, "content": text} for role, text in turns]}
    (data := tmp_path / "set.jsonl").write_text(json.dumps(row))
    first, second = evaluate(tmp_path / "both", run, "--data", data)
    (alone,) = evaluate(tmp_path / "alone", late, "--data", data)
    assert first["data"] != second["data"] == alone["data"]


def test_a_killed_job_resumes_and_a_new_set_adds_its_column(tmp_path, measured):
    run, out = copy_run(tmp_path / "run", 100, 200), tmp_path / "out"
    with mock.patch.object(megarun.LLM, "update", side_effect=KeyboardInterrupt):
        assert losses(evaluate(out, run, *DATA, status=130)) == megatrons(100)
    assert losses(evaluate(out, run, *DATA)) == megatrons(100, 200)
    rows = evaluate(out, run, "--data", f"again={STORIES / VALID}", *DATA)
    assert measured == [(100, VALID), (200, VALID), (100, "again"), (200, "again")]
    assert all(row["data"]["again"] == row["data"][VALID] for row in rows)


def test_what_has_changed_is_measured_again_and_never_mixed(tmp_path):
    run, out = copy_run(tmp_path / "run", 100, 200), tmp_path / "out"
    evaluate(out, run, *DATA)
    shutil.rmtree(run / "iter_0000200")
    shutil.copytree(
        STORIES / "checkpoint/iter_0000400", run / "iter_0000200", copy_function=shutil.copy
    )
    assert losses(evaluate(out, run, *DATA))[200] == approx(megatrons_loss(STORIES, 400)["loss"])

    shutil.rmtree(run / "iter_0000100")
    deleted, kept = evaluate(out, run, *DATA, "--max-tokens-per-set", 64)
    assert (deleted["data"][VALID]["tokens"], kept["data"][VALID]["tokens"]) == (1344, 64)
    assert f"{deleted['data'][VALID]['loss']:.4f}" not in (out / "report.html").read_text()


def test_an_edited_config_is_measured_again(tmp_path):
    config, losses = tmp_path / "config.json", []
    words = "--data", STORIES / VALID, STORIES / "valid.jsonl", STORIES / "checkpoint"
    for base in 10_000, 50:
        config.write_text(json.dumps({"rotary_base": base}))
        (row,) = evaluate(tmp_path / "out", *words, "--iterations", 400, "--config", config)
        losses.append(row["data"]["valid.jsonl"]["loss"])
    assert losses[0] < losses[1]


def test_an_edited_tokenizer_folder_is_measured_again(tmp_path):
    folder = shutil.copytree(STORIES / "tokenizer", tmp_path / "tokenizer")
    words = STORIES / "checkpoint", *DATA, "--iterations", 400, "--tokenizer", folder
    (before,) = evaluate(tmp_path / "out", *words)
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    (after,) = evaluate(tmp_path / "out", *words)
    assert before["inputs"] != after["inputs"]


def test_damaged_and_deleted_saves_get_error_rows(tmp_path):
    run, out = copy_run(tmp_path / "run", 100, 200, 300, 400), tmp_path / "out"
    (run / "iter_0000200/__0_0.distcp").write_bytes(b"short")
    real = job.load

    def load_while_a_save_is_deleted(*arguments, **keywords):
        shutil.rmtree(run / "iter_0000300", ignore_errors=True)
        return real(*arguments, **keywords)

    with mock.patch.object(job, "load", load_while_a_save_is_deleted):
        rows = evaluate(out, run, *DATA, status=1)
    assert losses(rows) == megatrons(100, 400)
    assert "__0_0.distcp" in rows[1]["error"] and "deleted" in rows[2]["error"]

    shutil.copy(STORIES / "checkpoint/iter_0000200/__0_0.distcp", run / "iter_0000200")
    assert losses(evaluate(out, run, *DATA)) == megatrons(100, 200, 400)


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--data", "--prompts"])
def test_a_diverged_save_gets_an_error_row(flag, tmp_path):
    folder = Reference.write(tmp_path / "run/checkpoint-1").folder
    scale_weights(shutil.copytree(folder, tmp_path / "run/checkpoint-2"), float("nan"))
    shutil.copytree(folder, tmp_path / "run/checkpoint-3")
    (tmp_path / "a.txt").write_text("The baker " * (1100 if flag == "--data" else 1))
    first, second, third = evaluate(
        tmp_path / "out", tmp_path / "run", flag, tmp_path / "a.txt", status=1
    )
    assert "diverged" in second["error"]
    assert first["data"] or first["samples"]
    assert (first["data"], first["samples"]) == (third["data"], third["samples"])


def test_watching_takes_each_save_once_it_is_whole(tmp_path, measured):
    run, out = copy_run(tmp_path / "run"), tmp_path / "out"

    def steps():
        half = shutil.copytree(FIRST_SAVE, run / FIRST_SAVE.name, ignore=lambda *_: [".metadata"])
        yield
        assert not (out / "results.jsonl").exists()
        shutil.rmtree(half)
        add_save(run, 100)
        yield
        shutil.copytree(STORIES / "checkpoint/iter_0000200", run / "iter_0000200")
        yield
        assert losses(results_in(out)) == megatrons(100)
        add_save(run, 300)
        yield

    with mock.patch.object(job, "sleep", side_effect=steps()):
        rows = evaluate(out, run, *DATA, "--watch", "--iterations", ":300")
    assert losses(rows) == megatrons(100, 200, 300)
    assert len(measured) == 3


def test_a_save_that_is_finished_just_as_it_opens_is_measured_once(tmp_path, measured):
    run, real = copy_run(tmp_path / "run", 100), job.open_checkpoint
    (run / FIRST_SAVE.name / "metadata.json").unlink()

    def finish_and_open(path, **keywords):
        if not (path / "metadata.json").exists():
            shutil.copy(FIRST_SAVE / "metadata.json", path)
        return real(path, **keywords)

    with mock.patch.object(job, "open_checkpoint", finish_and_open):
        evaluate(tmp_path / "out", run, *DATA, "--watch", "--iterations", ":100")
    assert measured == [(100, VALID)]


def test_samples_are_those_of_generate_whatever_else_is_measured(tmp_path):
    words = STORIES / "checkpoint", "--iterations", ":200", "--prompts", STORIES / "prompts.txt"
    rows = evaluate(tmp_path, *words, *DATA, "--temperature", 3)
    for row in rows:
        with megarun.load(row["path"]) as llm:
            for sample in row["samples"]:
                (own,) = llm.generate(sample["prompt"], seed=sample["seed"], temperature=3)
                assert (sample["text"], sample["token_ids"]) == (own.text, own.token_ids)
    first, second = ([sample["seed"] for sample in row["samples"]] for row in rows)
    assert first == second and len(set(first)) == 2


def test_two_jobs_cannot_share_a_folder(tmp_path):
    with locked(tmp_path):
        run = run_megarun("eval", FIRST_SAVE, *DATA, "--out", tmp_path)
    assert "another eval is writing" in run.stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"format_version": 2}\n', "has format version 2"), ('{"a": 1}\n', "is not a result")],
)
def test_other_results_are_left_alone(text, message, tmp_path):
    (tmp_path / "results.jsonl").write_text(text)
    assert message in run_megarun("eval", FIRST_SAVE, *DATA, "--out", tmp_path).stderr
    assert (tmp_path / "results.jsonl").read_text() == text


def test_results_of_version_1_open_and_resume(tmp_path, measured):
    stored = [json.loads(line) for line in (STORED / "results-v1.jsonl").read_text().splitlines()]
    run, out = copy_run(tmp_path / "run", 100, 200), tmp_path / "out"
    out.mkdir()
    moved = [row | {"run": str(run), "path": str(run / Path(row["path"]).name)} for row in stored]
    (out / "results.jsonl").write_text("".join(json.dumps(row) + "\n" for row in moved))
    (out / "report.html").write_text("<title>run · megarun eval</title>")  # as 0.2.0 marked it
    assert Results(out).rows() == moved
    stamps = {row["path"]: row["stamp"] for row in moved}
    reviewed = [row | {"megarun": megarun.__version__} for row in moved]
    with mock.patch.object(job, "stamp_of", lambda path: stamps[str(path)]):
        assert evaluate(out, run, *DATA, "--prompts", STORIES / "prompts.txt") == reviewed
    assert not measured
    assert stored[0]["samples"][0]["prompt"] in (out / "report.html").read_text()


def test_a_stored_measurement_that_was_replaced_comes_back(tmp_path, measured):
    row = json.loads((STORED / "results-v1-earlier.jsonl").read_text())
    run, out = copy_run(tmp_path / "run", 100), tmp_path / "out"
    out.mkdir()
    row |= {"run": str(run), "path": str(run / "iter_0000100")}
    (out / "results.jsonl").write_text(json.dumps(row) + "\n")
    with mock.patch.object(job, "stamp_of", lambda path: row["stamp"]):
        (again,) = evaluate(out, run, *DATA, "--seq-length", 32)
    assert again["data"][VALID]["loss"] == 0.5069446950441315
    assert not measured
