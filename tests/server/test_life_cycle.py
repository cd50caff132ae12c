"""How a server ends: when asked to, and when its engine dies."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import tritonclient.grpc

from megarun.errors import EngineError
from support.processes import wait_until, wait_until_gone
from support.serving import LONG_ANSWER, NAME, PROMPT, events, megarun_serve, triton_inputs


def stream(client, **changes):
    """The events of a long answer, once it has begun."""
    fields = LONG_ANSWER | {"stream": True} | changes
    answer = events(client.post("/v1/completions", json=fields, stream=True))
    next(answer)
    return answer


def test_stopping_lets_requests_finish_until_the_deadline(start_server, reference, slow_engine):
    server, client = start_server(shutdown_seconds=0.2)
    answer = stream(client)
    server.stop()
    assert "shut down" in list(answer)[-1]["error"]["message"]

    server, client = start_server(grpc_port=0)
    inputs = triton_inputs(tritonclient.grpc, prompts=[PROMPT], max_length=[10])
    with (
        tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{server.grpc_port}") as triton,
        ThreadPoolExecutor() as threads,
    ):
        call = threads.submit(triton.infer, NAME, inputs)
        wait_until(lambda: call.done() or client.metric("megarun_sequences_admitted"))
        server.stop()
        assert call.result().as_numpy("sentences")[0, 0].decode() == reference.text(PROMPT, 10)


@pytest.mark.slow
def test_a_failed_engine(start_server, llm, slow_engine, monkeypatch, caplog):
    server, client = start_server()
    answer = stream(client)
    with monkeypatch.context() as patches:
        patches.setattr(llm.driver.engine.executor, "launch", lambda plan: 1 / 0)
        assert list(answer)[-1]["error"]["type"] == "server_error"
    for path in ("/health", "/v1/triton_health", "/v2/health/live", "/v2/health/ready"):
        assert client.get(path).status_code == 503
    assert "division" not in client.refusal("/api", 503, prompts=["a"])
    assert "division by zero" in caplog.text
    with pytest.raises(EngineError):
        server.serve()


@pytest.mark.slow
def test_sigterm_lets_a_request_finish_and_logs_no_prompt(reference, tmp_path):
    environment = os.environ | {"MEGARUN_API_KEY": "sesame"}
    with megarun_serve(tmp_path / "log", reference.folder, env=environment) as served:
        client, (rank,) = served.client, served.process.children()
        assert client.url.startswith("http://127.0.0.1:")
        assert client.get("/v1/models").status_code == 401
        client.auth = ("", "sesame")
        assert client.get("/v1/models").json()["data"][0]["id"] == reference.folder.name
        answer = stream(client, max_tokens=1000)
        rank.suspend()
        served.process.terminate()
        wait_until(lambda: "Stopping" in served.log.read_text())
        rank.resume()
        assert [event["choices"][0]["finish_reason"] for event in answer] == [None] * 998 + [
            "length"
        ]
        assert served.process.wait() == 0
        wait_until_gone([rank])
    log = served.log.read_text()
    assert not any(word in log for word in ("baker", "sesame", "Traceback")), log


@pytest.mark.slow
def test_a_dead_rank_fails_requests_and_health_and_ends_the_server(reference, tmp_path):
    with megarun_serve(tmp_path / "log", reference.folder) as served:
        (rank,), answer = served.process.children(), stream(served.client)
        rank.kill()
        assert "engine has stopped" in list(answer)[-1]["error"]["message"]
        assert served.client.get("/health").status_code == 503
        assert served.process.wait() == 1
    assert "rank 0 was ended by signal 9" in served.log.read_text()
