"""The web page keeps what a person typed or got, and says what is wrong in its own words."""

# ruff: noqa: F811
import json
import re
from itertools import pairwise

import jsonschema
import pytest
from playwright.sync_api import expect

import megarun
from megarun.server.settings import Login
from support.fixtures import LLAMA3
from support.pages import (  # noqa: F401
    be_greedy,
    browser,
    button,
    field,
    generate,
    open_page,
    relaying,
    say,
)
from support.scripted import reciting_model, table_model, tokenizer_of
from support.serving import PROMPT

pytestmark = pytest.mark.slow


@pytest.fixture
def relay(server):
    with relaying(server.url) as running:
        yield running


@pytest.fixture
def short_context(start_server, reference):
    with megarun.load(reference.folder, max_length=128) as llm:
        yield start_server(llm, name="short")[0]


def open_chat(page):
    page.get_by_role("tab", name="Chat").click()
    return page


def messages(page):
    return page.locator(".message > .text").all_text_contents()


def expect_alert(page, words):
    expect(page.get_by_role("alert")).to_contain_text(words)
    expect(button(page, "Stop")).to_be_hidden()


def reload(page):
    page.reload()
    expect(page.get_by_role("tabpanel")).to_be_visible()


def test_a_failed_request_changes_no_conversation(open_page, relay, server):
    page = open_chat(open_page(relay.url))
    be_greedy(page, 4)
    before = ["a", say(page, "a")]
    relay.target = None
    for _ in range(2):
        button(page, "Retry").click()
        expect_alert(page, "The server cannot be reached.")
    field(page, "Message").fill("b")
    button(page, "Send").click()
    expect_alert(page, "The server cannot be reached.")
    relay.target = server.url
    field(page, "Top-p").fill("7")
    button(page, "Retry").click()
    expect_alert(page, "Correct Top-p")
    assert (messages(page), field(page, "Message").input_value()) == (before, "b")

    field(page, "Top-p").fill("1")
    button(page, "Retry").click()
    expect(field(page, "Message")).to_have_value("")
    assert messages(page)[:3] == [*before, "b"]


def test_a_server_that_dies_in_mid_answer_leaves_both_answers(open_page, relay, slow_engine):
    page = open_chat(open_page(relay.url))
    be_greedy(page, 2)
    first = say(page, PROMPT)
    be_greedy(page, 3000)
    button(page, "Retry").click()
    expect(page.locator(".token").nth(3)).to_be_attached()
    relay.target = None
    expect_alert(page, "The connection to the server was lost")
    expect(page.locator(".message footer")).to_contain_text("cut off")
    assert len(messages(page)[1]) > len(first)
    button(page, "Earlier answer").click()
    assert messages(page) == [PROMPT, first]


def test_a_reload_or_a_wrong_click_loses_nothing(open_page, server):
    page = open_page()
    be_greedy(page, 3)
    output = generate(page, PROMPT)
    button(page, "Clear").dblclick()
    conversation = ["a", say(open_chat(page), "a")]
    field(page, "Message").fill("half a thought")
    button(page, "New chat").dblclick()
    reload(page)
    button(page, "Undo").click()
    page.goto(f"{server.url}/health")
    page.go_back()
    expect(field(page, "Message")).to_have_value("half a thought")
    assert messages(page) == conversation
    expect(field(page, "Greedy")).to_be_checked()
    page.get_by_role("tab", name="Playground").click()
    button(page, "Undo").click()
    assert (field(page, "Prompt").input_value(), field(page, "Output").text_content()) == (
        PROMPT,
        output,
    )


def test_a_double_click_on_stop_or_a_refusal_keeps_the_answer(open_page, slow_engine):
    page = open_page()
    be_greedy(page, 3000)
    field(page, "Prompt").fill(PROMPT)
    button(page, "Generate").dblclick()
    expect(page.locator(".token").nth(2)).to_be_attached()
    button(page, "Stop").dblclick(delay=100)
    expect(page.get_by_role("status")).to_contain_text("stopped")
    output = field(page, "Output").text_content()
    page.get_by_label("JSON schema").fill('{"type": "nothing"}')
    button(page, "Generate").click()
    expect_alert(page, "JSON schema")
    expect(page.get_by_label("JSON schema")).to_have_attribute("aria-invalid", "true")
    assert field(page, "Output").text_content() == output
    expect(button(page, "Earlier answer")).to_be_hidden()


def test_continue_adds_to_the_prompt_as_it_was_typed(open_page, reference):
    page = open_page()
    be_greedy(page, 3)
    field(page, "Score the prompt too").check()
    prompt = f"🌤{reference.tokenizer.eos_token}{PROMPT}"
    generate(page, prompt)
    field(page, "Prompt").fill(f"Edited {prompt}")
    answer = reference.text(prompt, 3).rstrip("\ufffd")  # half a character is left out
    button(page, "Continue").click()
    expect(field(page, "Prompt")).to_have_value(f"Edited {prompt}{answer}")


def test_continue_goes_on_only_from_the_prompt_that_the_answer_had(open_page, reference):
    page = open_page()
    be_greedy(page, 3)
    generate(page, PROMPT)
    whole = PROMPT + reference.text(PROMPT, 3)
    for _ in range(2):  # the second time, from the earlier answer
        button(page, "Continue").click()
        expect(field(page, "Prompt")).to_have_value(whole.rstrip("\ufffd"))
        expect(button(page, "Stop")).to_be_hidden()
        while button(page, "Earlier answer").is_enabled():
            button(page, "Earlier answer").click()
    field(page, "Prompt").fill("Something else")
    expect(button(page, "Continue")).to_be_disabled()
    field(page, "Prompt").fill(PROMPT)
    field(page, "JSON schema").fill('{"type": "object"}')
    expect(button(page, "Continue")).to_be_disabled()


def test_a_system_message_that_fills_the_context_is_named(open_page, short_context):
    page = open_chat(open_page(short_context.url))
    field(page, "System message").fill("word " * 300)
    field(page, "Message").fill("a")
    button(page, "Send").click()
    expect_alert(page, "The system message alone")


def test_a_setting_is_read_exactly_or_named(open_page):
    page = open_page()
    be_greedy(page, 1)
    wrong = {"Seed": "2026-12-29", "Temperature": "", "Top-p": "0.2e", "Top-k": "1,000"}
    wrong |= {"Repetition penalty": "0", "Min new tokens": "2", "JSON schema": "{type}"}
    for label, text in wrong.items():
        page.get_by_role("textbox", name=label).fill(text)
    expect(field(page, "Greedy")).not_to_be_checked()
    field(page, "Prompt").fill(PROMPT)
    button(page, "Generate").click()
    for label in wrong:
        expect_alert(page, label)
        described = re.compile("^(Write|This is more than Max new tokens)")
        expect(page.get_by_role("textbox", name=label)).to_have_accessible_description(described)

    right = [str(2**53 + 1), "0,7", " .5", "0", "1", "0", ""]
    for label, text in zip(wrong, right, strict=True):
        page.get_by_role("textbox", name=label).fill(text)
    with page.expect_request("**/v1/completions") as sent:
        generate(page, PROMPT)
    body = sent.value.post_data_json
    assert [body["seed"], body["temperature"], body["top_p"]] == [2**53 + 1, 0.7, 0.5]


def test_a_full_context_is_no_dead_end(open_page, short_context):
    page = open_page(short_context.url)
    field(page, "Greedy").check()
    button(page, "The lighthouse keeper climbed the stairs, and").click()
    expect(page.get_by_role("status")).to_contain_text("reached the end of the context")
    generate(page, PROMPT * 20)
    expect(page.get_by_text("the model saw only the last 96 tokens")).to_be_visible()

    open_chat(page)
    button(page, "Why is the sky blue?").click()
    expect(button(page, "Retry")).to_be_enabled()
    with page.expect_request("**/v1/chat/completions") as sent:
        say(page, "b")
    assert sent.value.post_data_json["messages"] == [{"role": "user", "content": "b"}]
    expect(page.get_by_text("no longer sees the first 2 messages")).to_be_visible()
    field(page, "Message").fill(PROMPT * 20)
    button(page, "Send").click()
    expect_alert(page, "context of 128 tokens. Shorten the text.")
    assert (len(messages(page)), field(page, "Message").input_value()) == (4, PROMPT * 20)


def test_a_login_is_asked_for_in_words(open_page, relay, start_server):
    page = open_page(relay.url)
    relay.target = start_server(login=Login("secret"))[0].url
    page.route("**/info", lambda route: route.fulfill(status=401, json={}))
    button(page, "The capital of France is").click()
    expect_alert(page, "The server needs a login")
    reply = page.request.get(relay.url, headers={"Accept": "text/html"})
    assert (reply.status, "www-authenticate" in reply.headers) == (401, True)
    assert "<p>This page needs a login" in reply.text()


def test_a_restart_with_a_base_model_is_noticed(open_page, relay, start_server):
    page = open_page(relay.url)
    be_greedy(page, 2)
    generate(page, "שלום")
    for label in ("Prompt", "Output"):
        expect(field(page, label)).to_have_css("direction", "rtl")
    with megarun.load(LLAMA3.path) as llm:
        relay.target = start_server(llm, name="base")[0].url
        page.get_by_role("tab", name="Model").click()
        expect(page.get_by_role("heading", level=1)).to_contain_text("base · iter_0000010")
        expect(page.get_by_role("tabpanel")).to_contain_text("128tokens of context")

        open_chat(page).get_by_label("System message").fill("Be kind")
        expect(field(page, "What the model is given")).to_have_text("Be kind User: … Assistant:")
        with page.expect_request("**/v1/completions") as sent:
            say(page, "Hi")
        body = sent.value.post_data_json
        assert body["prompt"] == "Be kind\n\nUser: Hi\nAssistant:"
        assert body["stop"] == ["\nUser:", "\nAssistant:"]
        page.get_by_role("tab", name="Playground").click()
        expect(page.get_by_role("status")).to_contain_text("from org/tiny")


def test_a_split_character_has_one_probability(open_page, start_server):
    """Its first token is certain, and each of the other three has a probability of a half."""
    tokenizer = tokenizer_of(LLAMA3)
    table = [[0.0] * tokenizer.vocab_size for _ in range(tokenizer.vocab_size)]
    for index, (token_id, following) in enumerate(pairwise(tokenizer.encode(".🌤"))):
        table[token_id][following] = 50
        table[token_id][0] = 49.9999 if index else 0
    page = open_page(start_server(table_model(table, tokenizer))[0].url)
    be_greedy(page, 4)
    generate(page, "a.")
    page.locator(".token.level-2").hover()
    expect(page.locator(".alternative.chosen")).to_have_text("🌤12.5%")


def test_arrow_keys_keep_their_place_under_a_resting_mouse(open_page):
    page = open_page(viewport={"width": 900, "height": 420})
    be_greedy(page, 500)
    generate(page, PROMPT)
    field(page, "Output").hover()
    for key in ("Home", "ArrowRight", "ArrowRight"):
        field(page, "Output").press(key)
        page.wait_for_timeout(150)  # the browser tells of what scrolled under the pointer late
    expect(page.locator(".token").nth(2)).to_have_class(re.compile("current"))


def test_reasoning_is_shown_apart_and_not_sent_back(open_page, start_server):
    tokenizer = tokenizer_of(LLAMA3)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}<think>{{ '\n' }}"
    llm = reciting_model(tokenizer, tokenizer.encode("\nAB</think>CD"))
    page = open_chat(open_page(start_server(llm)[0].url))
    be_greedy(page, 20)
    assert say(page, "a") == "CD"
    assert page.locator(".reasoning .token").all_text_contents() == ["A", "B"]
    assert page.locator(".message > .text .token").all_text_contents() == ["C", "D"]
    with page.expect_request("**/v1/chat/completions") as sent:
        say(page, "b")
    assert sent.value.post_data_json["messages"][1] == {"role": "assistant", "content": "CD"}


def test_an_answer_fits_the_schema(open_page):
    page = open_chat(open_page())
    schema = {"type": "array", "items": {"enum": ["a", "b"]}, "minItems": 2, "maxItems": 2}
    page.get_by_label("JSON schema").fill(json.dumps(schema))
    page.get_by_label("Seed").fill("1")
    jsonschema.validate(json.loads(say(page, "a")), schema)
