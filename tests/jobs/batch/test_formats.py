"""Files and rows as data sets come."""

import csv
import datetime
import decimal
import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

from megarun.jobs.batch.readers import read_rows
from support.batches import numbered_prompts, read_jsonl, run_batch, write_jsonl
from support.fixtures import LLAMA3

SHORT = ["--max-tokens=3", "--seed=1"]
TEMPLATE = (
    "--chat-template={% for m in messages %}{{ m.role[0] }}:{{ m.content }}"
    "{{ '!' if 'name' in m }}|{% endfor %}{{ '>' if add_generation_prompt }}"
)
SHAREGPT = [
    {"from": speaker, "value": text}
    for speaker, text in zip(["human", "gpt"] * 2, "abcd", strict=True)
]


@pytest.fixture(scope="module")
def decode():
    return AutoTokenizer.from_pretrained(LLAMA3.folder / "tokenizer").decode


@pytest.fixture
def batch(tmp_path):
    def batch(rows, *flags, name="out.jsonl"):
        source = write_jsonl(tmp_path / "in.jsonl", rows) if isinstance(rows, list) else rows
        return run_batch(source, tmp_path / name, *flags), tmp_path / name

    return batch


@pytest.mark.parametrize(
    ("flags", "cases"),
    [
        (
            [TEMPLATE],
            [
                ({"instruction": "a", "input": "b", "output": "c", "text": "d"}, "u:a\n\nb|>"),
                ({"Instruction": "a", "input": None}, "u:a|>"),
                ({"instruction": "a", "system": "s", "history": [["q", "r"]]}, "s:s|u:q|a:r|u:a|>"),
                ({"conversations": SHAREGPT}, "u:a|a:b|u:c|>"),
                ({"conversations": json.dumps(SHAREGPT[:1]), "system": "s"}, "s:s|u:a|>"),
                ({"input": "a"}, "a"),
            ],
        ),
        ([], [({"instruction": "a", "context": "b"}, "a\n\nb")]),
        (
            [TEMPLATE, "--system=s"],
            [
                ({"prompt": "a"}, "s:s|u:a|>"),
                ({"messages": [{"role": "system", "content": "own"}]}, "s:own|>"),
            ],
        ),
        (
            [TEMPLATE, "--chat", "--template={{{a b}}} is {N}"],
            [({"a b": "{N}", "n": 2}, "u:{{N}} is 2|>"), ({"a b": None, "n": ""}, "u:{} is |>")],
        ),
        (
            [TEMPLATE, "--task=score"],
            [
                ({"conversations": SHAREGPT}, "u:a|a:b|u:c|a:d|"),
                ({"instruction": "a", "output": "b"}, "u:a|a:b|"),
            ],
        ),
    ],
    ids=["data sets", "no template", "system", "columns", "score"],
)
def test_each_shape_makes_its_prompt(batch, decode, flags, cases):
    is_scored = "--task=score" in flags
    run, output = batch([row for row, _ in cases], *flags, *[*SHORT, "--details"] * (not is_scored))
    assert (run.status, "Warning" in run.stderr) == (0, False)
    ids = [row["token_ids" if is_scored else "prompt_token_ids"] for row in read_jsonl(output)]
    assert list(map(decode, ids)) == [prompt for _, prompt in cases]


@pytest.mark.parametrize(
    ("flags", "name", "cause"),
    [
        (["--template={question}"], "out.jsonl", "no field question"),
        (['--template={"a": {prompt}}'], "out.jsonl", "{{ or }}"),
        (["--template=Hello"], "out.jsonl", "names no column"),
        (["--chat"], "out.jsonl", "no chat template"),
        (["--chat", "--task=score"], "out.jsonl", "for --task generate"),
        ([], "out.csv", "does not write"),
        ([], "out.parquet.gz", "does not write"),
    ],
)
def test_a_fault_in_the_command_is_named(batch, tmp_path, flags, name, cause):
    run, _ = batch(numbered_prompts(1), *flags, name=name)
    assert (run.status, cause in run.stderr) == (2, True)
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]


def test_a_rows_own_options_may_be_typed_as_floats(batch):
    rows = [{"prompt": "a", "options": {"max_tokens": 5.0}}, {"text": "a"}]
    _, output = batch(rows, *SHORT, "--ignore-eos", "--details")
    assert [len(row["token_ids"]) for row in read_jsonl(output)] == [5, 3]


def test_an_instruction_that_would_be_left_out_is_refused(batch):
    run, output = batch([{"text": "a", "instruction": "b"}], *SHORT)
    assert (run.status, "'instruction'" in run.stderr, output.exists()) == (2, True, False)


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])


WRITERS = {
    "in.json": lambda path, rows: path.write_text(json.dumps(rows)),
    "in.jsonl.gz": lambda path, rows: path.write_bytes(
        gzip.compress("\n".join(map(json.dumps, rows)).encode())
    ),
    "in.csv": write_csv,
    "in.parquet": lambda path, rows: pq.write_table(pa.Table.from_pylist(rows), path),
}


@pytest.mark.parametrize(
    ("source", "name"),
    [*zip(WRITERS, ["out.jsonl.gz", "out.parquet", "out.jsonl", "out.parquet"], strict=True)],
)
def test_every_kind_of_file_resumes_to_the_same_rows(batch, tmp_path, source, name):
    rows = [{"id": str(number), "prompt": f"Why, {number}"} for number in range(70)]
    expected = read_jsonl(batch(rows, *SHORT, name="plain")[1])
    WRITERS[source](tmp_path / source, rows[:3])
    batch(tmp_path / source, *SHORT, name=name)
    WRITERS[source](tmp_path / source, rows)
    run, output = batch(tmp_path / source, *SHORT, name=name)
    assert "70 rows, 3 of them from an earlier run" in run.stderr
    if name.endswith(".parquet"):
        assert pq.read_table(output).to_pylist() == [row | {"error": None} for row in expected]
    else:
        data = gzip.decompress(output.read_bytes()) if name.endswith("gz") else output.read_bytes()
        assert data == (tmp_path / "plain").read_bytes()


def test_a_parquet_table_keeps_its_columns(batch, tmp_path, decode):
    turns = [[{"role": "user", "content": "a"}], [{"role": "user", "content": "b", "name": "c"}]]
    table = pa.table(
        {
            "prompt": turns,
            "when": pa.array([1, None], pa.timestamp("ns")),
            "day": [datetime.date(2026, 1, 2)] * 2,
            "price": [decimal.Decimal("1.50")] * 2,
            "image": [b"\xff", None],
            "text": pa.array([1, 2], pa.int8()),
        }
    )
    pq.write_table(table, tmp_path / "in.parquet")
    first = next(read_rows(tmp_path / "in.parquet")).fields
    assert [first[name] for name in ("day", "price", "image")] == ["2026-01-02", "1.50", "/w=="]
    _, output = batch(tmp_path / "in.parquet", *SHORT, TEMPLATE, "--details", name="out.parquet")
    written = pq.read_table(output)
    assert written.columns[:6] == pq.read_table(tmp_path / "in.parquet").columns
    assert written.column_names[5:8] == ["input_text", "index", "text"]
    assert list(map(decode, written["prompt_token_ids"].to_pylist())) == ["u:a|>", "u:b!|>"]


def test_uneven_rows_fit_in_parquet(batch):
    rows = [
        {"prompt": "a", "x": 1, "long": 2**60 + 1, "mixed": 2**60 + 1, "meta": {"a": {}}, "l": []},
        {"prompt": [7], "x": 0.5, "long": 1, "mixed": 0.5, "odd": "\ud800", "l": [[1], [None]]},
        {"prompt": 7, "logprobs": "mine"},
    ]
    _, output = batch(rows, *SHORT, "--logprobs=1", name="out.parquet")
    table = pq.read_table(output).to_pydict()
    assert {name: table[name] for name in [*rows[0], "odd", "input_logprobs"]} == {
        "prompt": ["a", "[7]", "7"],
        "x": [1.0, 0.5, None],
        "long": [2**60 + 1, 1, None],
        "mixed": [str(2**60 + 1), "0.5", None],
        "meta": ['{"a": {}}', None, None],
        "l": [[], [[1], [None]], None],
        "odd": [None, "\\ud800", None],
        "input_logprobs": [None, None, "mine"],
    }
    assert [error is None for error in table["error"]] == [True, True, False]


def test_a_table_without_its_rows_is_left_alone(batch, tmp_path):
    _, output = batch([], name="out.parquet")
    assert pq.read_table(output).num_rows == 0
    (tmp_path / "out.parquet.jsonl").unlink()
    before = output.read_bytes()
    run, _ = batch(numbered_prompts(1), name="out.parquet")
    assert (run.status, "--overwrite" in run.stderr, output.read_bytes()) == (2, True, before)


def test_a_request_whose_body_is_a_number_fails_alone(tmp_path):
    rows = [{"custom_id": "a", "body": 5}, {"custom_id": "b", "body": {"prompt": "Why"}}]
    run_batch(write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "out", *SHORT)
    assert [row["response"]["status_code"] for row in read_jsonl(tmp_path / "out")] == [400, 200]
