import json
import subprocess
import sys

import pytest

import megarun
from support.commands import run_megarun
from support.fixtures import GPT3, LLAMA3


def test_json_lines_are_in_input_order():
    prompts = ["The baker counts", "Why"]
    run = run_megarun("generate", LLAMA3.path, *prompts, "--json", "--seed=3", "--max-tokens=5")
    with megarun.load(LLAMA3.path) as llm:
        expected = llm.generate(prompts, seed=3, max_tokens=5)
    rows = [json.loads(line) for line in run.stdout.splitlines()]
    assert [(row["text"], row["token_ids"]) for row in rows] == [
        (result.text, result.token_ids) for result in expected
    ]


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["/no/such/folder", "a"], "does not exist"),
        ([LLAMA3.folder / "tokenizer", "a"], "is not a Megatron, NeMo or Hugging Face checkpoint"),
        ([LLAMA3.path, "a", "--temprature", "0"], "--temprature"),
        ([LLAMA3.path, "a", "--top-p", "7"], "top_p must be"),
        ([LLAMA3.path, "a", "--stop-token-ids", "420"], "token id 420"),
        ([LLAMA3.path, "a", "--set", "rotary_bass=5"], "no setting named rotary_bass"),
        ([GPT3.path, "yellow boats " * 40], "the context holds 64"),
    ],
)
def test_bad_input_gets_a_short_message(args, cause):
    run = run_megarun("generate", *args)
    assert (run.status, run.stdout) == (2, "")
    assert cause in run.stderr
    assert "Traceback" not in run.stderr


def test_the_command_imports_nothing_heavy():
    code = "import sys, megarun.cli; print({'torch', 'numba', 'numpy', 'fastapi'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
