"""New weights while serving, and adapters as model names."""

import copy
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import megarun
from megarun.jobs.batch.openai_rows import start_request
from megarun.server.settings import Login
from megarun.server.updates import steps_to_follow
from support.fixtures import Fixture
from support.processes import wait_until
from support.serving import LONG_ANSWER, NAME, PROMPT, Client, events, send_without_reading
from support.trainers import with_lora

COMPLETIONS, WEIGHTS = "/v1/completions", "/v1/weights"
SHORT_ANSWER = LONG_ANSWER | {"max_tokens": 12}


@pytest.fixture
def own_llm(run):
    with megarun.load(run, device="cpu", cache_tokens=16384) as loaded:
        yield loaded


def answer(client, is_streamed=False):
    """The versions that it names, and its ids."""
    reply = client.post(COMPLETIONS, json=SHORT_ANSWER | {"stream": is_streamed})
    assert reply.status_code == 200, reply.text
    pieces = list(events(reply)) if is_streamed else [reply.json()]
    token_ids = [i for piece in pieces for i in piece["choices"][0]["token_ids"]]
    return {piece["weights_version"] for piece in pieces}, token_ids


@pytest.mark.slow
def test_updates_under_load_drop_and_mix_nothing(own_llm, start_server, run, reference, trained):
    shutil.copytree(trained.folder, run / "checkpoint-2")
    server, client = start_server(own_llm, allow_updates=run)
    expected = {"1": reference.generate(PROMPT, 12), "2": trained.generate(PROMPT, 12)}
    is_over, seen = threading.Event(), set()

    def keep_asking(is_streamed):
        with Client(server.url) as own:
            while not is_over.is_set():
                (version,), token_ids = answer(own, is_streamed)
                assert token_ids == expected[version[-1]]
                seen.add(version)

    with ThreadPoolExecutor() as threads:
        askers = [threads.submit(keep_asking, number % 2 == 0) for number in range(4)]
        try:
            for step, save in enumerate("212121"):
                version = f"{step}/{save}"
                reply = client.ask(WEIGHTS, path=f"checkpoint-{save}", version=version)
                assert reply["weights_version"] == version
                assert answer(client) == ({version}, expected[save])
        finally:
            is_over.set()
    assert [asker.result() for asker in askers] and len(seen) > 2
    reply = client.post("/api", json={"prompts": ["a"], "tokens_to_generate": 1})
    assert reply.headers["X-Weights-Version"] == "5/1"
    assert client.ask("/v1/score", prompt=PROMPT)["weights_version"] == "5/1"
    server.stop()


@pytest.mark.slow
def test_a_paused_stream_does_not_hold_up_an_update(own_llm, start_server, run):
    server, client = start_server(own_llm, allow_updates=run, name="m" * 2**13)
    fields = LONG_ANSWER | {"max_tokens": 250, "n": 32, "stream": True}
    with send_without_reading(server.port, COMPLETIONS, **fields):
        wait_until(lambda: any(call.is_paused for call in list(server.service.engine._running)))
        assert client.ask(WEIGHTS, path=str(run))["version"] == "checkpoint-1"
        assert own_llm.stats.num_new_tokens == 250 * 32
    server.stop()


def test_who_may_update_and_from_where(own_llm, start_server, client, run, reference, trained):
    assert "--allow-updates" in client.refusal(WEIGHTS, 403, path=str(trained.folder))
    server, client = start_server(own_llm, allow_updates=run, login=Login("sesame"))
    client.refusal(WEIGHTS, 401, path="checkpoint-1")
    client.auth = ("", "sesame")
    (run / "link").symlink_to(trained.folder)
    (run / "holds-a-link").mkdir()
    (run / "holds-a-link/model.safetensors").symlink_to(trained.folder / "model.safetensors")
    sibling = shutil.copytree(trained.folder, run.with_name("run2"))
    for path in (trained.folder, sibling, "../run2", "link", "holds-a-link", "../absent"):
        assert "outside" in client.refusal(WEIGHTS, 403, path=str(path))
    (run / "empty").mkdir()
    for path in ("empty", "org/name", "a\0", "a" * 300):
        client.refusal(WEIGHTS, path=path)
    assert answer(client) == ({"checkpoint-1"}, reference.generate(PROMPT, 12))
    server.stop()


def test_info_follows_an_update_from_another_run(own_llm, start_server, run, trained, tmp_path):
    first = run / "checkpoint-1"
    other = shutil.copytree(trained.folder, tmp_path / "other/checkpoint-1")
    server, client = start_server(own_llm, allow_updates=tmp_path)
    client.refusal(WEIGHTS, path="absent")
    assert client.get("/info").json()["path"] == str(first)
    client.ask(WEIGHTS, path="other/checkpoint-1", version="best")
    info = client.get("/info").json()
    assert (info["name"], info["version"], info["path"]) == (NAME, "best", str(other))
    assert info["summary"]["path"] == str(first)
    server.stop()


def test_folders_may_start_at_home(own_llm, start_server, run, monkeypatch):
    monkeypatch.setenv("HOME", str(run.parent))
    server, client = start_server(own_llm, allow_updates="~/run", follow="~/run")
    assert client.ask(WEIGHTS, path="checkpoint-1", version="again")["version"] == "again"
    server.stop()


def test_a_refused_path_aborts_nothing(own_llm, start_server, run, reference):
    server, client = start_server(own_llm, allow_updates=run)
    client.ask("/pause?mode=keep")
    with ThreadPoolExecutor() as threads, Client(server.url) as other:
        waiting = threads.submit(answer, other)
        wait_until(lambda: server.service.engine._running)
        client.refusal("/update_weights_from_disk", model_path="absent", abort_all_requests=True)
        client.ask("/resume")
        assert waiting.result() == ({"checkpoint-1"}, reference.generate(PROMPT, 12))
    server.stop()


def test_a_saves_other_files_must_be_inside_too(own_llm, start_server, trained, tmp_path):
    step = tmp_path / "global_step_5"
    allowed = step / "actor/extra"
    shutil.copytree(trained.folder, step / "actor/huggingface")
    shutil.copytree(trained.folder, allowed / "linked")
    (allowed / "linked/model.safetensors").unlink()
    (allowed / "linked/model.safetensors").symlink_to(trained.folder / "model.safetensors")
    (allowed / "optim").mkdir()
    adapter = Fixture("nemo2-llama32-lora").path
    copied = shutil.copytree(adapter, allowed / "lora/checkpoints/lora--step=1")
    base = {"model_ckpt_path": str(Fixture("nemo2-llama32-tp2").path)}
    (copied / "weights/adapter_metadata.json").write_text(json.dumps(base))
    server, client = start_server(own_llm, allow_updates=allowed)
    for path in ("linked/config.json", "optim", "lora"):
        assert "outside" in client.refusal(WEIGHTS, 403, path=path)
    assert own_llm.version == "checkpoint-1"
    server.stop()


@pytest.mark.slow
def test_an_adapter_takes_its_base_from_outside(own_llm, start_server, reference, tmp_path):
    adapted = with_lora(copy.deepcopy(reference.model))
    adapted.save_pretrained(tmp_path / "weights/pirate")
    expected = replace(reference, model=adapted.merge_and_unload()).generate(PROMPT, 12)
    server, client = start_server(own_llm, allow_updates=tmp_path / "weights")
    client.ask(WEIGHTS, path="pirate")
    assert answer(client) == ({"pirate"}, expected)
    server.stop()


@pytest.mark.slow
def test_following_a_nemo_run(start_server, tmp_path):
    save, saves = Fixture("nemo2-llama32-tp2").path, tmp_path / "run/checkpoints"
    shutil.copytree(save, saves / "gpt--step=9")
    with megarun.load(saves.parent, device="cpu", cache_tokens=2048) as llm:
        server, _ = start_server(llm, follow=saves.parent, follow_seconds=0.05)
        shutil.copytree(save, tmp_path / "draft").rename(saves / "gpt--step=10")
        wait_until(lambda: llm.version == "gpt--step=10")
        server.stop()
    assert not steps_to_follow(saves / "gpt--step=10")


@pytest.mark.slow
def test_following_a_run(own_llm, start_server, run, trained, tmp_path, caplog):
    server, client = start_server(own_llm, follow=run, follow_seconds=0.05)
    config = copy.deepcopy(trained.model.config)
    config.intermediate_size *= 2
    type(trained.model)(config).save_pretrained(tmp_path / "wider")
    trained.tokenizer.save_pretrained(tmp_path / "wider")
    (tmp_path / "wider").rename(run / "checkpoint-2")
    wait_until(lambda: "Cannot follow" in caplog.text)
    assert answer(client)[0] == {"checkpoint-1"}

    unfinished = shutil.copytree(trained.folder, tmp_path / "draft") / "model.safetensors"
    unfinished.write_bytes(unfinished.read_bytes()[:-100])
    unfinished.parent.rename(run / "checkpoint-4")
    shutil.copytree(trained.folder, tmp_path / "draft").rename(run / "checkpoint-3")
    wait_until(lambda: own_llm.version == "checkpoint-3")
    assert answer(client) == ({"checkpoint-3"}, trained.generate(PROMPT, 12))
    shutil.copy(trained.folder / "model.safetensors", run / "checkpoint-4")
    wait_until(lambda: own_llm.version == "checkpoint-4")
    server.stop()


@pytest.mark.slow
def test_an_adapter_is_a_model_name(start_server, reference, tmp_path):
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=["v_proj", "up_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(copy.deepcopy(reference.model), config)
    adapted.save_pretrained(tmp_path)
    expected = replace(reference, model=adapted.merge_and_unload())
    assert expected.generate(PROMPT, 12) != reference.generate(PROMPT, 12)
    with megarun.load(reference.folder, device="cpu", adapters={"pirate": tmp_path}) as llm:
        server, client = start_server(llm)
        assert [model["id"] for model in client.get("/v1/models").json()["data"]] == [
            NAME,
            "pirate",
        ]
        for name, model in {"pirate": expected, NAME: reference}.items():
            reply = client.ask(COMPLETIONS, model=name, **SHORT_ANSWER)
            assert reply["model"] == name
            assert reply["choices"][0]["token_ids"] == model.generate(PROMPT, 12)
            (score,) = client.ask("/v1/score", model=name, prompt=PROMPT)["scores"]
            logprobs = model.logprobs(reference.encode(PROMPT))
            assert score["logprobs"][1:] == pytest.approx(logprobs, abs=1e-4)
        assert "'pirate'" in client.refusal(COMPLETIONS, 404, model="pirat", **SHORT_ANSWER)
        server.stop()

        def adapter_in_batch(name):
            row = {"body": {"model": name, "prompt": PROMPT, "max_tokens": 1}}
            return start_request(llm, row, megarun.Options(), True).tasks[0].options.adapter

        names = "pirate", None, f"org/{reference.folder.name}"
        assert list(map(adapter_in_batch, names)) == ["pirate", None, None]
        with pytest.raises(megarun.OptionError, match="pirate"):
            adapter_in_batch("pirat")
