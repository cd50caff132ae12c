"""TRL's own clients, and the requests of slime and prime-rl as their source makes them."""

import base64
import copy
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

import megarun
from megarun.server.routes import trainers
from support.fixtures import DEEPSEEK
from support.processes import wait_until
from support.serving import LONG_ANSWER, NAME, PROMPT, Client, error_message, events
from support.trainers import with_lora

SLIME_SAMPLING = {
    "temperature": 0.7,
    "top_p": 1.0,
    "top_k": -1,
    "max_new_tokens": 12,
    "stop": None,
    "stop_token_ids": None,
    "skip_special_tokens": False,
    "no_stop_trim": True,
    "spaces_between_special_tokens": False,
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return tmp_path_factory.mktemp("run")


@pytest.fixture(scope="module")
def trained(reference, run):
    model = copy.deepcopy(reference.model)
    model.model.layers[0].mlp.down_proj.weight.neg_()
    model.save_pretrained(run / "step_1")
    return replace(reference, model=model)


@pytest.fixture(scope="module")
def adapted(reference, run):
    model = with_lora(copy.deepcopy(reference.model), target_modules=["v_proj", "up_proj"])
    model.save_pretrained(run / "lora")
    return replace(reference, model=model.merge_and_unload().requires_grad_(False))


@pytest.fixture
def llm(reference):
    """With slow steps, so that a call finds a request still running."""
    with megarun.load(reference.folder, cache_tokens=16384, speculate="off") as loaded:
        engine, step = loaded.driver.engine, loaded.driver.engine.step
        engine.step = lambda: time.sleep(0.003) or step()
        yield loaded


@pytest.fixture
def client(start_server, run):
    return start_server(allow_updates=run, shutdown_seconds=1)[1]


@pytest.fixture
def begin(client, llm):
    """Sends a request from another thread, and waits for its first tokens."""

    def post(path, fields):
        with Client(client.url) as own:
            return own.post(path, json=fields)

    def start(path, **fields):
        before = llm.stats.num_new_tokens
        reply = threads.submit(post, path, fields)
        wait_until(lambda: llm.stats.num_new_tokens > before + 2)
        return reply

    with ThreadPoolExecutor() as threads:
        yield start
        llm.abort_all()


@pytest.fixture
def trl(client, monkeypatch):
    """The plain client and the async trainer's. Only their weight transfer needs vLLM itself."""
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("no_proxy", "*")
    import accelerate
    from trl.generation import async_vllm_client, vllm_client

    accelerate.PartialState(cpu=True)  # for its logger
    monkeypatch.setattr(vllm_client, "is_vllm_available", lambda: True)
    plain = vllm_client.VLLMClient(client.url)
    with plain.session:
        yield plain, async_vllm_client.AsyncVLLMClient(client.url, timeout=60)


def logprobs_of(model, prompt, token_ids, temperature=1.0):
    table = (model.table(prompt + token_ids)[len(prompt) - 1 : -1] / temperature).log_softmax(-1)
    return pytest.approx(table[range(len(token_ids)), token_ids].tolist(), abs=2e-4)


@pytest.mark.slow
def test_trl_generates_and_scores_as_a_teacher(trl, reference, monkeypatch):
    (plain, _), prompt = trl, reference.encode(PROMPT)
    outputs = [plain.generate([prompt], n=2, max_tokens=6)]
    for has_new_entries in (False, True):
        monkeypatch.setattr("trl.generation.vllm_client._HAS_GENERATE_LOGPROBS", has_new_entries)
        outputs.append(plain.generate([prompt], features=[None], n=2, max_tokens=6))
    outputs.append(plain.chat([[{"role": "user", "content": "Hi"}]], n=2, max_tokens=6))
    for output in outputs:
        assert len(output["completion_ids"]) == 2
        for token_ids, rows in zip(output["completion_ids"], output["logprobs"], strict=True):
            expected = logprobs_of(reference, output["prompt_ids"][0], token_ids)
            assert [logprob for (logprob,) in rows] == expected

    scored = plain.get_sequence_logprobs([prompt], [2], top_logprobs=3)
    assert scored["logprob_token_ids"] == [reference.table(prompt)[1:-1].topk(3).indices.tolist()]
    actual = [logprob for (logprob,) in scored["actual_logprobs"][0]]
    assert actual == logprobs_of(reference, prompt[:2], prompt[2:])
    assert plain.get_world_size() == 1
    plain.reset_prefix_cache()


@pytest.mark.slow
def test_trl_pauses_loads_an_adapter_and_resumes(trl, client, begin, llm, reference, adapted, run):
    plain, of_async = trl
    of_async.wait_for_server_ready()
    assert (of_async.get_dtype(), of_async.get_max_model_len()) == ("torch.float32", 4096)
    assert of_async.get_server_info()["lora_config"]["max_lora_rank"] >= 4
    running = begin("/v1/completions", **LONG_ANSWER | {"max_tokens": 150, "stream": True})
    of_async.pause()
    num_steps = llm.stats.num_steps
    of_async.load_lora_adapter("policy-v1", str(run / "lora"))
    assert (llm.stats.num_steps, llm.stats.num_running) == (num_steps, 1)
    of_async.resume()
    token_ids = [i for each in events(running.result()) for i in each["choices"][0]["token_ids"]]
    assert token_ids == reference.generate(PROMPT, 150)

    plain.load_lora_adapter("policy-v2", str(run / "lora"))
    for plain.model in ("policy-v1", "policy-v2"):
        (token_ids,) = plain.generate([PROMPT], temperature=0, max_tokens=12)["completion_ids"]
        assert token_ids == adapted.generate(PROMPT, 12) != reference.generate(PROMPT, 12)
        plain.unload_lora_adapter(plain.model)
        client.refusal("/v1/completions", 404, model=plain.model, prompt=PROMPT)


def test_a_prompts_tokens_have_their_true_ranks(client, reference):
    prompt = reference.encode(PROMPT)
    reply = client.ask("/v1/completions", prompt=prompt, max_tokens=1, prompt_logprobs=1)
    entries, orders = reply["choices"][0]["prompt_logprobs"], (-reference.table(prompt)).argsort()
    for token_id, entry, order in zip(prompt[1:], entries[1:], orders.tolist(), strict=False):
        assert entry[str(token_id)]["rank"] == 1 + order.index(token_id)


def test_processed_logprobs_for_every_request(start_server, reference):
    _, client = start_server(logprobs_mode="processed_logprobs")
    reply = client.ask("/v1/completions", prompt=PROMPT, max_tokens=5, temperature=0.5, logprobs=0)
    (choice,) = reply["choices"]
    expected = logprobs_of(reference, reference.encode(PROMPT), choice["token_ids"], 0.5)
    assert choice["logprobs"]["token_logprobs"] == expected


def test_prime_rl_updates_under_a_rollout(client, begin, reference, trained, run):
    prompt, params = reference.encode(PROMPT), {"max_tokens": 150, "logprobs": 1}
    running = begin("/inference/v1/generate", token_ids=prompt, sampling_params=params)
    client.ask("/pause?mode=keep&clear_cache=false")
    client.ask("/update_weights", weight_dir=str(run / "step_1"))
    assert client.get("/is_paused").json() == {"is_paused": True}
    client.ask("/resume")
    (choice,) = running.result().json()["choices"]
    (_, _), (seam, version) = choice["weights_versions"]
    token_ids, logprobs = choice["token_ids"], [e["logprob"] for e in choice["logprobs"]["content"]]
    assert version == "step_1" and logprobs[:seam] == logprobs_of(
        reference, prompt, token_ids[:seam]
    )
    assert logprobs[seam:] == logprobs_of(trained, prompt + token_ids[:seam], token_ids[seam:])


def test_slime_rolls_out_aborts_and_updates(client, begin, reference, trained, run):
    prompt = reference.encode(PROMPT)

    def rollout(**params):
        sampling = SLIME_SAMPLING | params
        return {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}

    def check(output, model, ending):
        logprobs, token_ids, _ = zip(*output["meta_info"]["output_token_logprobs"], strict=True)
        assert list(logprobs) == logprobs_of(model, prompt, list(token_ids), 0.7)
        assert output["text"] == reference.decode(token_ids, skip_special_tokens=False)
        assert output["meta_info"]["finish_reason"]["type"] == ending

    assert client.get("/health_generate").ok and client.get("/server_info").json()["tp_size"] == 1
    for filters in ({}, {"top_k": 5}):
        check(client.ask("/generate", **rollout(sampling_seed=1, **filters)), reference, "length")
    *_, last = events(client.post("/generate", json=rollout(sampling_seed=1) | {"stream": True}))
    check(last, reference, "length")

    for abort in ({"abort_all": True}, {"rid": "mine"}):
        running = begin("/generate", **rollout(max_new_tokens=4000, ignore_eos=True), rid="mine")
        client.ask("/abort_request", **abort)
        check(running.result().json(), reference, "abort")
    idle = {"loads": [{"num_running_reqs": 0, "num_waiting_reqs": 0}]}
    assert client.get("/v1/loads?include=core").json() == idle

    client.ask("/pause_generation")
    assert client.get("/flush_cache").ok
    client.ask("/update_weights_from_disk", model_path=str(run / "step_1"), weight_version="1")
    client.ask("/continue_generation")
    output = client.ask("/generate", **rollout(sampling_seed=1))
    check(output, trained, "length")
    assert output["meta_info"]["weight_version"] == "1"
    assert client.get("/get_weight_version").json()["weight_version"] == "1"


def test_slime_asks_a_teacher(client, reference):
    prompt, params = reference.encode(PROMPT), {"temperature": 0, "max_new_tokens": 0}
    fields = {"sampling_params": params, "return_logprob": True, "logprob_start_len": 0}
    rows = client.ask("/generate", input_ids=prompt, **fields)["meta_info"]["input_token_logprobs"]
    assert rows[0] == [None, prompt[0], None]
    assert [row[0] for row in rows[1:]] == logprobs_of(reference, prompt[:1], prompt[1:])
    for params in ({"n": 2}, {"custom_params": {"return_top_p_token_ids": True}}, {"beams": 2}):
        assert next(iter(params)) in client.refusal("/generate", text="a", sampling_params=params)


def test_slime_gets_routes_for_every_layer(start_server):
    with megarun.load(DEEPSEEK.path, cache_tokens=1024) as llm:
        server, client = start_server(llm)
        (result,) = llm.generate([1, 2, 3], max_tokens=2, temperature=0, expert_routes=True)
        fields = {"sampling_params": {"max_new_tokens": 2, "temperature": 0}}
        reply = client.ask("/generate", input_ids=[1, 2, 3], return_routed_experts=True, **fields)
        server.stop()
        routes = np.frombuffer(base64.b64decode(reply["meta_info"]["routed_experts"]), "<i4")
        routes = torch.tensor(routes).view(4, llm.checkpoint.config.num_layers, -1)
    assert routes[:, -len(result.expert_routes[0]) :].tolist() == result.expert_routes


def test_an_abort_is_an_error_where_a_protocol_has_no_word_for_it(client, begin):
    told = begin("/v1/completions", **LONG_ANSWER)
    client.ask("/pause")
    assert told.result().json()["choices"][0]["finish_reason"] == "abort"
    client.ask("/resume")
    untold = begin("/generate", sentences=[PROMPT], tokens_to_generate=4000, greedy=True)
    client.ask("/pause?mode=abort")
    assert "aborted" in error_message(untold.result(), 503)


def test_sleep_and_the_prefix_cache(client):
    def count_hits():
        reply = client.ask("/v1/completions", prompt=list(range(70)), max_tokens=1)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [count_hits(), count_hits()] == [0, 64]
    client.ask("/reset_prefix_cache")
    assert count_hits() == 0
    client.ask("/sleep?level=2")
    client.ask("/wake_up?tags=weights")
    assert client.get("/is_sleeping").json()["is_sleeping"] and client.get("/health").ok
    assert "asleep" in client.refusal("/v1/completions", 503, prompt=PROMPT)
    client.ask("/wake_up?tags=kv_cache")
    assert count_hits() == 0


def test_who_may_call_and_with_which_paths(client, start_server, reference, trained, adapted):
    _, closed = start_server()
    for route in trainers.router.routes:
        (method,) = route.methods
        assert "--allow-updates" in error_message(closed.request(method, route.path), 403)
    outside = str(reference.folder)
    client.refusal("/update_weights", 403, weight_dir=outside)
    client.refusal("/update_weights_from_disk", 403, model_path=outside)
    client.refusal("/v1/load_lora_adapter", 403, lora_name="a", lora_path=outside)
    assert "NCCL" in client.refusal("/update_weights", update_info={"names": []})
    assert "PEFT" in client.refusal("/v1/load_lora_adapter", lora_name="a", lora_path="step_1")
    assert "mode" in client.refusal("/pause?mode=soon")
    for _ in range(2):
        client.ask("/load_lora_adapter", lora_name="a", lora_path="lora")
    for name in ("a", NAME):
        assert "in use" in client.refusal("/v1/load_lora_adapter", lora_name=name, lora_path="lora")
    client.refusal("/v1/unload_lora_adapter", 404, lora_name="b")
