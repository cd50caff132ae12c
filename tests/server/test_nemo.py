"""NeMo's `PUT /generate`."""

import numpy as np
import pytest
import torch
from pytest import approx

from megarun.protocols import nemo
from support.serving import CONTEXT, PROMPT, QUESTION, error_message

GREEDY = {"greedy": True, "tokens_to_generate": 6}


def test_the_reply_is_a_rectangle(client, reference):
    sentences = [PROMPT, "a café", QUESTION]
    reply = client.put("/generate", json={"sentences": sentences} | GREEDY).json()
    assert list(reply) == ["sentences", "tokens", "logprob", "token_ids", "offsets"]
    rows = [reference.encode(text) + reference.generate(text, 6) for text in sentences]
    width = max(map(len, rows))
    for index, row in enumerate(rows):
        padded = row + [reference.eos_id] * (width - len(row))
        assert reply["token_ids"][index] == padded
        assert reply["tokens"][index] == reference.tokenizer.convert_ids_to_tokens(padded)
        assert reply["sentences"][index] == reference.decode(row)
        expected = reference.logprobs(row) + [0] * (width - len(row))
        assert reply["logprob"][index] == approx(expected, abs=1e-4)
    ids = reference.encode(QUESTION)
    starts = [len(reference.decode(ids[:count])) for count in range(width)]
    assert reply["offsets"][2] == starts


@pytest.mark.parametrize("compute_logprob", [True, False])
def test_all_probs(client, reference, compute_logprob):
    sentences = [PROMPT, "a"]
    reply = client.ask(
        "/generate", sentences=sentences, all_probs=True, compute_logprob=compute_logprob, **GREEDY
    )
    assert (reply["logprob"] is not None) == compute_logprob
    full = np.array(reply["full_logprob"])
    assert full.shape == (2, len(reply["token_ids"][0]) - 1, len(reference.tokenizer))
    assert np.exp(full).sum(-1) == approx(1, abs=1e-4)
    for text, rows in zip(sentences, full, strict=True):
        expected = reference.table(reference.encode(text) + reference.generate(text, 6))[:-1]
        assert rows[: len(expected)] == approx(expected.numpy(), abs=1e-4)


def test_the_default_penalty_divides_and_greedy_skips_it(client, reference):
    ids = reference.encode(PROMPT)
    for step in range(60):
        logits = reference.model(torch.tensor([ids])).logits[0, -1]
        logits[list(set(ids[1:] if step else []))] /= 1.2
        ids.append(int(logits.argmax()))
    plain = reference.encode(PROMPT) + reference.generate(PROMPT, 60)
    assert ids != plain
    fields = {"sentences": [PROMPT], "tokens_to_generate": 60}
    assert client.ask("/generate", top_k=1.0, **fields)["token_ids"] == [ids]
    assert client.ask("/generate", greedy=True, **fields)["token_ids"] == [plain]


def test_an_end_string_stays_in_the_text(client, reference):
    new_ids = reference.generate(PROMPT, 20)
    count = next(n for n in range(3, 20) if reference.decode(new_ids[n - 2 : n]).isascii())
    end = reference.decode(new_ids[count - 2 : count])
    reply = client.ask(
        "/generate", sentences=[PROMPT], greedy=True, end_strings=["<|endoftext|>", end]
    )
    assert reply["sentences"] == [PROMPT + reference.decode(new_ids[:count])]


def test_the_minimum_holds_back_the_end_token(client, reference):
    reply = client.ask("/generate", sentences=[QUESTION], min_tokens_to_generate=3, **GREEDY)
    expected = reference.generate(QUESTION, 6, min_new_tokens=3)
    assert reply["token_ids"] == [reference.encode(QUESTION) + expected]


def test_sampling_from_scratch_repeats_with_a_seed_but_differs_by_row(client, reference):
    fields = {"sentences": ["", ""], "tokens_to_generate": 8, "random_seed": 2**40 + 1}
    first, second = client.ask("/generate", add_BOS=True, **fields)["token_ids"]
    assert first[0] == second[0] == reference.tokenizer.bos_token_id
    assert first != second
    assert client.ask("/generate", add_BOS=True, **fields)["token_ids"] == [first, second]
    assert "add_BOS" in client.refusal("/generate", **fields)


def test_the_three_chat_forms(client, reference):
    chats = [[{"role": "user", "content": text}] for text in ("boats", "yello")]
    rows = [ids + reference.generate(ids, 6) for ids in map(reference.chat_ids, chats)]
    turns = [{"role": ["user", "user"], "content": ["boats", "yello"]}]
    for sentences, expected in ((turns, rows), (chats, rows), (chats[0], rows[:1])):
        reply = client.ask("/generate", sentences=sentences, **GREEDY)
        assert reply["sentences"] == list(map(reference.decode, expected))


def test_only_the_default_length_shrinks_to_the_context(client):
    fields = {"sentences": [[5] * (CONTEXT - 3)], "greedy": True, "compute_logprob": False}
    assert len(client.ask("/generate", **fields)["token_ids"][0]) == CONTEXT
    assert "tokens_to_generate=4" in client.refusal("/generate", tokens_to_generate=4, **fields)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("sentences", "a"),
        ("sentences", ["a"] * 129),
        ("sentences", [{"role": ["user"], "content": []}]),
        ("tokens_to_generate", 0),
        ("tokens_to_generate", True),
        ("min_tokens_to_generate", 65),
        ("temperature", 0),
        ("top_k", 1.5),
        ("top_p", 1.5),
        ("greedy", "true"),
        ("repetition_penalty", 0.5),
        ("end_strings", "a"),
        ("end_strings", [""]),
        ("random_seed", -1),
        ("task_ids", [0]),
        ("frequency_penalty", 1),
        ("temprature", 1),
    ],
)
def test_a_bad_field_is_named(client, name, value):
    assert name in error_message(client.put("/generate", json={"sentences": ["a"], name: value}))


def test_a_field_that_is_no_option_is_ignored_as_in_nemo(client, caplog):
    fields = {"sentences": [PROMPT]} | GREEDY
    plain = client.ask("/generate", **fields)
    assert client.ask("/generate", neighbors=2, request_label="secret", **fields) == plain
    assert "request_label" in caplog.text
    assert "secret" not in caplog.text


def test_a_translation_runs_without_a_server(llm, reference):
    request = nemo.NemoRequest.parse({"sentences": [PROMPT] * 129, "temperature": 0} | GREEDY)
    reply = nemo.translate(llm, request).run(llm)
    assert reply["sentences"] == [PROMPT + reference.text(PROMPT, 6)] * 129
