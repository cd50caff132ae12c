import json
import re
import subprocess
import sys

import pytest

import megarun
from support.commands import run_megarun
from support.fixtures import GPT3, LLAMA3
from support.scripted import loading_gives, reciting_model, table_model, tokenizer_of
from support.terminals import run_in_terminal


def test_json_lines_are_in_input_order():
    prompts = ["The baker counts", "Why"]
    run = run_megarun("generate", LLAMA3.path, *prompts, "--json", "--seed=3", "--max-tokens=5")
    with megarun.load(LLAMA3.path) as llm:
        expected = llm.generate(prompts, seed=3, max_tokens=5)
    rows = [json.loads(line) for line in run.stdout.splitlines()]
    assert [(row["text"], row["token_ids"]) for row in rows] == [
        (result.text, result.token_ids) for result in expected
    ]


def reciting(text):
    tokenizer = tokenizer_of(LLAMA3)
    return loading_gives(reciting_model(tokenizer, tokenizer.encode(text)))


def test_a_pipe_gets_the_exact_continuation_and_stderr_the_speed():
    with reciting("Q\x1b[2J🌤"):
        run = run_megarun("generate", "model", "Q", "--temperature=0", "--top-p=0.9")
    assert run.stdout == "\x1b[2J🌤\n"
    assert re.fullmatch(r"9 tokens in [\d.]+ s: [\d.]+ tokens/s\n", run.stderr)


@pytest.mark.parametrize("args", [[], ["--n=2"]])
def test_a_terminal_gets_the_prompt_too_and_no_control_characters(args):
    with reciting("Q\x1b[2J"):
        run = run_in_terminal("generate", "model", "\aQ", *args)
    assert run.stdout.startswith("\x1b[2m\\x07Q\x1b[0m\\x1b[2J\n")


@pytest.mark.parametrize("stdin", ["a\nb", "a\nb\n", "\ufeffa\r\nb\r\n"])
@pytest.mark.parametrize("args", [[], ["-"]])
def test_stdin_is_one_prompt(args, stdin):
    run = run_megarun("generate", LLAMA3.path, *args, "--json", "--max-tokens=1", stdin=stdin)
    assert json.loads(run.stdout)["prompt"] == "a\nb"


def test_stdin_that_is_not_utf8_is_refused():
    run = run_megarun("generate", LLAMA3.path, stdin="café".encode("latin-1"))
    assert (run.status, "not UTF-8 at byte 3" in run.stderr) == (2, True)


def test_token_ids_in_and_every_asked_for_field_out():
    token_ids, logits = LLAMA3.expected["input_ids"].flatten(), LLAMA3.expected["logits"]
    rows = logits.reshape(len(token_ids), -1)[:, :420].float().log_softmax(-1)
    asked = ["--logprobs=2", "--prompt-logprobs=1", "--full-logprobs", "--max-tokens=1"]
    prompt = str(token_ids[:3].tolist())
    run = run_megarun("generate", LLAMA3.path, "--ids", prompt, "--num-beams=2", "--n=2", *asked)
    row = json.loads(run.stdout)
    values, best = (part.tolist() for part in rows[2].topk(2))
    assert [choice["token_ids"] for choice in row["choices"]] == [[best[0]], [best[1]]]
    assert [choice["score"] for choice in row["choices"]] == pytest.approx(values, abs=1e-3)
    assert list(row["top_logprobs"][0]) == list(map(str, best))
    assert row["full_logprobs"] == [pytest.approx(rows[2].tolist(), abs=1e-3)]
    expected = [None, rows[0, token_ids[1]].item(), rows[1, token_ids[2]].item()]
    assert row["prompt_logprobs"] == pytest.approx(expected, abs=1e-3)
    assert len(row["prompt_top_logprobs"]) == 3


@pytest.mark.parametrize(("prompts", "expected"), [(["0 1"], "2 2\n"), (["0,1", "1"], "2 2\n" * 2)])
def test_a_model_with_no_tokenizer_takes_and_gives_ids(prompts, expected):
    with loading_gives(table_model([0, 0, 99])):
        assert run_megarun("generate", "model", *prompts, "--max-tokens=2").stdout == expected


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["/no/such/folder", "a"], "does not exist"),
        ([LLAMA3.folder / "tokenizer", "a"], "is not a Megatron, NeMo or Hugging Face checkpoint"),
        ([LLAMA3.path, "a", "--temprature", "0"], "--temprature"),
        ([LLAMA3.path, "a", "--top-p", "7"], "top_p must be"),
        ([LLAMA3.path, "a", "--stop-token-ids", "420"], "token id 420"),
        ([LLAMA3.path, "a", "--set", "rotary_bass=5"], "no setting named rotary_bass"),
        ([LLAMA3.path, "a", "--ids"], "--ids takes token ids"),
        ([LLAMA3.path, "a", "--chat"], "no chat template"),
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
