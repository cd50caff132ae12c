"""The web page, in Chromium."""

# ruff: noqa: F811
import math
import re
from itertools import pairwise

import pytest
from playwright.sync_api import expect

from megarun.server.settings import Login, PageDefaults
from support.fixtures import LLAMA3
from support.pages import be_greedy, browser, button, field, generate, open_page, say  # noqa: F401
from support.processes import wait_until
from support.scripted import table_model, tokenizer_of
from support.serving import NAME, PROMPT

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="alert(1)">'


def test_the_playground_colours_tokens_and_shows_their_alternatives(open_page, reference):
    page = open_page()
    be_greedy(page, 12)
    assert generate(page, PROMPT) == PROMPT + reference.text(PROMPT, 12)
    expect(page.get_by_role("status")).to_have_text(re.compile("^12 tokens.*reached the token"))

    page.locator(".token").first.hover()
    best = reference.table(reference.encode(PROMPT))[-1].topk(5).values.exp().tolist()
    shown = page.locator(".alternative span").all_text_contents()
    assert [float(text[:-1]) / 100 for text in shown] == pytest.approx(best, abs=6e-4)

    field(page, "Score the prompt too").check()
    assert generate(page, "the baker") == "the baker" + reference.text("the baker", 12)
    logprobs = reference.logprobs(reference.encode("the baker"))
    for token, logprob in zip(page.locator(".token").all(), logprobs, strict=False):
        level = sum(math.exp(logprob) < least for least in (0.8, 0.4, 0.1, 0.01))
        assert f"level-{level}" in token.get_attribute("class")


def test_every_control_reaches_the_server(open_page):
    page = open_page()
    field(page, "Nucleus").check()
    expect(field(page, "Top-p")).to_have_value("0.9")
    field(page, "Top-k slider").press("ArrowRight")
    expect(field(page, "Nucleus")).not_to_be_checked()
    typed = {"Min-p": "0.1", "Repetition penalty": "1.5", "Max new tokens": "9", "Seed": "4"}
    for label, text in (typed | {"Min new tokens": "2", "Stop strings": "one\ntwo\\n"}).items():
        page.get_by_label(label).first.fill(text)
    page.get_by_label("BOS token").select_option("Add")
    with page.expect_request("**/v1/completions") as sent:
        generate(page, PROMPT)
    assert sent.value.post_data_json == {
        "temperature": 0.8,
        "top_p": 0.9,
        "top_k": 1,
        "min_p": 0.1,
        "repetition_penalty": 1.5,
        "max_tokens": 9,
        "min_tokens": 2,
        "seed": 4,
        "add_bos": True,
        "stop": ["one", "two\n"],
        "prompt": PROMPT,
        "echo": False,
        "logprobs": 5,
        "clamp_max_tokens": True,
        "stream": True,
    }


def test_stop_cancels_a_stream(open_page, llm, slow_engine):
    page = open_page()
    be_greedy(page, 4000)
    button(page, "The capital of France is").click()
    expect(page.locator(".token").nth(2)).to_be_attached()
    button(page, "Stop").click()
    expect(page.get_by_role("status")).to_contain_text("tokens/s")
    expect(page.get_by_role("status")).to_contain_text("stopped")
    wait_until(lambda: llm.driver.engine.is_idle)
    assert page.locator(".token").count() < 1000


def test_a_chat_sends_its_history(open_page, reference):
    page = open_page()
    page.get_by_role("tab", name="Chat").click()
    be_greedy(page, 8)
    page.get_by_label("System message").fill("Be brief")
    messages = [{"role": "system", "content": "Be brief"}]
    for text in (PROMPT, "And then"):
        messages.append({"role": "user", "content": text})
        messages.append(
            {"role": "assistant", "content": reference.text(reference.chat_ids(messages), 8)}
        )
        assert say(page, text) == messages[-1]["content"]
    button(page, "Retry").click()
    expect(button(page, "Retry")).to_be_enabled()
    assert page.locator(".message .text").all_text_contents() == [
        m["content"] for m in messages[1:]
    ]
    button(page, "New chat").click()
    expect(page.locator(".message")).to_have_count(0)


def test_nemos_dialogue_behind_a_login(open_page, start_server):
    quality = {"name": "Quality", "key": "quality", "type": "int", "min": 0, "max": 9, "default": 7}
    defaults = PageDefaults(chat=True, system="Be kind", assistant="Bot", attributes=[quality])
    server, _ = start_server(page=defaults, login=Login(None, "baker", "secret"))
    page = open_page(server.url, http_credentials={"username": "baker", "password": "secret"})
    be_greedy(page, 2)
    with page.expect_request("**/v1/completions") as sent:
        say(page, "Hi")
    assert sent.value.post_data_json["prompt"] == (
        "<extra_id_0>System\nBe kind\n<extra_id_1>User\nHi\n"
        "<extra_id_1>Bot\n<extra_id_2>quality:7\n"
    )
    assert "<extra_id_2>" in sent.value.post_data_json["stop"]


def test_text_stays_text(open_page, start_server):
    """This model answers a full stop with an element, and a character of four tokens."""
    tokenizer = tokenizer_of(LLAMA3)
    tokenizer.chat_template = "{{ messages[-1].content }}"
    table = [[0.0] * tokenizer.vocab_size for _ in range(tokenizer.vocab_size)]
    for token_id, following in pairwise([*tokenizer.encode(".<hr>🌤"), tokenizer.eos_id]):
        table[token_id][following] = 50
    server, _ = start_server(table_model(table, tokenizer), name=MARKUP)
    page = open_page(server.url)
    assert generate(page, f"{MARKUP} a.") == f"{MARKUP} a.<hr>🌤"
    page.get_by_role("tab", name="Chat").click()
    assert say(page, f"{MARKUP} a.") == "<hr>🌤"
    expect(page.get_by_role("heading", level=1)).to_contain_text(MARKUP)
    assert page.locator("hr, img[src=x]").count() == 0


def test_the_keyboard_alone(open_page, reference):
    page = open_page()
    be_greedy(page, 3)
    page.get_by_role("tab", name="Playground").focus()
    for key in ("Tab", "Tab", "a", "Control+Enter"):
        page.keyboard.press(key)
    expect(button(page, "Continue")).to_be_enabled()
    for key in ("Tab", "Tab", "Tab", "Tab", "Home"):
        page.keyboard.press(key)
    expect(page.get_by_role("tooltip")).to_contain_text("Log-prob")
    page.keyboard.press("Escape")
    expect(page.get_by_role("tooltip")).to_be_hidden()

    page.get_by_role("tab", name="Playground").press("ArrowLeft")
    summary = page.get_by_role("tabpanel", name="Model")
    assert reference.model.num_parameters() // 1000 == int(summary.text_content().split(".")[0])
    expect(summary).to_contain_text("LlamaForCausalLM")
    expect(page).to_have_title(f"{NAME} · megarun")


def test_a_dark_phone(open_page):
    page = open_page(
        viewport={"width": 340, "height": 640}, is_mobile=True, has_touch=True, color_scheme="dark"
    )

    def brightness():
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return max(map(int, re.findall(r"\d+", colour)))

    assert brightness() < 50
    button(page, "Switch between light and dark").tap()
    page.reload()
    expect(page.get_by_role("tabpanel")).to_be_visible()
    assert brightness() > 200

    button(page, "Settings").tap()
    be_greedy(page, 20)
    button(page, "Settings").tap()
    generate(page, "a" * 200)
    page.locator(".token").first.tap()
    expect(page.get_by_role("tooltip")).to_be_in_viewport(ratio=1)
    for tab in page.get_by_role("tab").all():
        tab.tap()
        for box in ("html", "main"):
            assert page.locator(box).evaluate("box => box.scrollWidth") <= 340
