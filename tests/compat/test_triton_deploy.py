import json

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from pytest import approx

from megarun import OptionError
from megarun.compat import triton_deploy
from megarun.compat.triton_deploy import (
    CommonInferenceParams,
    DeployPyTriton,
    MegatronLLMDeploy,
    MegatronLLMDeployableNemo2,
    dict_to_str,
)
from megarun.server.app import listen
from support.fixtures import GPT3, Fixture
from support.processes import free_port
from support.serving import triton_inputs

pytestmark = pytest.mark.slow  # their references need transformers, which is slow to import

LLAMA = Fixture("nemo2-llama32-tp2")
PROMPTS = ["The river carries", "small boats to the harbour"]
CHAT = LLAMA.about["tokenizer"]["chat"]


@pytest.fixture
def twin(twin_of):
    return twin_of(LLAMA)


@pytest.fixture(scope="module")
def model():
    return MegatronLLMDeploy.get_deployable(str(LLAMA.path), num_devices=1, max_batch_size=2)


def column(*values):
    return np.array([[v.encode() if isinstance(v, str) else v] for v in values])


def test_generate(model, twin):
    params = CommonInferenceParams(top_k=1, num_tokens_to_generate=6)
    texts = [request.generated_text for request in model.generate(PROMPTS, params)]
    assert texts == [twin.text(prompt, 6) for prompt in PROMPTS]
    one, two = model.generate(["The"] * 2)
    assert one.generated_text != two.generated_text
    assert max(one.generated_length, two.generated_length) == 30


def test_helpers(model, twin):
    messages = model.str_to_dict(dict_to_str(CHAT["messages"]))
    assert twin.encode(model.apply_chat_template(messages)) == CHAT["ids"]
    assert model.remove_eos_token(["a<|eot_id|>b<|eot_id|>c", "d"]) == ["a<|eot_id|>b", "d"]
    inputs = {each.name: (each.dtype, each.optional) for each in model.get_triton_input}
    assert list(inputs)[::5] == ["prompts", "temperature", "echo"]
    assert (inputs["prompts"], inputs["top_p"]) == ((np.bytes_, False), (np.float32, True))
    outputs = [each.name for each in model.get_triton_output]
    assert outputs == ["sentences", "log_probs", "top_logprobs"]


def test_merged_requests_keep_their_own_options(model, twin):
    chat = {"prompts": column(json.dumps(CHAT["messages"])), "apply_chat_template": column(True)}
    scoring = {"max_length": column(0), "echo": column(True), "compute_logprob": column(True)}
    plain, chatted, scored = model.triton_infer_fn(
        [
            {"prompts": column(*PROMPTS), "max_length": column(6, 3)},
            chat | {"max_length": column(4)},
            scoring | {"prompts": column(PROMPTS[0])},
        ]
    )
    texts = np.char.decode(plain["sentences"], "utf-8").tolist()
    assert texts == [[twin.text(PROMPTS[0], 6)], [twin.text(PROMPTS[1], 3)]]
    assert chatted["sentences"][0, 0].decode() == twin.text(CHAT["ids"], 4)
    expected = twin.logprobs(twin.encode(PROMPTS[0]))
    assert scored["log_probs"][0].tolist() == approx(expected, abs=1e-4)


def test_the_length_limit_is_the_deployables_own(model):
    assert model.llm.max_length == 4096
    short = MegatronLLMDeployableNemo2(LLAMA.path, inference_max_seq_length=8)
    with pytest.raises(ValueError, match="max_length=8"):
        short.triton_infer_fn([{"prompts": column("The"), "max_length": column(8)}])
    learned = MegatronLLMDeployableNemo2(GPT3.path)
    assert learned.llm.max_length == 64
    with pytest.raises(ValueError, match="no chat template"):
        learned.apply_chat_template(CHAT["messages"])


def test_deploy_run_and_stop(model, twin):
    ports = {tritonclient.http: free_port(), tritonclient.grpc: free_port()}
    http_port, grpc_port = ports.values()
    server = DeployPyTriton(
        "llama", 3, model=model, http_port=http_port, grpc_port=grpc_port, address="127.0.0.1"
    )
    server.deploy()
    server.run()
    try:
        for module, port in ports.items():
            with module.InferenceServerClient(f"127.0.0.1:{port}") as client:
                inputs = triton_inputs(module, prompts=PROMPTS[:1], max_length=[6])
                sentences = client.infer("llama", inputs, "3").as_numpy("sentences")
            assert sentences[0, 0].decode() == twin.text(PROMPTS[0], 6)
    finally:
        server.stop()
    listen("127.0.0.1", http_port).close()


def test_only_the_default_grpc_port_may_be_taken(model, monkeypatch, caplog):
    with listen("127.0.0.1", 0) as taken:
        port = taken.getsockname()[1]
        server = DeployPyTriton("m", model=model, http_port=0, grpc_port=port, address="127.0.0.1")
        with pytest.raises(OptionError, match=f"cannot listen on 127.0.0.1:{port}"):
            server.deploy()
        monkeypatch.setattr(triton_deploy, "_GRPC_PORT", port)
        server.deploy()
    assert "serving HTTP alone" in caplog.text


def test_what_the_server_would_pass_over_is_refused(model):
    class Custom(MegatronLLMDeployableNemo2):
        def triton_infer_fn(self, requests):
            return []

    with pytest.raises(OptionError, match="triton_infer_fn"):
        DeployPyTriton("m", model=Custom(LLAMA.path))
    with pytest.raises(OptionError, match="streaming"):
        DeployPyTriton("m", model=model, streaming=True)
