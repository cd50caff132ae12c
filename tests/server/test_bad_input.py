"""Limits and malformed requests. The figures are those of docs/server.md."""

import gzip
import json
import socket
import zlib

import grpc
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from megarun.protocols import nemo
from support.serving import (
    CONTEXT,
    INFER,
    NAME,
    PROMPT,
    TRITON_GENERATE,
    error_message,
    events,
    triton_inputs,
)

MIB = 2**20
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
PATHS = [COMPLETIONS, CHAT, "/v1/score", "/tokenize", "/generate", "/api", INFER, TRITON_GENERATE]
MESSAGES = [{"role": "user", "content": "a"}]
LONG_IDS = [5] * (CONTEXT - 1)


@pytest.mark.parametrize("path", PATHS)
def test_malformed_bodies(client, path):
    for body in (b"", b"{", b"[]", b"7", b'"\xff"', b'{"a": "\\ud800"}', b"[" * 100_000):
        error_message(client.post(path, data=body))
    error_message(client.post(path, data=b"{}", headers={"Content-Encoding": "gzip"}))
    error_message(client.post(path, data=b"{}", headers={"Content-Encoding": "br"}), 415)
    error_message(client.delete(path), 405)


def test_a_body_saved_by_a_windows_editor(client, reference):
    body = json.dumps({"prompt": "café"}, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    reply = client.post("/tokenize", data=body.encode("utf-8-sig"))
    assert reply.json()["tokens"] == reference.encode("café")
    assert "UTF-8" in error_message(client.post("/tokenize", data=body.encode("utf-16")))


@pytest.mark.parametrize("path", [COMPLETIONS, "/api", INFER])
def test_the_size_of_a_body(client, path):
    body = b" " * (16 * MIB + 1)
    for keywords in (
        {"data": iter([body])},  # chunked, so its length is not announced
        {"data": gzip.compress(body, 1), "headers": {"Content-Encoding": "gzip"}},
        {"data": zlib.compress(body, 1), "headers": {"Content-Encoding": "deflate"}},
    ):
        assert "16 MiB" in error_message(client.post(path, **keywords), 413)


def test_a_large_body_is_refused_before_it_is_sent(server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(
            b"PUT /api HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999999\r\n\r\n"
        )
        assert connection.recv(12) == b"HTTP/1.1 413"


@pytest.mark.parametrize(
    ("named", "path", "fields"),
    [
        ("prompts is 1025", COMPLETIONS, {"prompt": ["a"] * 1025}),
        ("prompts is 1025", TRITON_GENERATE, {"prompts": ["a"] * 1025}),
        ("128", "/generate", {"sentences": ["a"] * 129}),
        ("128", "/api", {"prompts": ["a"] * 129}),
        ("n is 257", CHAT, {"messages": MESSAGES, "n": 257}),
        ("limit is 4096", COMPLETIONS, {"prompt": ["a"] * 17, "n": 256, "stream": True}),
        ("num_beams is 129", COMPLETIONS, {"prompt": "a", "num_beams": 129}),
        ("beam_width is 129", "/api", {"prompts": ["a"], "beam_width": 129}),
        ("stop strings is 65", COMPLETIONS, {"prompt": "a", "stop": ["b"] * 65}),
        ("stop string is 1025", "/generate", {"sentences": ["a"], "end_strings": ["b" * 1025]}),
        ("stop_token_ids", COMPLETIONS, {"prompt": "a", "stop_token_ids": [5] * 4097}),
        ("logprobs is 129", COMPLETIONS, {"prompt": "a", "logprobs": 129}),
        ("n_top_logprobs is 129", TRITON_GENERATE, {"prompts": "a", "n_top_logprobs": 129}),
        ("4097 tokens", COMPLETIONS, {"prompt": [5] * 4097}),
        ("characters", COMPLETIONS, {"prompt": "a" * MIB}),
        ("characters", CHAT, {"messages": [{"role": "user", "content": "a" * MIB}]}),
        ("alternatives", "/v1/score", {"prompt": [LONG_IDS] * 9, "top_logprobs": 128}),
        # Each choice repeats its prompt.
        ("alternatives", COMPLETIONS, {"prompt": LONG_IDS, "n": 9, "echo": True, "logprobs": 128}),
        ("echo", COMPLETIONS, {"prompt": [LONG_IDS] * 9, "n": 256, "echo": True}),
        # Short rows are padded to the longest.
        ("all_probs", "/generate", {"sentences": [LONG_IDS] + [[5]] * 99, "all_probs": True}),
        (
            "all_probs",
            TRITON_GENERATE,
            {"prompts": ["a"] * 100, "max_length": [4000] + [1] * 99, "all_probs": [True] * 100},
        ),
        (
            "max_completion_tokens",
            CHAT,
            {"messages": MESSAGES, "max_tokens": 1, "max_completion_tokens": 2},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_past_a_limit_nothing_runs(client, llm, named, path, fields):
    num_steps = llm.stats.num_steps
    assert named in client.refusal(path, **fields)
    assert llm.stats.num_steps == num_steps


def test_a_bad_token_id_in_any_field_fails_alone(client, reference, slow_engine):
    good = {"prompt": PROMPT, "temperature": 0, "max_tokens": 20, "stream": True}
    with client.post(COMPLETIONS, json=good, stream=True) as running:
        for bad in (len(reference.tokenizer), -1, 2**64):
            for path, fields in [
                (COMPLETIONS, {"prompt": [[5], [5, bad]]}),
                (COMPLETIONS, {"prompt": "a", "stop_token_ids": [bad]}),
                (COMPLETIONS, {"prompt": "a", "logit_bias": {bad: 1}}),
                ("/generate", {"sentences": [[bad]]}),
                ("/api", {"prompts": ["a"], "beam_width": 2, "stop_token": bad}),
                ("/v1/score", {"prompt": [5], "context": [bad]}),
                ("/v1/step_rewards", {"prompt": [5, 6], "marker": 6, "reward_tokens": [5, bad]}),
                ("/detokenize", {"tokens": [bad]}),
            ]:
                assert str(bad) in client.refusal(path, **fields)
        text = "".join(event["choices"][0]["text"] for event in events(running))
    assert text == reference.text(PROMPT, 20)


def test_no_number_in_any_field_hurts_the_engine(client):
    paths = client.get("/openapi.json").json()["paths"]
    for path, base in {
        COMPLETIONS: {"prompt": "a", "max_tokens": 2},
        "/generate": {"sentences": ["a"], "tokens_to_generate": 2},
        "/api": {"prompts": ["a"], "tokens_to_generate": 2, "top_p": 0.5},
    }.items():
        schema = paths[path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        for name, field in schema["properties"].items():
            if "integer" in str(field) or "number" in str(field):
                for value in (-1, 2**31, 2**63, 10**400, 1e-320, 1e308, float("inf"), float("nan")):
                    reply = client.post(path, data=json.dumps(base | {name: value}))
                    assert reply.status_code in (200, 400), (path, name, value)
    assert client.get("/health").status_code == 200


def test_a_message_quotes_little_of_its_request(client, llm, monkeypatch):
    monkeypatch.setattr(llm.tokenizer, "chat_template", "{{ raise_exception(messages[0].role) }}")
    message = client.refusal(CHAT, messages=[{"role": "a" * MIB, "content": "b"}])
    assert "refused" in message and len(message) <= 1000


def test_a_fault_of_the_server_is_only_logged(client, monkeypatch, caplog):
    monkeypatch.setattr(nemo, "reply", lambda *_: 1 / 0)
    assert "division" not in client.refusal("/generate", 500, sentences=["a"], tokens_to_generate=1)
    assert "ZeroDivisionError" in caplog.text


def test_bad_grpc_messages(server):
    address = f"127.0.0.1:{server.grpc_port}"
    with grpc.insecure_channel(address) as channel, pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(b"\xff")
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    with tritonclient.grpc.InferenceServerClient(address) as triton:
        with pytest.raises(InferenceServerException, match="RESOURCE_EXHAUSTED"):
            triton.infer(NAME, triton_inputs(tritonclient.grpc, prompts=["a" * 16 * MIB]))
        with pytest.raises(InferenceServerException, match="NOT_FOUND"):
            triton.get_model_config("🌤" * 5000)


def test_null_is_a_default_at_any_depth(client, reference):
    chat = {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": 4}
    schema = {"name": None, "description": None, "schema": {"const": 7}}
    chosen = {"type": "json_schema", "json_schema": schema}
    reply = client.ask("/v1/chat/completions", **chat, response_format=chosen)
    assert reply["choices"][0]["message"]["content"] == "7"
    client.ask("/v1/messages", **chat, tool_choice={"type": "auto", "name": None})

    nulls = dict.fromkeys(("top_k", "parameters", "text_input"))
    reply = client.ask(TRITON_GENERATE, prompts=PROMPT, max_length=4, **nulls)
    assert reply["sentences"] == reference.text(PROMPT, 4)
    greedy = {"max_tokens": 4, "temperature": 0}
    reply = client.ask(TRITON_GENERATE, text_input=PROMPT, parameters=greedy, max_tokens=None)
    assert reply["text_output"] == PROMPT + reference.text(PROMPT, 4)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"response_format": {"type": "json_object", "schema": {"const": 7}}}, "no schema"),
        ({"response_format": {"type": "json_object", "json_schema": {"schema": {}}}}, "no schema"),
        ({"grammar": 'start: %json {"multipleOf": 1e999}'}, "multipleOf"),
    ],
)
def test_a_schema_that_would_not_be_enforced_is_refused(client, fields, cause):
    assert cause in client.refusal("/v1/completions", prompt=PROMPT, **fields)


def test_sglangs_flag_must_be_a_flag(client):
    params = {"skip_special_tokens": "false"}
    assert "skip_special_tokens" in client.refusal("/generate", text=PROMPT, sampling_params=params)
