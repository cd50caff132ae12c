"""One prompt and one set of options give one text, whatever the protocol."""

import pytest
import tritonclient.grpc
import tritonclient.http

from support.processes import wait_until_gone
from support.serving import NAME, PROMPT, TRITON_GENERATE, events, megarun_serve, triton_inputs

COUNT = 16
# Each protocol's word for an option, where that is not OpenAI's.
NEMO = {"max_tokens": "tokens_to_generate", "seed": "random_seed"}
TRITON = {"max_tokens": "max_length", "seed": "random_seed"}


def ask_every_protocol(client, grpc_address, **changes):
    options = {"max_tokens": COUNT, "temperature": 1.0, "top_k": 0, "seed": 7} | changes
    nemo, triton = ({words.get(k, k): v for k, v in options.items()} for words in (NEMO, TRITON))
    openai, no_extras = options | {"prompt": PROMPT}, {"top_p": 0, "repetition_penalty": 1}
    stream = client.post("/v1/completions", json=openai | {"stream": True}, stream=True)
    texts = {
        "stream": "".join(event["choices"][0]["text"] for event in events(stream)),
        "openai": client.ask("/v1/completions", **openai)["choices"][0]["text"],
        "nemo": client.ask("/generate", sentences=[PROMPT], **no_extras | nemo)["sentences"][0],
        "megatron": client.ask("/api", prompts=[PROMPT], **nemo)["text"][0],
        "triton": client.ask(TRITON_GENERATE, prompts=PROMPT, **triton)["sentences"],
    }
    for module, address in ((tritonclient.http, client.address), (tritonclient.grpc, grpc_address)):
        inputs = triton_inputs(module, prompts=[PROMPT], **{k: [v] for k, v in triton.items()})
        with module.InferenceServerClient(address) as caller:
            texts[module.__name__] = (
                caller.infer(NAME, inputs).as_numpy("sentences").item().decode()
            )
    return {protocol: text.removeprefix(PROMPT) for protocol, text in texts.items()}


@pytest.mark.parametrize("extreme", [{"top_k": 1}, {"top_p": 1e-6}, {"temperature": 1e-5}], ids=str)
def test_each_way_to_be_greedy(server, client, reference, extreme):
    texts = ask_every_protocol(client, f"127.0.0.1:{server.grpc_port}", **extreme)
    assert texts == dict.fromkeys(texts, reference.text(PROMPT, COUNT))


def test_a_seed_samples_alike(server, client, reference):
    address = f"127.0.0.1:{server.grpc_port}"
    (first,), (second,) = (
        set(ask_every_protocol(client, address, temperature=1.5, top_p=0.9, seed=seed).values())
        for seed in (1, 2)
    )
    assert len({first, second, reference.text(PROMPT, COUNT)}) == 3


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/generate", {"sentences": ["a"]}),
        ("/api", {"prompts": ["a"]}),
        (TRITON_GENERATE, {"prompts": "a"}),
    ],
)
def test_an_option_that_a_protocol_lacks_is_refused_by_name(client, path, fields):
    for name in ("min_p", "n", "stop", "logit_bias", "presence_penalty", "num_beams", "stream"):
        assert repr(name) in client.refusal(path, **fields, **{name: 2})


@pytest.mark.slow
def test_two_ranks_agree_and_do_not_outlive_a_killed_server(reference, tmp_path):
    flags = ("--tp", 2, "--device", "cpu", "--grpc-port", 0, "--name", NAME)
    with megarun_serve(tmp_path / "log", reference.folder, *flags) as served:
        ranks = served.process.children()
        texts = ask_every_protocol(served.client, served.grpc_address, top_k=1)
        served.process.kill()
    assert len(ranks) == 2
    wait_until_gone(ranks)
    assert texts == dict.fromkeys(texts, reference.text(PROMPT, COUNT))
