"""Many clients at once, some of them slow or gone."""

import http.client
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tritonclient.grpc
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException

import megarun
from support.processes import wait_until
from support.serving import (
    LONG_ANSWER,
    NAME,
    PROMPT,
    TRITON_GENERATE,
    Client,
    error_message,
    send_without_reading,
    triton_inputs,
)

SHORT_ANSWER = LONG_ANSWER | {"max_tokens": 5}
LONG_REQUESTS = {
    "whole": ("/v1/completions", LONG_ANSWER),
    "streamed": ("/v1/completions", LONG_ANSWER | {"stream": True, "n": 2}),
    "nemo": ("/generate", {"sentences": [PROMPT] * 2, "tokens_to_generate": 4000, "greedy": True}),
    "beams": ("/api", {"prompts": [PROMPT], "tokens_to_generate": 4000, "beam_width": 2}),
    "triton": (TRITON_GENERATE, {"prompts": PROMPT, "max_length": 4000}),
}


def assert_soon_freed(client, llm):
    num_steps = llm.stats.num_steps
    names = ("sequences_admitted", "sequences_running", "sequences_waiting", "cache_blocks_used")
    wait_until(lambda: not any(client.metric(f"megarun_{name}") for name in names))
    assert llm.stats.num_steps - num_steps < 50


@pytest.mark.parametrize("kind", LONG_REQUESTS)
def test_a_client_that_leaves_is_cancelled(start_server, llm, slow_engine, kind):
    path, fields = LONG_REQUESTS[kind]
    server, client = start_server()
    with send_without_reading(server.port, path, **fields):
        wait_until(lambda: client.metric("megarun_cache_blocks_used"))
    assert_soon_freed(client, llm)
    assert client.metric('megarun_requests_total{status="499"}') == 1


def test_a_grpc_client_that_leaves_is_cancelled(server, client, llm, slow_engine):
    inputs = triton_inputs(tritonclient.grpc, prompts=[PROMPT], max_length=[4000])
    with tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{server.grpc_port}") as triton:
        call = triton.async_infer(NAME, inputs, lambda result, error: None)
        wait_until(lambda: client.metric("megarun_cache_blocks_used"))
        call.cancel()
        assert_soon_freed(client, llm)


def test_every_protocol_shares_the_batch(server, client, llm, slow_engine):
    connections = [send_without_reading(server.port, p, **f) for p, f in LONG_REQUESTS.values()]
    wait_until(lambda: client.metric("megarun_sequences_running") == 8)
    before = llm.stats
    wait_until(lambda: llm.stats.num_steps >= before.num_steps + 5)
    after = llm.stats
    for connection in connections:
        connection.close()
    assert after.num_new_tokens - before.num_new_tokens > 5 * (after.num_steps - before.num_steps)


def test_a_crowd_gets_the_answers_that_each_would_alone(server, reference):
    def ask(index):
        with Client(server.url) as client:
            fields = {"prompt": [5, 6 + index], "max_tokens": 8 + index, "temperature": index % 2}
            (choice,) = client.ask("/v1/completions", seed=index, logprobs=1, **fields)["choices"]
            return choice

    with ThreadPoolExecutor(16) as threads:
        together = list(threads.map(ask, range(16)))
    assert together == list(map(ask, range(16)))
    assert together[2]["token_ids"] == reference.generate([5, 8], 10)


def test_a_full_queue(start_server, llm, slow_engine):
    server, client = start_server(max_queue=2, grpc_port=0)
    with send_without_reading(server.port, "/v1/completions", **LONG_ANSWER, n=2):
        wait_until(lambda: client.metric("megarun_sequences_admitted") == 2)
        for path, fields in [*LONG_REQUESTS.values(), ("/v1/score", {"prompt": PROMPT})]:
            reply = client.post(path, json=fields)
            assert "full" in error_message(reply, 429) and reply.headers["Retry-After"] == "1"
        with (
            tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{server.grpc_port}") as triton,
            pytest.raises(InferenceServerException, match="RESOURCE_EXHAUSTED"),
        ):
            triton.infer(NAME, triton_inputs(tritonclient.grpc, prompts=[PROMPT]))
        assert client.get("/health").status_code == 200
        assert client.metric('megarun_requests_total{status="429"}') == 7
    assert_soon_freed(client, llm)
    client.ask("/v1/completions", **SHORT_ANSWER, n=2)


def test_a_slow_reader_holds_up_nobody_and_loses_nothing(start_server, llm, reference):
    # Each event repeats the name, so that this answer is larger than the sockets' buffers.
    server, client = start_server(name="m" * 2**18)
    num_tokens, fields = llm.stats.num_new_tokens, LONG_ANSWER | {"max_tokens": 100, "stream": True}
    with send_without_reading(server.port, "/v1/completions", **fields) as connection:
        wait_until(lambda: llm.stats.num_new_tokens == num_tokens + 100)
        (other,) = client.ask("/v1/completions", **SHORT_ANSWER)["choices"]
        assert other["text"] == reference.text(PROMPT, 5)
        assert client.metric("megarun_sequences_admitted") == 1
        assert client.metric("megarun_cache_blocks_used") == 0
        reply = http.client.HTTPResponse(connection)
        reply.begin()
        *events, _ = reply.read().split(b"data: ")[1:]
    token_ids = [i for event in events for i in json.loads(event)["choices"][0]["token_ids"]]
    assert token_ids == reference.generate(PROMPT, 100)


def test_a_prompt_that_is_slow_to_tokenise_holds_up_nobody(server, client, llm, monkeypatch):
    encode, has_begun, may_end = llm.tokenizer.encode, threading.Event(), threading.Event()

    def slow_encode(text, *arguments, **keywords):
        if text == "huge":
            has_begun.set()
            may_end.wait()
        return encode(text, *arguments, **keywords)

    monkeypatch.setattr(llm.tokenizer, "encode", slow_encode)
    with send_without_reading(server.port, "/api", prompts=["huge"]):
        try:
            assert has_begun.wait(60)
            assert client.ask("/v1/completions", **SHORT_ANSWER)["usage"]["completion_tokens"] == 5
        finally:
            may_end.set()


def test_metrics(start_server, reference):
    """Two answers of 200 tokens do not fit this cache together."""
    with megarun.load(reference.folder, device="cpu", cache_tokens=384, max_length=384) as tight:
        server, client = start_server(tight)
        fields = LONG_ANSWER | {"prompt": list(range(100, 170)), "max_tokens": 200}
        client.ask("/v1/completions", **fields | {"max_tokens": 1})
        client.ask("/v1/completions", **fields, n=2)
        client.refusal("/api")
        families = text_string_to_metric_families(client.get("/metrics").text)
        server.stop()
    values = {
        sample.name.removeprefix("megarun_") + sample.labels.get("status", ""): sample.value
        for family in families
        for sample in family.samples
    }
    counts = {
        "requests_total200": 2,
        "requests_total400": 1,
        "prompt_tokens_total": 140,
        "cache_hit_tokens_total": 64,  # whole blocks only
        "generated_tokens_total": 401,
        "time_to_first_token_seconds_count": 3,
        "time_per_token_seconds_count": 2,
        "sequences_waiting": 0,
        "cache_blocks_used": 0,
    }
    assert {name: values[name] for name in counts} == counts
    assert values["preemptions_total"] > 0 and values["cache_blocks"] > 0
