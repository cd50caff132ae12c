import io
import json
import math
import shutil
import subprocess
import sys

import pytest
import torch
from transformers import AutoTokenizer

import megarun
from megarun.jobs.batch.output import to_line
from megarun.jobs.batch.rows import Row
from megarun.util import progress_bar
from support.batches import numbered_prompts, read_jsonl, run_batch, write_jsonl
from support.fixtures import GPT3, LLAMA3

IDS = LLAMA3.expected["input_ids"][0].tolist()
LOGPROBS = LLAMA3.expected["logits"][0].log_softmax(-1)
SHORT = ["--max-tokens=4", "--seed=1"]


@pytest.fixture
def batch(tmp_path):
    def batch(rows, *flags, **keywords):
        source, output = write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
        run = run_batch(source, output, "--overwrite", *flags, **keywords)
        return run, read_jsonl(output) if output.exists() else None

    return batch


@pytest.fixture(scope="module")
def reference_tokenizer():
    return AutoTokenizer.from_pretrained(LLAMA3.folder / "tokenizer")


def test_greedy_rows_are_what_megatron_generates(batch, reference_tokenizer):
    greedy = LLAMA3.expected["greedy"][0].tolist()
    flags = ["--temperature=0", "--ignore-eos", f"--max-tokens={len(greedy)}"]
    run, rows = batch([{"prompt": IDS[:8], "tag": [1.5, None]}], *flags)
    text = reference_tokenizer.decode(greedy, skip_special_tokens=True)
    assert (run.status, run.stdout) == (0, "")
    answer = {"index": 0, "text": text, "finish_reason": "length"}
    assert rows == [{"prompt": IDS[:8], "tag": [1.5, None], **answer}]
    _, (row,) = batch([{"prompt": IDS[:8]}], *flags, "--details")
    assert (row["token_ids"], row["finish_reason"]) == (greedy, "length")


def test_one_bad_row_does_not_end_the_job(batch):
    prompts = ["The baker", "yellow boats " * 40, "Why"]
    run, rows = batch([{"prompt": prompt} for prompt in prompts], *SHORT, model=GPT3.path)
    assert [(row["index"], row["prompt"]) for row in rows] == list(enumerate(prompts))
    assert [list(row)[2] for row in rows] == ["text", "error", "text"]
    assert "the context holds 64" in rows[1]["error"]
    assert run.status == 1
    assert "3 rows" in run.stderr
    assert "1 row failed. The first error, at index 1" in run.stderr


def test_each_kind_of_bad_row_names_its_cause(batch):
    bad = [
        ({"question": "a"}, "no field prompt"),
        ({"prompt": None, "text": "the answer"}, "text or a list of ids"),
        ({"prompt": 7}, "text or a list of ids"),
        ({"prompt": ""}, "empty"),
        ({"prompt": [420]}, "token id 420"),
        ({"prompt": "\ud800"}, "not valid Unicode"),
        ({"messages": [{"role": "user", "content": "a"}]}, "no chat template"),
        ({"messages": "Hello"}, "in the field 'messages'"),
        ({"prompt": "a", "options": {"temprature": 0}}, "did you mean 'temperature'"),
        ({"prompt": "a", "options": ["yes", "no"]}, "--options-field"),
        ({"prompt": "a", "options": {"logit_bias": dict.fromkeys(range(420), -math.inf)}}, "token"),
    ]
    run, rows = batch([row for row, _ in bad] + [{"prompt": "a"}], *SHORT)
    assert run.status == 1
    assert "text" in rows.pop()
    for row, (_, cause) in zip(rows, bad, strict=True):
        assert cause in row["error"]
        assert "text" not in row


def test_the_prompt_is_found_under_any_of_its_names(batch):
    names = ["prompt", "query", "input", "text", "Prompt", " QUERY"]
    inputs = [{name: "Why"} for name in names] + [{"text": "The baker", "prompt": "Why"}]
    _, rows = batch([*inputs, {"prompt": "The baker"}], "--max-tokens=8", "--temperature=0")
    assert [row["text"] == rows[0]["text"] for row in rows] == [True] * 7 + [False]
    _, (row,) = batch([{"q": "Why", "prompt": "a"}], "--max-tokens=8", "--top-k=1", "--field=Q")
    assert row["text"] == rows[0]["text"]


def test_no_field_of_the_input_is_lost():
    fields = {"index": 9, "text": "a", "input_text": "b", "error": "c", "score": 1, "logprobs": 2}
    assert json.loads(to_line(Row(0, fields), {"text": "new", "logprobs": []}).data) == {
        "input_index": 9,
        "input_input_text": "a",
        "input_text": "b",
        "input_error": "c",
        "score": 1,
        "input_logprobs": 2,
        "index": 0,
        "text": "new",
        "logprobs": [],
    }


def test_a_line_is_one_line_to_any_reader_and_inert_in_a_terminal():
    text = "é\n\r\x1b[2J\x85\x9b\u2028\udc80"
    line = to_line(Row(0, {}), {"text": text}).data.decode()
    assert line[:-1].isprintable()
    assert "é" in line
    assert json.loads(line)["text"] == text


def test_a_rows_own_options_beat_the_flags(batch):
    own = [None, {"max_tokens": 2, "seed": None}, '{"max_tokens": 3}', {"n": 2, "logprobs": 0}]
    inputs = [{"prompt": "Why", "options": options} for options in [*own, {"seed": 5}]]
    _, rows = batch(inputs, *SHORT, "--ignore-eos", "--details")
    assert [len(row["token_ids"]) for row in rows] == [4, 2, 3, 4, 4]
    assert [len(choice["logprobs"]) for choice in rows[3]["choices"]] == [4, 4]
    with megarun.load(LLAMA3.path) as llm:
        (alone,) = llm.generate("Why", seed=5, max_tokens=4, ignore_eos=True)
    assert rows[4]["token_ids"] == alone.token_ids


def test_a_rows_sample_depends_on_its_index_and_the_seed_alone(batch):
    def texts(rows, *flags):
        return [row.get("text") for row in batch(rows, "--max-tokens=12", *flags)[1]]

    same = [{"prompt": "Why"}] * 8
    first = texts(same, "--seed=1")
    assert len(set(first)) == 8
    assert texts([{}, *same[1:]], "--seed=1", "--max-batch-size=3")[1:] == first[1:]
    assert not set(first) & set(texts(same, "--seed=2"))
    assert texts(same) != texts(same)


def test_conversations_go_through_the_template(batch, tmp_path, reference_tokenizer):
    folder = shutil.copytree(LLAMA3.folder / "tokenizer", tmp_path / "tokenizer")
    (folder / "chat_template.jinja").write_text(
        "{{ tools | length }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}bot:{% endif %}"
    )
    tools = [{"type": "function", "function": {"name": name}} for name in "ab"]
    row = {"messages": [{"role": "user", "content": "Why"}], "tools": tools}
    _, (answer,) = batch([row], *SHORT, "--details", "--tokenizer", folder)
    assert answer["prompt_token_ids"] == reference_tokenizer.encode("2user: Why\nbot:")
    rows = [row | {"prompt": None}, row | {"prompt": ""}, {"prompt": None, "text": "A reference"}]
    _, (*mixed, blank) = batch(rows, *SHORT, "--details", "--tokenizer", folder)
    assert [each["prompt_token_ids"] for each in mixed] == [answer["prompt_token_ids"]] * 2
    assert "error" in blank


def test_scores_are_megatrons(batch):
    expected = LOGPROBS[torch.arange(len(IDS) - 1), IDS[1:]].tolist()
    inputs = [{"text": IDS, "before": ""}, {"text": IDS[5:], "before": IDS[:5]}]
    inputs.append({"text": IDS[:1], "before": None})
    run, (whole, rest, single) = batch(inputs, "--task=score", "--context-field=before")
    assert run.status == 0
    assert whole["logprobs"][0] is None
    assert whole["logprobs"][1:] == pytest.approx(expected, abs=2e-4)
    assert math.log(whole["perplexity"]) == pytest.approx(-sum(expected) / len(expected), abs=2e-4)
    assert rest["log_likelihood"] == pytest.approx(sum(expected[4:]), abs=2e-3)
    assert (single["perplexity"], single["input_text"]) == (None, IDS[:1])


def test_rewards_are_megatrons(batch, reference_tokenizer):
    slot = 4
    marker = reference_tokenizer.decode(IDS[slot])
    reward_ids = [reference_tokenizer.encode(token)[0] for token in "ab"]
    flags = [f"--marker={marker}", "--reward-tokens=a", "--reward-tokens=b"]
    _, (row,) = batch([{"prompt": IDS[: slot + 2]}], "--task=reward", *flags)
    expected = LOGPROBS[slot - 1, reward_ids].softmax(0)[0].item()
    assert row["rewards"] == pytest.approx([expected], abs=2e-4)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--field=question"], "no row of"),
        (["--task=score", "--temperature=0"], "does not use temperature"),
        (["--task=score", "--details"], "--details"),
        (["--task=reward"], "needs --marker"),
        (["--task=reward", "--marker=a", "--reward-tokens=a"], "two or more"),
        (["--marker=a"], "for --task reward"),
        (["--context-field=id"], "for --task score"),
        (["--stop-token-ids=420"], "token id 420"),
    ],
)
def test_a_fault_in_the_command_writes_nothing(batch, tmp_path, flags, cause):
    run, _ = batch(numbered_prompts(2), *flags)
    assert run.status == 2
    assert cause in run.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]


@pytest.mark.parametrize(
    ("source", "output", "cause"),
    [
        ("missing.jsonl", "out.jsonl", "cannot read"),
        (".", "out.jsonl", "the input must be a file"),
        ("in.jsonl", ".", "the output must be a file"),
        ("in.jsonl", "in.jsonl", "is the input"),
        ("in.jsonl", "in.jsonl/out.jsonl", "cannot write"),
    ],
)
def test_paths_that_cannot_work_are_refused(tmp_path, source, output, cause):
    write_jsonl(tmp_path / "in.jsonl", numbered_prompts(2))
    run = run_batch(tmp_path / source, tmp_path / output, "--overwrite")
    assert run.status == 2
    assert cause in run.stderr
    assert read_jsonl(tmp_path / "in.jsonl") == numbered_prompts(2)


def test_an_empty_input_gives_an_empty_output(batch):
    run, rows = batch([])
    assert (run.status, rows) == (0, [])


def test_the_bar_counts_rows_from_where_the_run_resumed(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    with progress_bar("Rows", 20, done=5) as advance:
        advance(2)
    assert "7/20" in terminal.getvalue()


@pytest.mark.slow
def test_it_runs_without_any_extra(tmp_path):
    extras = ["ray", "pyarrow", "lm_eval", "tensorboardX", "hydra", "grpc", "s3fs"]
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({extras}));"
        "from megarun.cli import main; main()"
    )
    source, output = write_jsonl(tmp_path / "in.jsonl", numbered_prompts(2)), tmp_path / "out"
    command = [sys.executable, "-c", program, "batch", LLAMA3.path, source, output, *SHORT]
    subprocess.run(command, check=True)
    assert len(read_jsonl(output)) == 2
