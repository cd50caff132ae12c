"""OpenAI's routes, through OpenAI's client."""

import openai
import pytest
from pytest import approx

from support.serving import CONTEXT, NAME, PROMPT, QUESTION

MESSAGES = [{"role": "system", "content": "Be <é> brief"}, {"role": "user", "content": PROMPT}]
GREEDY = {"model": NAME, "temperature": 0, "max_tokens": 12}


def test_completion(openai_client, reference):
    reply = openai_client.completions.create(prompt=PROMPT, **GREEDY)
    (choice,) = reply.choices
    assert (choice.text, choice.finish_reason) == (reference.text(PROMPT, 12), "length")
    assert (reply.object, reply.model, choice.logprobs) == ("text_completion", NAME, None)
    num_prompt_tokens = len(reference.encode(PROMPT))
    assert reply.usage.prompt_tokens == num_prompt_tokens
    assert reply.usage.total_tokens == num_prompt_tokens + 12


def test_choices_are_numbered_through_ragged_prompts(openai_client, reference):
    prompts = [[5, 6, 7], [300, 301, 302, 303, 304]]
    reply = openai_client.completions.create(prompt=prompts, n=2, **GREEDY)
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    expected = [reference.generate(prompt, 12) for prompt in prompts for _ in range(2)]
    assert [choice.token_ids for choice in reply.choices] == expected
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (8, 48)


@pytest.mark.parametrize("prompt", ["The baker counts", QUESTION])
@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_every_token_even_the_end_token(openai_client, reference, prompt, max_tokens):
    ids = reference.encode(prompt)
    ids += reference.generate(ids, 1)[:max_tokens]
    (choice,) = openai_client.completions.create(
        prompt=reference.encode(prompt),
        echo=True,
        logprobs=1,
        **GREEDY | {"max_tokens": max_tokens},
    ).choices
    logprobs = choice.logprobs
    assert choice.text == reference.decode(ids)
    assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
    assert logprobs.token_logprobs[1:] == approx(reference.logprobs(ids), abs=1e-4)
    best = reference.table(ids)[:-1].max(-1).values.tolist()
    assert [max(top.values()) for top in logprobs.top_logprobs[1:]] == approx(best, abs=1e-4)
    assert len(logprobs.tokens) == len(logprobs.text_offset) == len(ids)


def test_offsets_index_the_text(openai_client):
    (choice,) = openai_client.completions.create(
        prompt="a café 🌤 boat", echo=True, logprobs=0, **GREEDY
    ).choices
    logprobs = choice.logprobs
    assert "".join(logprobs.tokens) == choice.text
    for token, offset in zip(logprobs.tokens, logprobs.text_offset, strict=True):
        assert choice.text.startswith(token, offset)


def test_alternatives_with_the_same_text_all_appear(openai_client, reference):
    """Half of a byte-level vocabulary's bytes decode to U+FFFD."""
    (choice,) = openai_client.completions.create(prompt=PROMPT, logprobs=128, **GREEDY).choices
    expected = reference.table(reference.encode(PROMPT))[-1].topk(128).values.tolist()
    assert list(choice.logprobs.top_logprobs[0].values()) == approx(expected, abs=1e-4)
    assert {len(top) for top in choice.logprobs.top_logprobs} == {128}


@pytest.mark.parametrize("echo", [False, True])
def test_a_stream_adds_up_to_the_whole_reply(openai_client, echo):
    fields = {"model": NAME, "prompt": [PROMPT, "café"], "n": 2, "seed": 4, "max_tokens": 20}
    fields |= {"logprobs": 2, "echo": echo, "stop": ["e", "oa"]}
    whole = openai_client.completions.create(**fields)
    *chunks, last = openai_client.completions.create(
        **fields, stream=True, stream_options={"include_usage": True}
    )
    assert (last.choices, last.usage) == ([], whole.usage)
    for choice in whole.choices:
        pieces = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        assert "".join(piece.text for piece in pieces) == choice.text
        assert [p.finish_reason for p in pieces if p.finish_reason] == [choice.finish_reason]
        for name, values in choice.logprobs:
            assert [x for piece in pieces for x in getattr(piece.logprobs, name)] == values


def test_chat_renders_the_template_as_transformers_does(openai_client, reference):
    ids = reference.chat_ids(MESSAGES)
    reply = openai_client.chat.completions.create(
        messages=MESSAGES, logprobs=True, top_logprobs=3, **GREEDY
    )
    (choice,), new_ids = reply.choices, reference.generate(ids, 12)
    assert (choice.message.role, choice.message.content) == ("assistant", reference.decode(new_ids))
    assert reply.usage.prompt_tokens == len(ids)
    tokens = choice.logprobs.content
    assert [t.logprob for t in tokens] == approx(reference.logprobs(ids + new_ids)[-12:], abs=1e-4)
    assert (
        bytes(b for t in tokens for b in t.bytes).decode(errors="replace") == choice.message.content
    )
    assert {len(token.top_logprobs) for token in tokens} == {3}


def test_chat_stream(openai_client, reference):
    chunks = list(openai_client.chat.completions.create(messages=MESSAGES, stream=True, **GREEDY))
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert "".join(d.content for d in deltas) == reference.text(reference.chat_ids(MESSAGES), 12)
    assert [delta.role for delta in deltas] == ["assistant"] + [None] * 11
    assert chunks[-1].choices[0].finish_reason == "length"


def test_newer_spellings_of_chat_fields(openai_client, reference):
    reply = openai_client.chat.completions.create(
        model="any name",
        messages=[
            {"role": "developer", "content": MESSAGES[0]["content"]},
            {"role": "user", "content": [{"type": "text", "text": PROMPT}]},
        ],
        temperature=0,
        max_completion_tokens=5,
        user="somebody",
        response_format={"type": "text"},
        extra_body={"chat_template_kwargs": {"speaker": "baker"}, "top_k": -1},
    )
    expected = reference.generate(reference.chat_ids(MESSAGES, speaker="baker"), 5)
    assert reply.choices[0].token_ids == expected


def test_beams_are_extra_fields(openai_client, reference):
    reply = openai_client.completions.create(
        prompt=PROMPT, n=2, extra_body={"num_beams": 3}, **GREEDY | {"max_tokens": 5}
    )
    best, second = reply.choices
    assert best.token_ids == reference.generate(PROMPT, 5, num_beams=3)
    mean = sum(reference.logprobs(reference.encode(PROMPT) + best.token_ids)[-5:]) / 5
    assert second.score < best.score == approx(mean, abs=1e-4)


@pytest.mark.parametrize(
    "field",
    [
        {"tool_choice": "required"},
        {"functions": [{"name": "f"}]},
        {"response_format": {"type": "json_schema"}},
        {"guided_regex": "a("},
        {"chat_template": "{{ 1 }}"},
        {"logits_processors": ["a.b"]},
        {"truncation_side": "right"},
        {"structured_outputs": {"whitespace_pattern": " "}},
        {"best_of": 3},
        {"top_logprobs": 2},
        {"temprature": 0},
        {"temperature": "0"},
        {"stream": "yes"},
    ],
    ids=lambda field: next(iter(field)),
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(openai_client, field):
    with pytest.raises(openai.BadRequestError, match=next(iter(field))):
        openai_client.chat.completions.create(model=NAME, messages=MESSAGES, extra_body=field)


def test_an_image_is_refused(client):
    content = [{"type": "image_url", "image_url": {"url": "data:,"}}]
    messages = [{"role": "user", "content": content}]
    assert "text as its content" in client.refusal("/v1/chat/completions", messages=messages)


def test_models(openai_client):
    (model,) = openai_client.models.list()
    assert (model.id, model.max_model_len) == (NAME, CONTEXT)
    assert openai_client.models.retrieve(NAME).id == NAME
    with pytest.raises(openai.NotFoundError):
        openai_client.models.retrieve("other")


def test_nemos_front_end(client, reference):
    assert client.get("/v1/health").json() == {"status": "ok"}
    assert client.get("/v1/triton_health").status_code == 200
    fields = {"model": "triton_model", "max_tokens": 12, "temperature": 0, "top_p": 0, "top_k": 0}
    for path in ("/v1/completions/", "/completions"):
        reply = client.post(path, json=fields | {"prompt": PROMPT}, allow_redirects=False).json()
        assert reply["choices"][0]["text"] == reference.text(PROMPT, 12)
    reply = client.ask("/v1/chat/completions/", messages=MESSAGES, **fields)
    assert reply["choices"][0]["token_ids"] == reference.generate(reference.chat_ids(MESSAGES), 12)
    reply = client.ask("/v1/completions", prompt=PROMPT, logprobs=True, **fields)
    assert len(reply["choices"][0]["logprobs"]["token_logprobs"]) == 12
