"""Embeddings, classes and rewards over HTTP and in a batch, against transformers."""

import pytest
import torch
import transformers

import megarun
from support.batches import read_jsonl, run_batch, write_jsonl
from support.serving import NAME, PROMPT

CHAT = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because"}]


@pytest.fixture(scope="module")
def classifier(reference, tmp_path_factory):
    torch.manual_seed(0)
    labels, folder = {0: "bad", 1: "good"}, tmp_path_factory.mktemp("classifier")
    kind = transformers.AutoModelForSequenceClassification
    model = kind.from_pretrained(reference.folder, id2label=labels).requires_grad_(False)
    model.save_pretrained(folder)
    reference.tokenizer.save_pretrained(folder)
    return model, folder


def near(tensor):
    return pytest.approx(tensor.numpy(), abs=1e-4)


def hidden_states(reference):
    return reference.model.model(torch.tensor([reference.encode(PROMPT)])).last_hidden_state[0]


def test_openais_client_gets_embeddings(openai_client, client, reference):
    hidden, ids = hidden_states(reference), reference.encode(PROMPT)
    for given in (PROMPT, [ids, ids]):
        reply = openai_client.embeddings.create(model=NAME, input=given)
        assert reply.data[-1].embedding == near(hidden[-1] / hidden[-1].norm())
        assert reply.usage.prompt_tokens == len(ids) * len(reply.data)
    assert client.ask("/pooling", input=PROMPT)["data"][0]["data"] == near(hidden)
    assert "head" in client.refusal("/classify", input=PROMPT)
    assert "dimensions" in client.refusal("/v1/embeddings", input=PROMPT, dimensions=4)
    assert "either" in client.refusal("/v1/embeddings")


def test_a_classifier_is_served(classifier, start_server, reference):
    model, folder = classifier
    ids = reference.chat_ids(CHAT, add_generation_prompt=False)
    logits = model(torch.tensor([ids])).logits[0]
    with megarun.load(folder, cache_tokens=2048) as llm:
        assert llm.classify(CHAT)[0].numpy() == near(logits)
        server, client = start_server(llm)
        (answer,) = client.ask("/classify", messages=CHAT)["data"]
        assert answer["probs"] == near(logits.softmax(0)) and answer["num_classes"] == 2
        assert answer["label"] == model.config.id2label[int(logits.argmax())]
        (answer,) = client.ask("/classify", input=ids, use_activation=False)["data"]
        assert answer["probs"] == near(logits)
        assert client.ask("/pooling", input=ids)["data"][0]["data"][-1] == near(logits)
        assert "cannot generate" in client.refusal("/v1/completions", prompt=PROMPT)
        server.stop()


def test_a_batch_embeds_and_classifies(classifier, reference, tmp_path):
    model, folder = classifier
    source = write_jsonl(tmp_path / "in.jsonl", [{"prompt": PROMPT}, {"messages": CHAT}])
    flags = "--task", "embed", "--pooling", "mean", "--no-normalize"
    run_batch(source, tmp_path / "embedded.jsonl", *flags, model=reference.folder)
    assert read_jsonl(tmp_path / "embedded.jsonl")[0]["embedding"] == near(
        hidden_states(reference).mean(0)
    )
    run_batch(source, tmp_path / "scored.jsonl", "--task", "classify", model=folder)
    ids = reference.chat_ids(CHAT, add_generation_prompt=False)
    scores = read_jsonl(tmp_path / "scored.jsonl")[1]["scores"]
    assert scores == near(model(torch.tensor([ids])).logits[0])
    assert "cannot generate" in run_batch(source, tmp_path / "text.jsonl", model=folder).stderr
