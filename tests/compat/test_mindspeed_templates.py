"""Prompt types, against what MindSpeed-LLM's own `encode_oneturn` gave at its commit c77308a."""

import json
from pathlib import Path

import pytest

from megarun.compat.mindspeed_templates import TEMPLATES
from megarun.errors import PromptError

MESSAGES = [
    {"role": "user", "content": "a{0}"},
    {"role": "assistant", "content": "<think>\nx\n</think>\n\nb"},
    {"role": "user", "content": "c"},
]
EXPECTED = json.loads((Path(__file__).parent / "mindspeed_prompts.json").read_text("utf-8"))


class Pieces:
    """Gives each text that it is asked for an id of its own, so that the cuts show."""

    bos_token_id, eos_token_id = 0, 1

    def __init__(self):
        self.texts = ["<s>", "</s>"]

    def convert_tokens_to_ids(self, text):
        self.texts.append(text)
        return len(self.texts) - 1

    def encode(self, text, add_special_tokens):
        return [self.convert_tokens_to_ids(text)]


def render(name, messages, enable_thinking=False):
    tokenizer = Pieces()
    token_ids = TEMPLATES[name].encode(tokenizer, messages, enable_thinking)
    return "¦".join(tokenizer.texts[token_id] for token_id in token_ids)


@pytest.mark.parametrize("name", TEMPLATES)
def test_pieces_are_mindspeeds(name):
    with_system = [{"role": "system", "content": "S"}, *MESSAGES]
    assert [render(name, MESSAGES[2:]), render(name, with_system)] == EXPECTED[name]


def test_thinking_leaves_the_answer_open():
    assert render("qwen3", MESSAGES[2:], enable_thinking=True).endswith("assistant\n")


def test_messages_that_do_not_alternate():
    text = render("chatml", [{"role": "tool", "content": "4"}])
    assert text.replace("¦", "") == "<|im_start|>tool\n4<|im_end|>\n<|im_start|>assistant\n"
    with pytest.raises(PromptError, match="from user to assistant"):
        render("llama2", MESSAGES[:2])
