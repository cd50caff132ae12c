"""Templates, end tokens and sampling defaults that come from outside the tokenizer's main file."""

import json

import pytest
import transformers

import megarun
from megarun.checkpoint.loader import open_checkpoint
from megarun.text.chat import render_chat
from support.commands import run_megarun
from support.fixtures import LLAMA3
from support.saves import copy_run, edit_args

TALK = [
    {"role": "system", "content": " Be brief /think"},
    {"role": "user", "content": "100% hi "},
    {"role": "assistant", "content": "no /think "},
    {"role": "user", "content": "hi"},
]
# As megatron-core 0.21's SFTTokenizer renders TALK.
RENDERED = {
    "identity": " Be brief /think100% hi no /think hi",
    "nemotron-h-aligned": "<SPECIAL_10>System\nBe brief /think\n<SPECIAL_11>User\n100% hi\n"
    "<SPECIAL_11>Assistant\nno /think\n<SPECIAL_11>User\nhi\n<SPECIAL_11>Assistant\n",
    "nemotron-nano-v2": "<SPECIAL_10>System\nBe brief\n<SPECIAL_11>User\n100% hi\n"
    "<SPECIAL_11>Assistant\nno /think\n<SPECIAL_12>\n<SPECIAL_11>User\nhi\n",
    "default": "the tokenizer's own",
}


@pytest.fixture
def run(tmp_path):
    return copy_run(LLAMA3, tmp_path)


def beside_tokenizer(run, name, text):
    (run.parent / "tokenizer" / name).write_text(text)


@pytest.mark.parametrize("style", RENDERED)
def test_the_template_that_megatron_trained_with(style, run, tmp_path):
    beside_tokenizer(run, "chat_template.jinja", RENDERED["default"])
    edit_args(run, sft=True, tokenizer_type="SFTTokenizer", sft_tokenizer_prompt_format=style)
    assert render_chat(open_checkpoint(run).tokenizer, TALK) == RENDERED[style]
    assert run_megarun("export", run, tmp_path / "out").status == 0
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert exported.apply_chat_template(TALK, tokenize=False) == RENDERED[style]


def test_a_format_that_is_not_known_is_refused(run):
    edit_args(run, tokenizer_type="SFTTokenizer", sft_tokenizer_prompt_format="wobble")
    with pytest.raises(megarun.CheckpointError, match="sft_tokenizer_prompt_format='wobble'"):
        open_checkpoint(run)


def test_the_users_template_is_text_or_a_file(tmp_path):
    template = "{{ messages[-1].content }}!"
    (tmp_path / "mine.jinja").write_text(template, encoding="utf-8-sig")
    for given in (template, tmp_path / "mine.jinja"):
        tokenizer = open_checkpoint(LLAMA3.path, chat_template=given).tokenizer
        assert render_chat(tokenizer, TALK) == "hi!"
    for given, problem in [("missing.jinja", "missing.jinja"), ("{% if %}", "not a valid Jinja")]:
        with pytest.raises(megarun.OptionError, match=problem):
            open_checkpoint(LLAMA3.path, chat_template=given)


def test_a_tool_calls_arguments_may_be_json_text():
    template = "{{ messages[0].tool_calls[0].function.arguments | tojson }}"
    call = {"type": "function", "function": {"name": "f", "arguments": '{"a": "é"}'}}
    message = {"role": "assistant", "content": None, "tool_calls": [call]}
    tokenizer = open_checkpoint(LLAMA3.path, chat_template=template).tokenizer
    assert render_chat(tokenizer, [message]) == '{"a": "é"}'


def test_end_tokens_and_defaults_beside_the_tokenizer_stop_and_are_exported(run, tmp_path):
    prompt, greedy = LLAMA3.expected["input_ids"][0, :8], LLAMA3.expected["greedy"][0].tolist()
    saved = {"eos_token_id": sorted([419, greedy[2]]), "do_sample": True, "temperature": 0.5}
    beside_tokenizer(run, "generation_config.json", json.dumps(saved))
    with megarun.load(run, dtype="float32") as llm:
        (result,) = llm.generate(prompt, temperature=0)
    assert result.token_ids == greedy[: greedy.index(greedy[2]) + 1]
    run_megarun("export", run, tmp_path / "out")
    assert (
        json.loads((tmp_path / "out/generation_config.json").read_text()).items() >= saved.items()
    )


def test_model_defaults_fill_in_only_what_a_request_leaves_out(run):
    saved = {"do_sample": True, "temperature": 0.2, "top_k": 3}
    beside_tokenizer(run, "generation_config.json", json.dumps(saved))
    with megarun.load(run) as plain, megarun.load(run, model_defaults=True) as own:

        def sample(llm, **options):
            return llm.generate("The", seed=1, max_tokens=20, **options)[0].token_ids

        assert sample(own) == sample(plain, temperature=0.2, top_k=3) != sample(plain)
        assert sample(own, temperature=1.0, top_k=0) == sample(plain)


def test_a_template_that_needs_a_calls_arguments_as_text_gets_them_so():
    template = (
        "{{ messages[0].content }}{{ 'with ' + messages[-1].tool_calls[0].function.arguments }}"
    )
    template += "{{ messages[-1].tool_calls[0].function.name }}"
    tokenizer = open_checkpoint(LLAMA3.path, chat_template=template).tokenizer
    call = {"function": {"name": "f", "arguments": '{"city": "Köln"}'}}
    rendered = render_chat(tokenizer, [{"role": "assistant", "tool_calls": [call]}])
    assert rendered == 'with {"city": "Köln"}f'
