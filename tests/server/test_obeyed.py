"""A request is honoured whole, or refused."""

import pytest

import megarun
from support.evaluating import STORIES
from support.serving import error_message

THINKS = "{{ messages[-1].content }}<think>{# </think> #}"
ASK = {"messages": [{"role": "user", "content": "On Monday"}], "max_tokens": 40, "ignore_eos": True}


@pytest.fixture(scope="module")
def thinker():
    with megarun.load(STORIES / "checkpoint", chat_template=THINKS, max_length=128) as llm:
        yield llm


@pytest.mark.parametrize(
    ("name", "status"),
    [("iter_0000100", 404), ("runs/a/iter_0000100", 404), ("iter_0000400", 200), ("any", 200)],
)
def test_another_saves_name_is_not_answered(start_server, thinker, name, status):
    _, client = start_server(thinker)
    reply = client.post("/v1/completions", json={"model": name, "prompt": "On", "max_tokens": 1})
    assert reply.status_code == status


@pytest.mark.parametrize("budget", [0, 5])
@pytest.mark.parametrize("constraint", [{}, {"regex": "[a-z]+"}])
def test_reasoning_is_closed_at_its_budget(thinker, budget, constraint):
    keywords = {"max_tokens": 40, "temperature": 0, "ignore_eos": True, **constraint}
    (free,) = thinker.chat(ASK["messages"], **keywords)
    (held,) = thinker.chat(ASK["messages"], thinking_token_budget=budget, **keywords)
    closing = thinker.tokenizer.encode("</think>")
    assert held.token_ids[: budget + len(closing)] == free.token_ids[:budget] + closing
    assert (free.content, bool(held.content)) == ("", True)


def test_anthropics_budget_is_that_budget(start_server, thinker):
    _, client = start_server(thinker)
    thinking = {"type": "enabled", "budget_tokens": 5}
    reply = client.post("/v1/messages", json=ASK | {"thinking": thinking}).json()
    assert [block["type"] for block in reply["content"]] == ["thinking", "text"]


def test_reasoning_is_split_from_content_unasked(start_server, thinker):
    _, client = start_server(thinker)
    reply = client.post("/v1/chat/completions", json=ASK | {"temperature": 0}).json()
    (expected,) = thinker.chat(ASK["messages"], max_tokens=40, ignore_eos=True, temperature=0)
    message = reply["choices"][0]["message"]
    assert (message["reasoning"], message["content"] or "") == (expected.reasoning, "")


@pytest.mark.parametrize("field", ["guided_regex", "stop_sequences", "response_format", "n_beams"])
def test_another_protocols_option_is_not_dropped(client, field):
    reply = client.put("/generate", json={"sentences": ["The"], field: "x"})
    assert field in error_message(reply)
