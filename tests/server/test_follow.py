"""A followed run whose saves are withdrawn, rewritten or left unfinished."""

import copy
import shutil
import threading
from dataclasses import replace

import pytest

import megarun
from megarun.checkpoint import loader
from megarun.engine.runner.worker import Worker
from megarun.server import updates
from support.processes import wait_until
from support.s3 import mock_s3
from support.serving import LONG_ANSWER, PROMPT, megarun_serve

pytestmark = pytest.mark.slow


@pytest.fixture
def follower(run, start_server):
    with megarun.load(run, device="cpu", cache_tokens=2048) as llm:
        server, client = start_server(llm, follow=run, follow_seconds=0.05)
        yield client
        server.stop()


def answer(client):
    reply = client.post("/v1/completions", json=LONG_ANSWER | {"max_tokens": 12})
    found = reply.json()
    return "choices" in found and (found["weights_version"], found["choices"][0]["token_ids"])


def publish(source, step):
    shutil.copytree(source.folder, step.with_name("draft")).rename(step)


def after_taking(monkeypatch, act):
    """Once, when the weights are partly those of the new save."""
    take, has_acted = Worker._take, threading.Event()

    def take_in_two(worker, tensors):
        names = list(tensors)
        take(worker, {name: tensors[name] for name in names[:-1]})
        if not has_acted.is_set():
            try:
                act()
            finally:
                has_acted.set()
        take(worker, {names[-1]: tensors[names[-1]]})

    monkeypatch.setattr(Worker, "_take", take_in_two)
    return has_acted


def test_health_holds_through_an_update(follower, run, trained, monkeypatch):
    statuses = []
    has_acted = after_taking(
        monkeypatch, lambda: statuses.append(follower.get("/health").status_code)
    )
    publish(trained, run / "checkpoint-2")
    wait_until(has_acted.is_set)
    assert statuses == [200]
    assert answer(follower) == ("checkpoint-2", trained.generate(PROMPT, 12))


def test_a_save_that_is_withdrawn_in_mid_read(follower, run, reference, trained, monkeypatch):
    def withdraw():
        (run / "checkpoint-2/model.safetensors").write_bytes(b"")
        shutil.rmtree(run / "checkpoint-2")

    has_acted = after_taking(monkeypatch, withdraw)
    publish(trained, run / "checkpoint-2")
    wait_until(has_acted.is_set)
    wait_until(lambda: answer(follower))
    assert answer(follower) == ("checkpoint-1", reference.generate(PROMPT, 12))
    assert follower.get("/health").status_code == 200


def test_a_rewritten_save_is_taken(follower, run, trained):
    shutil.copy(trained.folder / "model.safetensors", run / "checkpoint-1")
    expected = "checkpoint-1", trained.generate(PROMPT, 12)
    wait_until(lambda: answer(follower) == expected)


def test_a_run_in_a_store_is_followed_through_an_outage(
    reference, trained, start_server, monkeypatch, caplog
):
    with mock_s3(monkeypatch) as s3:
        s3.put(reference.folder, "s3://runs/a/checkpoint-1")
        with megarun.load("s3://runs/a", device="cpu", cache_tokens=2048) as llm:
            server, client = start_server(llm, follow="s3://runs/a", follow_seconds=0.05)
            s3.fault = lambda method, path: method != "PUT" and "deny"
            s3.put(trained.folder, "s3://runs/a/checkpoint-2")
            wait_until(lambda: "access is denied" in caplog.text)
            assert answer(client) == ("checkpoint-1", reference.generate(PROMPT, 12))
            s3.fault = lambda method, path: None
            wait_until(lambda: llm.version == "checkpoint-2")
            assert answer(client) == ("checkpoint-2", trained.generate(PROMPT, 12))
            server.stop()


def test_an_unfinished_save_is_parsed_only_when_it_changes(run, trained, monkeypatch):
    follower, parsed = updates._Follower(run, loader.open_checkpoint(run)), []
    is_whole = loader._is_whole
    monkeypatch.setattr(loader, "_is_whole", lambda path: parsed.append(path) or is_whole(path))
    publish(trained, step := run / "checkpoint-2")
    (step / "model.safetensors").write_bytes(b"")
    assert [follower.next_save() for _ in range(3)] == [None] * 3
    shutil.copy(trained.folder / "model.safetensors", step)
    assert follower.next_save().path == step
    assert parsed == [step, step]


def test_the_mean_that_was_loaded_is_not_read_again(run, trained):
    publish(trained, run / "checkpoint-2")
    assert updates._Follower(run, loader.open_checkpoint(run, average=2)).next_save() is None


def test_a_followed_mean_slides(run, reference, trained, tmp_path):
    mean = replace(reference, model=copy.deepcopy(reference.model))
    for ours, theirs in zip(mean.model.parameters(), trained.model.parameters(), strict=True):
        ours.add_(theirs).div_(2)
    publish(trained, run / "checkpoint-2")
    flags = "--average", 2, "--follow", "--device", "cpu", "--cache-tokens", 2048
    with megarun_serve(tmp_path / "log", run, *flags) as served:
        first = "mean(checkpoint-1,checkpoint-2)", mean.generate(PROMPT, 12)
        assert answer(served.client) == first
        publish(trained, run / "checkpoint-3")
        second = "mean(checkpoint-2,checkpoint-3)", trained.generate(PROMPT, 12)
        wait_until(lambda: answer(served.client) == second)
        assert served.client.get("/info").json()["path"] == str(run / "checkpoint-3")
