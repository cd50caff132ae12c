"""A run and its data in an object store, and a model on the hub."""

import pytest
from pytest import approx

from megarun.jobs.eval import job
from megarun.urls import as_path
from support.commands import run_megarun
from support.evaluating import (
    FIRST_SAVE,
    MASKED,
    STORIES,
    VALID,
    copy_run,
    evaluate,
    megatrons_loss,
    results_in,
    write_indexed,
)
from support.fixtures import Fixture
from support.hub import mock_hub
from support.s3 import mock_s3

ALL_MASKS = "reset_position_ids reset_attention_mask eod_mask_loss"


@pytest.fixture
def s3(monkeypatch):
    with mock_s3(monkeypatch) as store:
        yield store


@pytest.mark.parametrize(("run", "masks"), [(STORIES, ""), (MASKED, ALL_MASKS)], ids=["a", "b"])
def test_a_run_in_a_store_has_megatrons_loss(run, masks, s3, tmp_path):
    url = s3.put(run, "s3://runs/a")
    words = f"{url}/checkpoint", "--data", f"{url}/{VALID}"
    rows = evaluate(tmp_path, *words)
    assert rows
    for row in rows:
        assert row["path"] == f"{url}/checkpoint/iter_{row['iteration']:07d}"
        expected = megatrons_loss(run, row["iteration"], masks)["loss"]
        assert row["data"][VALID]["loss"] == approx(expected, abs=1e-5)
    s3.requests.clear()
    assert evaluate(tmp_path, *words) == rows
    assert not s3.bytes_read(".distcp")


def test_a_run_in_a_store_is_watched(s3, tmp_path, monkeypatch):
    url = s3.put(copy_run(tmp_path / "a", 100).parent, "s3://runs/a") + "/checkpoint"

    def train(seconds):
        s3.put(STORIES / "checkpoint/iter_0000200", f"{url}/iter_0000200")
        s3.client.pipe_file(f"{url}/latest_checkpointed_iteration.txt", b"200")

    monkeypatch.setattr(job, "sleep", train)
    words = url, "--data", STORIES / VALID, "--watch", "--iterations", ":200"
    losses = [row["data"][VALID]["loss"] for row in evaluate(tmp_path / "out", *words)]
    assert losses == approx([megatrons_loss(STORIES, i)["loss"] for i in (100, 200)], abs=1e-5)


def test_a_rewritten_save_has_another_stamp(s3):
    save, stamps = as_path("s3://runs/iter_0000001"), []
    for data in (b"one", b"one", b"two"):
        s3.client.pipe_file(f"{save}/file", data)
        stamps.append((job.stamp_of(save), job.modified_at(save)))
    assert stamps[0] == stamps[1] != stamps[2]


def test_a_hub_id_is_measured_under_its_name(tmp_path, monkeypatch):
    folder = Fixture("bridge-qwen3-v08").folder / "hf"
    words = "--data", write_indexed(tmp_path / "set", [range(40)]), "--seq-length", 16
    (local,) = evaluate(tmp_path / "local", folder, *words)
    with mock_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.folder = folder
        run = run_megarun("eval", "org/tiny", *words, "--revision=main", "--out", tmp_path / "out")
    assert "org/tiny" in run.stdout, run.stderr
    assert results_in(tmp_path / "out")[0]["data"] == local["data"]


def test_audit_reads_rollouts_from_a_store(s3):
    s3.client.pipe_file(
        "s3://runs/rollouts.jsonl", b'{"prompt_token_ids": [1], "token_ids": [2], "logprobs": [-1]}'
    )
    run = run_megarun("audit", FIRST_SAVE, "s3://runs/rollouts.jsonl")
    assert "1 tokens in 1 rollouts" in run.stdout, run.stderr
