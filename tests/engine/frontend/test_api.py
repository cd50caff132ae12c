"""Prompts, options, conversations and streams, as `LLM` takes them."""

import math
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

import megarun
from megarun import EngineError, OptionError, Options, PromptError
from megarun.settings import Settings
from megarun.util import progress_bar
from support.evaluating import STORIES
from support.fixtures import LLAMA2
from support.scripted import table_model

BOS, GREEDY = 1, Options(temperature=0, max_tokens=8, ignore_eos=True)
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def llm():
    with megarun.load(LLAMA2.path) as llm:
        yield llm


@pytest.fixture
def use_template(llm, monkeypatch):
    return lambda template: monkeypatch.setattr(llm.tokenizer, "chat_template", template)


def test_a_prompt_may_be_bare_or_an_array(llm):
    token_ids, expected = (LLAMA2.expected[name].flatten() for name in ("input_ids", "greedy"))
    for prompts in (token_ids[:8], token_ids[:8].tolist(), [token_ids[:8].numpy()]):
        (result,) = llm.generate(prompts, GREEDY)
        assert result.token_ids == expected[:8].tolist()
    assert llm.generate([]) == []


@pytest.mark.parametrize(
    ("prompt", "add_bos", "count"),
    [
        ("Hello", True, 1),
        ("Hello", False, 0),
        ("<s>Hello", None, 1),
        ("<s>Hello", True, 1),
        ([5], None, 0),
        ([5], True, 1),
        ("", True, 1),
    ],
)
def test_bos_is_never_doubled(llm, prompt, add_bos, count):
    (result,) = llm.generate(prompt, max_tokens=0, add_bos=add_bos)
    assert result.prompt_token_ids.count(BOS) == count


@pytest.mark.parametrize("add_bos", [None, True])
def test_a_template_and_a_tokenizer_that_both_add_bos_give_one(
    llm, use_template, monkeypatch, add_bos
):
    monkeypatch.setattr(llm.tokenizer, "adds_bos", True)
    use_template("{{ bos_token }}{{ messages[0].content }}")
    (result,) = llm.chat(HELLO, max_tokens=0, add_bos=add_bos)
    assert result.prompt_token_ids[0] == BOS
    assert result.prompt_token_ids.count(BOS) == 1


def test_templates_render_as_in_transformers(tiny, monkeypatch):
    template = """{% for message in messages %}
        {% if loop.index > 1 %}{% break %}{% endif %}
    {% generation %}{{ message.content | trim }}{% endgeneration %}
    {% endfor %}{{ options | tojson }}{{ eos_token if add_generation_prompt }}\n"""
    monkeypatch.setattr(tiny.llm.tokenizer, "chat_template", template)
    variables = {"options": {"é": "<b>"}}
    expected = tiny.tokenizer.apply_chat_template(
        HELLO * 2, chat_template=template, add_generation_prompt=True, **variables
    )
    (result,) = tiny.llm.chat(HELLO * 2, template_variables=variables, max_tokens=0)
    assert result.prompt_token_ids == expected["input_ids"]


def test_a_conversation_can_be_streamed_and_have_text_parts(llm, use_template):
    use_template("{{ messages[0].content }}")
    parts = [{"type": "text", "text": text} for text in ("Hel", "lo")]
    deltas = llm.stream([{"role": "user", "content": parts}], GREEDY)
    (expected,) = llm.generate("Hello", GREEDY, add_bos=False)
    assert "".join(delta.text for delta in deltas) == expected.text


@pytest.mark.parametrize(
    ("template", "conversation", "cause"),
    [
        (None, HELLO, "no chat template"),
        ("{{ messages.__class__.__mro__ }}", HELLO, "unsafe"),
        ("{{ messages.append(1) }}", HELLO, "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", HELLO, "roles must alternate"),
        ("a", "Hello", "a list of messages"),
        ("a", [{"role": "user"}], "text as its content"),
        ("a", [{"role": "user", "content": [{"type": "image"}]}], "text as its content"),
    ],
)
def test_conversations_that_are_refused(llm, use_template, template, conversation, cause):
    use_template(template)
    with pytest.raises(PromptError, match=cause):
        llm.chat(conversation)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"temprature": 0}, "did you mean 'temperature'"),
        ({"temperature": math.nan}, "temperature must be"),
        ({"top_k": 1.5}, "top_k must be"),
        ({"n": True}, "n must be"),
        ({"stop": [""]}, "stop must be"),
        ({"logit_bias": {1: math.inf}}, "logit_bias"),
        ({"min_tokens": 3, "max_tokens": 2}, "exceeds max_tokens"),
        ({"n": 3, "num_beams": 2}, "exceeds num_beams"),
        ({"stop": "a", "num_beams": 2}, "stop strings do not work with num_beams"),
    ],
)
def test_bad_options_are_refused_by_name(options, cause):
    with pytest.raises(OptionError, match=cause):
        Options(**options)


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [([], "empty"), ([365], "token id 365"), ([1.0], "a list of ids"), ([5] * 121, "room for 7")],
)
def test_a_bad_prompt_is_named_before_anything_runs(llm, prompt, cause):
    num_steps = llm.stats.num_steps
    with pytest.raises(PromptError, match=f"index 1 of 2 prompts: .*{cause}"):
        llm.generate(["a", prompt], GREEDY)
    assert llm.stats.num_steps == num_steps


def test_results_with_whole_rows_can_be_compared(llm):
    options = GREEDY.replace(full_logprobs=True, prompt_logprobs=0)
    first, same, other = llm.generate(["a b", "a b", "a c"], options)
    assert first == same
    assert first.prompt_score != other.prompt_score


def test_stop_token_ids_may_be_a_tensor():
    assert Options(stop_token_ids=torch.tensor([5, 6])).stop_token_ids == (5, 6)


def test_the_default_length_is_256_or_what_the_context_leaves():
    results = table_model(torch.zeros(4)).generate([[0], [0] * 500])
    assert [len(result.token_ids) for result in results] == [256, 12]


def test_leaving_a_stream_cancels_it(llm):
    for _ in llm.stream("Hello", n=3, max_tokens=100, ignore_eos=True):
        assert llm.stats.num_running == 3
        break
    assert (llm.stats.num_running, llm.stats.num_used_blocks) == (0, 0)


def test_streams_can_be_interleaved(llm):
    expected = llm.generate(["a", "b"], GREEDY)
    pairs = list(zip(llm.stream("a", GREEDY), llm.stream("b", GREEDY), strict=True))
    assert [a.token_ids + b.token_ids for a, b in pairs] == [
        list(pair) for pair in zip(*(result.token_ids for result in expected), strict=True)
    ]


def test_threads_share_one_model(llm):
    prompts = [[5 + index] * 3 for index in range(12)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda prompt: llm.generate(prompt, GREEDY)[0], prompts))
    assert results == llm.generate(prompts, GREEDY)


def test_closing_ends_an_open_stream():
    llm = table_model(torch.zeros(4))
    deltas = llm.stream([0])
    next(deltas)
    llm.close()
    with pytest.raises(EngineError, match="closed"):
        list(deltas)


def test_the_manual_lists_every_option_and_setting():
    page = (Path(__file__).parents[3] / "docs" / "options.md").read_text()
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", page, re.MULTILINE))
    declared = {*Options.__dataclass_fields__, *Settings.__dataclass_fields__}
    of_load = {
        "tokenizer",
        "config",
        "base",
        "progress",
        "revision",
        "ignore_settings",
        "model_defaults",
        "average",
        "average_weights",
        "chat_template",
    }
    assert set(re.findall(r"`(\w+)`", first_cells)) == declared | of_load


def test_a_model_and_a_result_print_usefully():
    with megarun.load(STORIES / "checkpoint") as llm:
        (result,) = llm.generate("On Monday the baker", temperature=0, max_tokens=1, logprobs=5)
        assert repr(llm).startswith("<LLM stories · iter_0000400: 35,840 parameters")
    assert repr(result) == f"<Result {result.text!r}: 1 token, length>"


def test_a_notebook_gets_a_progress_bar(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ipykernel", mock.Mock())
    with progress_bar("Loading", 4) as advance:
        advance(4)
    assert "Loading: 100%" in capsys.readouterr().err
