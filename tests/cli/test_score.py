import json
import math
import os

import pytest
import torch

from support.commands import run_megarun
from support.fixtures import LLAMA3
from support.scripted import loading_gives, table_model, tokenizer_of
from support.terminals import run_in_terminal

# Whatever came before. The other tokens share almost nothing.
PROBABILITIES = {"#": 0.6, "+": 0.3, "-": 0.075, "\n": 0.02, "\x1b": 0.005}


@pytest.fixture(autouse=True)
def model():
    tokenizer = tokenizer_of(LLAMA3)
    logits = torch.full([tokenizer.vocab_size], -30.0)
    for text, probability in PROBABILITIES.items():
        logits[tokenizer.encode(text)] = math.log(probability)
    with loading_gives(table_model(logits, tokenizer, max_length=32)):
        yield


def score_json(*args, stdin=""):
    run = run_megarun("score", "model", "--json", *args, stdin=stdin)
    return [json.loads(line) for line in run.stdout.splitlines()]


def test_perplexity():
    run = run_megarun("score", "model", "--add-bos", "#+")
    assert run.stdout == "perplexity 2.3570, log-likelihood -1.7148, over 2 tokens\n"


def test_a_continuation_with_alternatives():
    (row,) = score_json("+", "--context=#", "--top-logprobs=1")
    assert row["logprobs"] == [pytest.approx(math.log(0.3), abs=1e-5)]
    assert list(row["top_logprobs"][0].values()) == [pytest.approx(math.log(0.6), abs=1e-5)]


def test_one_token_has_no_perplexity():
    (row,) = score_json("#", "--no-add-bos")
    assert (row["perplexity"], row["logprobs"]) == (None, [None])


@pytest.mark.parametrize("saved", ["#\n" * 50, "#\r\n" * 50, "\ufeff" + "#\n" * 49 + "#"])
@pytest.mark.parametrize("flag", [[], ["--file"]])
def test_a_file_longer_than_the_context_however_it_was_saved(tmp_path, saved, flag):
    (path := tmp_path / "text.txt").write_bytes(saved.encode())
    (row,) = score_json(*flag, path, "--add-bos")
    assert (row["file"], len(row["logprobs"])) == (str(path), 100)
    assert row["log_likelihood"] == pytest.approx(50 * math.log(0.6) + 49 * math.log(0.02), 1e-5)


def test_a_pipe_from_the_shell_is_read_as_a_file():
    reader, writer = os.pipe()
    os.write(writer, b"#+")
    os.close(writer)
    (row,) = score_json(f"/dev/fd/{reader}", "--add-bos")
    os.close(reader)
    assert row["log_likelihood"] == pytest.approx(math.log(0.6 * 0.3), abs=1e-5)


def test_a_mistyped_file_name_is_not_scored_in_silence():
    run = run_megarun("score", "model", "bok.txt", "It is.")
    assert (run.status, "there is no file bok.txt" in run.stderr) == (2, True)


def test_a_terminal_gets_coloured_tokens():
    run = run_in_terminal("score", "model", "--add-bos", "#\x1b")
    assert "143;217;143m#\x1b[0m" in run.stdout  # green
    assert "240;138;138m\\x1b\x1b[0m" in run.stdout  # red, and spelt out


def test_step_rewards():
    args = ["--marker=ки", "--reward-tokens", "+", "--reward-tokens", "-"]
    (row,) = score_json(*args, stdin="a ки\nbки\n")
    assert row["rewards"] == pytest.approx([0.8, 0.8], abs=1e-5)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--file=/no/such/file"], "cannot read /no/such/file"),
        ([], "nothing to score"),
        (["a", "--marker=b"], "go together"),
        (["a", "--stride=32"], "stride must be"),
        (["a", "--marker=b", "--reward-tokens=c", "--context=d"], "does not work with --context"),
    ],
)
def test_bad_input_gets_a_short_message(args, cause):
    run = run_megarun("score", "model", *args)
    assert (run.status, run.stdout) == (2, "")
    assert cause in run.stderr
