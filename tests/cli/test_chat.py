import json
import os
import re
import signal
from unittest import mock

import pytest

from support.commands import run_megarun
from support.fixtures import LLAMA3
from support.scripted import loading_gives, reciting_model, tokenizer_of

TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}|{% endfor %}>"


@pytest.fixture
def llm():
    """Always answers `Ok!`, in a context of 512 tokens."""
    tokenizer = tokenizer_of(LLAMA3)
    tokenizer.chat_template = TEMPLATE
    llm = reciting_model(tokenizer, tokenizer.encode(">Ok!"))
    with loading_gives(llm):
        yield llm


def prompts_of(run, llm):
    rows = map(json.loads, run.stdout.splitlines())
    return [llm.tokenizer.decode(row["prompt_token_ids"]) for row in rows]


def test_each_line_is_a_turn(llm):
    typed = "\ufeffone\r\n\r\ntwo\n/reset\nthree\n/exit\nfour"
    run = run_megarun("chat", "model", "--system=S", "--json", stdin=typed)
    assert prompts_of(run, llm) == ["s:S|u:one|>", "s:S|u:one|a:Ok!|u:two|>", "s:S|u:three|>"]


def test_earlier_turns_come_from_the_cache(llm):
    run = run_megarun("chat", "model", stdin="#" * 200 + "\nagain")
    first, second = map(int, re.findall(r"(\d+) of \d+ prompt tokens were cached", run.stderr))
    assert (run.stdout, first) == ("Ok!\nOk!\n", 0)
    assert second >= 192


def test_a_full_context_forgets_the_oldest_turns_and_says_so(llm):
    lines = ["#" * 200, "%" * 100, "&" * 100]
    run = run_megarun("chat", "model", "--system=S", "--json", stdin="\n".join(lines))
    assert prompts_of(run, llm)[-1] == f"s:S|u:{lines[1]}|a:Ok!|u:{lines[2]}|>"
    assert run.stderr.count("forgetting the oldest 2 messages") == 1


def test_an_interrupt_cuts_one_answer_short(llm):
    written = []

    def write(text):
        written.append(text)
        if len(written) == 1:
            os.kill(os.getpid(), signal.SIGINT)

    with mock.patch("megarun.cli.generate.write", write):
        run = run_megarun("chat", "model", stdin="one\ntwo\n")
    assert (run.status, "".join(written)) == (0, "O\nOk!\n")


def test_a_model_with_no_template_is_refused_before_the_first_turn():
    run = run_megarun("chat", LLAMA3.path)
    assert (run.status, "no chat template" in run.stderr) == (2, True)
