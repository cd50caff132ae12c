"""Megatron-LM's `PUT /api`."""

import pytest
from pytest import approx

import megarun
from megarun.protocols import megatron
from support.fixtures import LLAMA2
from support.serving import PROMPT, QUESTION, error_message

GREEDY = {"top_k": 1, "tokens_to_generate": 6}


def test_the_reply_is_ragged_and_prints_the_end_token(client, reference):
    prompts = [PROMPT, QUESTION]
    reply = client.put("/api", json={"prompts": prompts, "logprobs": True} | GREEDY).json()
    rows = [reference.encode(text) + reference.generate(text, 6) for text in prompts]
    assert reply["tokens"] == rows
    assert reply["text"] == [reference.decode(row, skip_special_tokens=False) for row in rows]
    assert reply["text"][1] == QUESTION + reference.tokenizer.eos_token
    assert reply["logprobs"] == [approx(reference.logprobs(row), abs=1e-4) for row in rows]
    assert list(map(len, reply["segments"])) == list(map(len, rows))
    assert list(map("".join, reply["segments"])) == reply["text"]
    assert client.ask("/api", prompts=prompts, no_log=True, **GREEDY)["logprobs"] is None


def test_no_new_tokens_scores_the_prompt(client, reference):
    reply = client.ask("/api", prompts=[PROMPT], tokens_to_generate=0, logprobs=True)
    assert reply["text"] == [PROMPT]
    assert reply["logprobs"] == [approx(reference.logprobs(reference.encode(PROMPT)), abs=1e-4)]


def test_add_bos_prepends_the_end_of_document(client, reference):
    reply = client.ask("/api", prompts=["", "a"], add_BOS=True, **GREEDY)
    prompts = [[reference.eos_id], [reference.eos_id, *reference.encode("a")]]
    assert reply["tokens"] == [ids + reference.generate(ids, 6) for ids in prompts]


def test_sentencepiece_prints_no_control_tokens():
    with megarun.load(LLAMA2.path) as llm:
        request = megatron.MegatronRequest(prompts=[PROMPT], tokens_to_generate=0, add_BOS=True)
        assert megatron.translate(llm, request).run(llm)["text"] == [PROMPT]


@pytest.mark.parametrize("width", [1, 3])
def test_beams(client, reference, width):
    prompt = reference.encode(PROMPT)
    reply = client.ask(
        "/api", prompts=[PROMPT], tokens_to_generate=5, beam_width=width, length_penalty=2
    )
    assert reply["tokens"][0] == prompt + reference.generate(PROMPT, 5, num_beams=width)
    scores = [sum(reference.logprobs(row)[-5:]) / 5**2 for row in reply["tokens"]]
    assert reply["scores"] == approx(sorted(scores, reverse=True), abs=1e-4)
    assert len(reply["text"]) == len(reply["segments"]) == width


def test_a_beam_that_meets_its_stop_token_is_padded(client, reference):
    (first,) = reference.generate(PROMPT, 1)
    reply = client.ask(
        "/api",
        prompts=[PROMPT],
        tokens_to_generate=4,
        beam_width=2,
        stop_token=first,
        length_penalty=0,
    )
    assert reply["tokens"][0] == reference.encode(PROMPT) + [reference.eos_id] * 4
    total = reference.logprobs([*reference.encode(PROMPT), first])[-1]
    assert reply["scores"][0] == approx(total, abs=1e-4)


def test_newline_stops(client):
    fields = {"prompts": [PROMPT] * 8, "tokens_to_generate": 400, "temperature": 100}
    fields |= {"random_seed": 1}
    free = client.ask("/api", **fields)["segments"]
    stopped = client.ask("/api", stop_on_eol=True, **fields)["segments"]
    ends = [next((i + 1 for i, text in enumerate(row) if "\n" in text), None) for row in free]
    assert any(ends)
    assert list(map(len, stopped)) == [len(r[:end]) for r, end in zip(free, ends, strict=True)]
    assert client.ask("/api", stop_on_double_eol=True, **fields)["segments"] != stopped


def test_the_fields_that_are_options_under_another_name(llm):
    fields = {"top_p": 0.9, "top_p_decay": 0.5, "top_p_bound": 0.2, "random_seed": 7}
    fields |= {"prevent_newline_after_colon": True, "stop_on_double_eol": True}
    request = megatron.MegatronBody.parse({"prompts": [PROMPT]} | fields)
    assert megatron.translate(llm, request).options == [
        megarun.Options(
            max_tokens=64,
            top_p=0.9,
            top_p_decay=0.5,
            top_p_floor=0.2,
            seed=7,
            no_newline_after_colon=True,
            stop="\n\n",
        )
    ]


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("prompts", {"prompts": []}),
        ("prompts", {"prompts": ["a"] * 129}),
        ("add_BOS", {"prompts": [""]}),
        ("sentences", {"sentences": ["a"]}),
        ("max_len", {"max_len": 5}),
        ("logprobs", {"tokens_to_generate": 0}),
        ("top_k", {"top_k": 1001}),
        ("top_p", {"top_k": 2, "top_p": 0.5}),
        ("top_p_decay", {"top_p_decay": 0.5}),
        ("top_p_bound", {"top_p": 0.5, "top_p_bound": 0.6}),
        ("beam_width", {"beam_width": 2, "prompts": ["a", "b"]}),
        ("beam_width", {"beam_width": 10**6}),
        ("stop_on_eol", {"beam_width": 2, "stop_on_eol": True}),
        ("repetition_penalty", {"repetition_penalty": 1.2}),
    ],
)
def test_a_bad_field_is_named(client, name, fields):
    assert name in error_message(client.put("/api", json={"prompts": ["a"]} | fields))
