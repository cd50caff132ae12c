"""Clients that idle, stall, ask for too much or never read, and what they may cost."""

import http.client
import json
import logging
import random
import resource
import socket
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch

from megarun.errors import OptionError
from megarun.server.bodies import parse_json
from megarun.text import long_texts
from support.fixtures import ALL_FIXTURES
from support.processes import wait_until
from support.scripted import table_model, tokenizer_of
from support.serving import LONG_ANSWER, PROMPT, error_message, megarun_serve, send_without_reading

MIB = 2**20
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
SHORT_ANSWER = LONG_ANSWER | {"max_tokens": 5}


def connect(port):
    return socket.create_connection(("127.0.0.1", port), timeout=60)


def half_send(port, num_sent, num_announced):
    connection = connect(port)
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {num_announced}"
    connection.sendall(head.encode() + b"\r\n\r\n" + b" " * num_sent)
    return connection


def read_reply(connection):
    with http.client.HTTPResponse(connection) as reply:
        reply.begin()
        return reply.status, reply.read()


def is_closed(connection):
    try:
        return connection.recv(1) == b""
    except ConnectionResetError:
        return True


def test_connections_that_send_no_request_or_stall_in_one_time_out(start_server):
    server, client = start_server(stall_seconds=0.3)
    with connect(server.port) as idle, connect(server.port) as in_head:
        in_head.sendall(b"GET /health HT")
        with half_send(server.port, 10, 20) as in_body:
            status, body = read_reply(in_body)
        assert status == 408 and "late" in json.loads(body)["error"]["message"]
        assert is_closed(idle) and is_closed(in_head)
    assert client.metric("megarun_request_memory_bytes") == 0


def test_an_upload_that_trickles_times_out(start_server):
    server, _ = start_server(stall_seconds=0.3)
    with half_send(server.port, 1, MIB) as connection:
        connection.setblocking(False)

        def send_a_byte_and_look():
            try:
                return connection.recv(12)
            except BlockingIOError:
                connection.send(b" ")

        assert wait_until(send_a_byte_and_look) == b"HTTP/1.1 408"


@pytest.mark.parametrize("kind", ["idle", "stalled"])
def test_waiting_connections_make_room_for_new_ones(start_server, kind):
    server, client = start_server(max_connections=40, stall_seconds=600)
    begin = connect if kind == "idle" else lambda port: half_send(port, 1, 2)
    with ExitStack() as stack:
        connections = []
        for _ in range(100):
            connections.append(stack.enter_context(begin(server.port)))
            assert client.get("/health").status_code == 200  # by when the server has read it
        client.ask(COMPLETIONS, **SHORT_ANSWER)
        assert client.metric("megarun_connections") <= 40
        assert is_closed(connections[0])


def test_health_answers_when_every_other_connection_is_at_work(start_server, slow_engine):
    server, client = start_server(max_connections=20)
    with ExitStack() as stack:
        for _ in range(18):
            stack.enter_context(send_without_reading(server.port, COMPLETIONS, **LONG_ANSWER))
        wait_until(lambda: server.service.num_sequences == 18)
        assert "connections" in client.refusal(COMPLETIONS, 429, **SHORT_ANSWER)
        assert client.get("/health").status_code == 200


@pytest.mark.slow
def test_more_connections_than_descriptors_and_a_log_that_stays_short(reference, tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (384, 384))

    flags = ["--max-model-len", "1K", "--served-model-name", "tiny", "--enable-auto-tool-choice"]
    with (
        megarun_serve(tmp_path / "log", reference.folder, *flags, preexec_fn=limit_files) as served,
        ExitStack() as stack,
    ):
        port = int(served.client.url.rpartition(":")[2])
        for _ in range(600):
            stack.enter_context(connect(port))
        assert served.client.get("/health").status_code == 200
        (model,) = served.client.get("/v1/models").json()["data"]
        assert (model["id"], model["max_model_len"]) == ("tiny", 1024)
        stalled = stack.enter_context(half_send(port, 10, 20))
        wait_until(lambda: served.client.metric("megarun_request_memory_bytes"))
        served.process.terminate()
        status, body = read_reply(stalled)
        assert status == 503 and "shutting down" in json.loads(body)["error"]["message"]
        assert served.process.wait() == 0
    log = served.log.read_text()
    assert "GET /v1/models 200" in log and len(log.splitlines()) < 10, log


def test_uploads_share_one_budget_and_leave_room_for_small_requests(start_server):
    server, client = start_server(request_memory=32)
    with ExitStack() as stack:
        for _ in range(12):
            last = stack.enter_context(half_send(server.port, MIB, MIB + 1))
        status, body = read_reply(last)
        assert status == 429 and b"--request-memory" in body
        assert client.metric("megarun_request_memory_bytes") <= 32 * MIB
        client.ask(COMPLETIONS, **SHORT_ANSWER)
    wait_until(lambda: client.metric("megarun_request_memory_bytes") == 0)
    assert "--request-memory" in error_message(client.post(COMPLETIONS, data=b" " * 4 * MIB), 413)


def test_a_reply_that_outgrows_the_budget_ends_alone(start_server, llm):
    _, client = start_server(request_memory=1)
    assert "--request-memory" in client.refusal(COMPLETIONS, 413, **LONG_ANSWER, logprobs=128)
    wait_until(lambda: llm.driver.engine.is_idle)
    client.ask(COMPLETIONS, **SHORT_ANSWER)


@pytest.mark.parametrize("item", [b"[]", b'{"a":1}', b'"a"', b"1"])
def test_json_that_would_grow_is_refused_before_it_is_parsed(item):
    data = b"[" + (item + b",") * (15 * MIB // (len(item) + 1)) + b"1]"
    tracemalloc.start()
    try:
        with pytest.raises(OptionError, match="the limit is"):
            parse_json(data)
        assert tracemalloc.get_traced_memory()[1] < 5 * len(data)
    finally:
        tracemalloc.stop()


def test_marks_inside_strings_are_not_values():
    value = ["\\", '","[{' * 300_000, "\\"]
    assert parse_json(json.dumps(value).encode()) == value


@pytest.fixture
def encoded_lengths(llm, monkeypatch):
    lengths, encode = [], llm.tokenizer.encode

    def noting_length(text, *arguments, **keywords):
        lengths.append(len(text))
        return encode(text, *arguments, **keywords)

    monkeypatch.setattr(llm.tokenizer, "encode", noting_length)
    return lengths


@pytest.mark.parametrize(
    ("path", "make_fields"),
    [
        (COMPLETIONS, lambda text: {"prompt": text}),
        (CHAT, lambda text: {"messages": [{"role": "user", "content": text}]}),
        ("/v1/messages", lambda text: {"messages": [{"role": "user", "content": text}]}),
        ("/v1/responses", lambda text: {"input": text}),
        ("/v1/score", lambda text: {"prompt": text}),
        ("/v1/score", lambda text: {"prompt": "a", "context": text}),
        ("/v1/step_rewards", lambda text: {"prompt": text, "marker": 5, "reward_tokens": [5, 6]}),
        ("/api", lambda text: {"prompts": [text], "add_BOS": True}),
        ("/generate", lambda text: {"sentences": [text]}),
        ("/v2/models/org/tiny/generate", lambda text: {"text_input": text}),
    ],
)
def test_a_long_prompt_is_refused_before_it_is_tokenised(
    client, encoded_lengths, path, make_fields
):
    text = "the baker " * 25_000
    assert "40" in client.refusal(path, **make_fields(text))
    assert sum(encoded_lengths) < len(text) / 2


@pytest.mark.slow
def test_a_long_text_is_tokenised_in_parts_and_one_at_a_time(client, llm, reference, monkeypatch):
    text, encode = f"{PROMPT}, café.\n" * 14_000, llm.tokenizer.encode
    threads, lengths = set(), []

    def noting_thread(text, *arguments, **keywords):
        threads.add(threading.get_ident())
        lengths.append(len(text))
        return encode(text, *arguments, **keywords)

    monkeypatch.setattr(llm.tokenizer, "encode", noting_thread)
    with ThreadPoolExecutor() as callers:
        first, second = callers.map(lambda _: client.ask("/tokenize", prompt=text), range(2))
    assert first["tokens"] == second["tokens"] == reference.encode(text)
    assert len(threads) == 1 and max(lengths) < len(text) / 10


@pytest.mark.slow
def test_parts_give_the_ids_of_the_whole_text(monkeypatch):
    monkeypatch.setattr(long_texts, "_PART_CHARACTERS", 600)
    chance = random.Random(0)
    words = [*PROMPT.split(), "é", "e\u0301", "🌤", "'s", "1234", *[" "] * 6, "  ", "\n", ".", "_"]
    tokenizers = {t.kind: t for t in map(tokenizer_of, ALL_FIXTURES)}
    assert len(tokenizers) > 2
    for tokenizer in tokenizers.values():
        if tokenizer.kind not in ("none", "null"):
            special = [tokenizer.piece(i) for i in sorted(tokenizer.special_ids)[:3]]
            text = "".join(chance.choices(words + special, k=10_000))
            for adds in (False, True):
                assert long_texts.encode_in_parts(tokenizer, text, adds) == tokenizer.encode(
                    text, adds
                )


def wait_until_still(llm):
    def is_still():
        before = llm.stats.num_new_tokens
        time.sleep(0.3)
        return llm.stats.num_new_tokens == before

    wait_until(is_still)


@pytest.mark.slow
def test_an_unread_stream_is_paused_and_loses_nothing(start_server, llm, reference):
    # Each event repeats the name, so that the sockets' buffers fill early.
    server, client = start_server(name="m" * 2**13)
    before, fields = llm.stats.num_new_tokens, LONG_ANSWER | {"max_tokens": 250, "n": 32}
    with send_without_reading(server.port, COMPLETIONS, **fields, stream=True) as connection:
        wait_until(lambda: any(call.is_paused for call in list(server.service.engine._running)))
        wait_until_still(llm)
        assert llm.stats.num_new_tokens - before < 250 * 32
        client.ask(COMPLETIONS, **SHORT_ANSWER)
        *events, _ = read_reply(connection)[1].split(b"data: ")[1:]
    answers = [[] for _ in range(32)]
    for (choice,) in (json.loads(event)["choices"] for event in events):
        answers[choice["index"]] += choice["token_ids"]
    assert answers == [reference.generate(PROMPT, 250)] * 32


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_client_that_never_reads_is_dropped(start_server, is_streamed, caplog):
    server, client = start_server(name="m" * 2**24, unread_seconds=0.2)
    with send_without_reading(server.port, COMPLETIONS, **SHORT_ANSWER, stream=is_streamed):
        wait_until(lambda: 'status="499"' in client.get("/metrics").text)
        assert client.metric("megarun_request_memory_bytes") == 0
        assert client.metric("megarun_sequences_admitted") == 0
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


@pytest.mark.slow
@pytest.mark.parametrize("greed", [{"n": 256}, {"prompt": ["a"] * 256}], ids=["n", "prompts"])
def test_a_small_request_does_not_wait_for_a_greedy_one(start_server, llm, greed):
    server, client = start_server()
    with send_without_reading(server.port, COMPLETIONS, **LONG_ANSWER | greed):
        wait_until(lambda: client.metric("megarun_sequences_running") > 200)
        client.ask(COMPLETIONS, **SHORT_ANSWER)
        assert client.metric("megarun_sequences_admitted") == 256
    wait_until(lambda: llm.driver.engine.is_idle)


def test_a_default_length_is_never_the_reason_for_a_refusal(client):
    fields = {
        "n": 16,
        "logprobs": True,
        "top_logprobs": 128,
        "messages": [{"role": "user", "content": "a"}],
    }
    fields["logit_bias"] = {client.ask("/tokenize", prompt="?")["tokens"][0]: 20}
    assert len(client.ask(CHAT, **fields, stop=["?"])["choices"]) == 16
    assert "alternatives" in client.refusal(CHAT, **fields, max_tokens=4000)
    reply = client.ask(COMPLETIONS, prompt="Why?", n=256, logprobs=128, temperature=0)
    assert len(reply["choices"]) == 256


def test_a_diverged_model_is_blamed(start_server):
    with table_model(torch.full([16], torch.nan)) as diverged:
        server, client = start_server(diverged)
        for path in (COMPLETIONS, "/v1/score"):
            assert "model" in client.refusal(path, 500, prompt=[1, 2])
        assert client.get("/health").status_code == 200
        server.stop()


def test_the_access_log_has_ids_and_no_prompts(client, caplog):
    with caplog.at_level(logging.INFO, "megarun.access"):
        path, headers = COMPLETIONS + "?key=sesame", {"X-Request-Id": "trace-7"}
        own = client.post(path, json=SHORT_ANSWER, headers=headers)
        other = client.post("/x%0Ay", headers={"X-Request-Id": "a b"})
        client.get("/health")
        wait_until(lambda: len(caplog.messages) >= 2)
    first, second = caplog.messages
    assert own.headers["X-Request-Id"] == "trace-7"
    assert first.startswith(f"trace-7 127.0.0.1 POST {COMPLETIONS} 200 ")
    assert first.endswith("new_tokens=5") and "sesame" not in first and "baker" not in first
    assert second.startswith(f"{other.headers['X-Request-Id']} 127.0.0.1 POST /x%0Ay 404 ")
