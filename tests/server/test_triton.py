"""Triton's protocol, through tritonclient over HTTP and gRPC."""

import json
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from pytest import approx
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException

from support.serving import INFER, NAME, PROMPT, QUESTION, error_message, triton_inputs

OUTPUTS = ["sentences", "log_probs", "top_logprobs"]
PROMPTS = {"name": "prompts", "datatype": "BYTES", "shape": [1, 1], "data": ["a"]}


@dataclass
class Triton:
    module: Any
    client: Any

    def infer(self, **columns):
        """Asks for every output, as PyTriton's clients do."""
        outputs = [self.module.InferRequestedOutput(name) for name in OUTPUTS]
        return self.client.infer(NAME, triton_inputs(self.module, **columns), outputs=outputs)

    def texts(self, **columns):
        return [text.decode() for (text,) in self.infer(**columns).as_numpy("sentences")]


@pytest.fixture(params=["http", "grpc"])
def triton(request, server):
    module = getattr(tritonclient, request.param)
    port = server.port if request.param == "http" else server.grpc_port
    with module.InferenceServerClient(f"127.0.0.1:{port}") as client:
        yield Triton(module, client)


def test_what_clients_ask_before_they_infer(triton):
    client, as_json = triton.client, {"as_json": True} if triton.module is tritonclient.grpc else {}
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready(NAME) and client.is_model_ready(NAME, "1")
    assert not client.is_model_ready("other") and not client.is_model_ready(NAME, "2")
    assert "binary_tensor_data" in client.get_server_metadata(**as_json)["extensions"]
    assert client.get_model_metadata(NAME, "1", **as_json)["inputs"][0]["datatype"] == "BYTES"
    config = client.get_model_config(NAME, **as_json)
    config = config.get("config", config)
    assert config["max_batch_size"] > 0
    assert [output["name"] for output in config["output"]] == OUTPUTS
    assert config["output"][0]["data_type"] == "TYPE_STRING"
    with pytest.raises(InferenceServerException) as caught:
        client.get_model_config("other")
    assert caught.value.status() in ("404", "StatusCode.NOT_FOUND")


def test_outputs_that_were_not_produced_are_left_out(triton, reference):
    result = triton.infer(prompts=["a café"], max_length=[8])
    assert result.as_numpy("sentences").tolist() == [[reference.text("a café", 8).encode()]]
    assert result.as_numpy("log_probs") is result.as_numpy("top_logprobs") is None


def test_each_row_has_its_own_options(triton, reference):
    texts = triton.texts(
        prompts=[PROMPT, PROMPT, QUESTION],
        max_length=[3, 40, 5],
        echo=[True, False, False],
        repetition_penalty=[1.0, 9.0, 1.0],
        min_length=[0, 0, 5],
        temperature=[0.0, 1.0, 1.0],
    )
    assert texts == [
        PROMPT + reference.text(PROMPT, 3),
        reference.text(PROMPT, 40, repetition_penalty=9.0),
        reference.text(QUESTION, 5, min_new_tokens=5),
    ]


@pytest.mark.parametrize("echo", [False, True])
def test_log_probs_are_padded_and_leave_out_the_end_token(triton, reference, echo):
    result = triton.infer(
        prompts=[PROMPT, QUESTION],
        max_length=[4] * 2,
        compute_logprob=[True] * 2,
        n_top_logprobs=[100] * 2,
        echo=[echo] * 2,
        all_probs=[True] * 2,
    )
    rows = [reference.encode(PROMPT) + reference.generate(PROMPT, 4), reference.encode(QUESTION)]
    for index, (prompt, row) in enumerate(zip([PROMPT, QUESTION], rows, strict=True)):
        start = 0 if echo else len(reference.encode(prompt)) - 1
        expected, table = reference.logprobs(row)[start:], reference.table(row)[start:-1]
        log_probs = result.as_numpy("log_probs")[index].tolist()
        assert log_probs == approx(expected + [0] * (len(log_probs) - len(expected)), abs=1e-4)
        tops = json.loads(result.as_numpy("top_logprobs")[index, 0])
        best = table.topk(100).values.tolist()
        assert [list(top.values()) for top in tops] == [approx(each, abs=1e-4) for each in best]
        whole = result.as_numpy("full_log_probs")[index, : len(table)]
        assert whole == approx(table.numpy(), abs=1e-4)


def test_an_empty_row_of_log_probs_is_one_zero(triton):
    result = triton.infer(prompts=[QUESTION], compute_logprob=[True])
    assert result.as_numpy("sentences").tolist() == [[b""]]
    assert result.as_numpy("log_probs").tolist() == [[0]]


def test_an_echoed_chat_keeps_the_end_tokens_inside_its_prompt(triton, reference):
    messages = [{"role": "user", "content": "<é>"}]
    ids = reference.chat_ids(messages)
    texts = triton.texts(
        prompts=[json.dumps(messages)], apply_chat_template=[True], echo=[True], max_length=[4]
    )
    assert texts == [reference.decode(ids + reference.generate(ids, 4), skip_special_tokens=False)]


def test_top_p_alone_samples(triton, reference):
    columns = {"prompts": [PROMPT] * 3, "max_length": [12] * 3, "top_p": [0.99] * 3}
    first, again, other = triton.texts(random_seed=[1, 1, 2], **columns)
    assert first == again != other
    assert triton.texts(use_greedy=[True] * 3, **columns) == [reference.text(PROMPT, 12)] * 3


def test_end_strings_are_not_rows(triton, reference):
    new_ids = reference.generate(PROMPT, 20)
    count = next(n for n in range(1, 20) if reference.decode(new_ids[n - 1 : n]).isascii())
    ends = ["never", "nor this", reference.decode(new_ids[count - 1 : count])]
    assert triton.texts(prompts=[PROMPT], end_strings=ends) == [reference.decode(new_ids[:count])]


@pytest.mark.parametrize(
    ("named", "columns"),
    [
        ("prompts", {"max_length": [1]}),
        ("top_k", {"prompts": ["a"], "top_k": [1.5]}),
        ("max_length", {"prompts": ["a", "b"], "max_length": [1]}),
        ("max_length", {"prompts": ["a"], "max_length": [10**9]}),
        ("n_top_logprobs", {"prompts": ["a"], "n_top_logprobs": [-1]}),
        ("beam_width", {"prompts": ["a"], "beam_width": [2]}),
        ("apply_chat_template", {"prompts": ["a"], "apply_chat_template": [True]}),
    ],
)
def test_a_bad_input_is_named(triton, named, columns):
    with pytest.raises(InferenceServerException, match=named) as caught:
        triton.infer(**columns)
    assert caught.value.status() in ("400", "StatusCode.INVALID_ARGUMENT")


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_compressed_and_mixed_bodies(client, reference, compression):
    inputs = triton_inputs(tritonclient.http, prompts=[PROMPT], max_length=[np.int32(5)])
    inputs[1].set_data_from_numpy(np.array([[5]], np.int32), binary_data=False)
    with tritonclient.http.InferenceServerClient(client.address) as triton:
        result = triton.infer(NAME, inputs, "1", request_compression_algorithm=compression)
    assert result.as_numpy("sentences")[0, 0].decode() == reference.text(PROMPT, 5)


def test_the_json_forms(client, reference):
    inputs = [
        {"name": "prompts", "datatype": "BYTES", "shape": [2], "data": [PROMPT, "a"]},
        {"name": "max_length", "datatype": "UINT8", "shape": [2, 1], "data": [[2], [3]]},
    ]
    texts = [reference.text(PROMPT, 2), reference.text("a", 3)]
    assert client.ask(INFER, id="7", inputs=inputs) == {
        "id": "7",
        "model_name": NAME,
        "model_version": "1",
        "outputs": [{"name": "sentences", "datatype": "BYTES", "shape": [2, 1], "data": texts}],
    }
    reply = client.ask(
        f"/v2/models/{NAME}/generate", prompts=PROMPT, max_length=2, compute_logprob=True
    )
    assert (reply["sentences"], len(reply["log_probs"])) == (texts[0], 2)


def test_typed_grpc_contents(server, reference):
    request = service_pb2.ModelInferRequest(model_name=NAME, id="7")
    request.inputs.add(name="prompts", datatype="BYTES", shape=[1, 1])
    request.inputs[0].contents.bytes_contents.append(PROMPT.encode())
    request.inputs.add(name="max_length", datatype="INT64", shape=[1, 1])
    request.inputs[1].contents.int64_contents.append(3)
    with tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{server.grpc_port}") as triton:
        reply = triton._client_stub.ModelInfer(request)
    assert (reply.id, reply.raw_output_contents[0][4:].decode()) == ("7", reference.text(PROMPT, 3))


@pytest.mark.parametrize(
    "change",
    [
        {"shape": "[1, 1]"},
        {"shape": [-1, 1]},
        {"shape": [2**30, 2**30]},
        {"shape": [2, 1]},
        {"shape": []},
        {"datatype": "STRING"},
        {"datatype": "INT8", "data": [300]},
        {"data": [None]},
        {"parameters": {"binary_data_size": 5}},
        {"parameters": {"binary_data_size": "0"}},
        {"parameters": {"shared_memory_region": "a"}},
    ],
    ids=str,
)
def test_a_malformed_tensor(client, change):
    assert re.search("prompts|shape|datatype", client.refusal(INFER, inputs=[PROMPTS | change]))


@pytest.mark.parametrize(
    ("binary", "size", "named"),
    [
        (b"\xff\xff\xff\xffa", 5, "prompts"),
        (b"\1\0", 2, "prompts"),
        (b"\1\0\0\0\xff", 5, "UTF-8"),
        (b"\1\0\0\0ab", 5, "1 bytes"),
    ],
)
def test_malformed_binary_data(client, binary, size, named):
    tensor = PROMPTS | {"data": None, "parameters": {"binary_data_size": size}}
    header = json.dumps({"inputs": [tensor]}).encode()
    lengths = {"Inference-Header-Content-Length": str(len(header))}
    assert named in error_message(client.post(INFER, data=header + binary, headers=lengths))


@pytest.mark.parametrize("length", ["-1", "many", "999"])
def test_a_bad_header_length(client, length):
    reply = client.post(INFER, data="{}", headers={"Inference-Header-Content-Length": length})
    assert "Inference-Header-Content-Length" in error_message(reply)
