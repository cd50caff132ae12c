import gc
import itertools
import sys

import pytest

import megarun
from megarun.jobs.batch import answers
from megarun.jobs.batch.answers import LocalAnswerer
from megarun.jobs.batch.output import Output
from megarun.jobs.batch.rows import Row
from megarun.jobs.batch.spec import BatchSpec
from megarun.settings import Settings
from support.batches import count_lines, numbered_prompts, run_batch, write_jsonl
from support.fixtures import LLAMA3


def test_an_endless_input_is_read_a_little_ahead_and_leaves_nothing_behind():
    positions = itertools.count()
    rows = (Row(position, {"prompt": f"Why {position}"}) for position in positions)
    job = BatchSpec(options=megarun.Options(max_tokens=1, seed=1))
    with megarun.load(LLAMA3.path, max_batch_size=16, cache_tokens=512) as llm:
        lines = LocalAnswerer(llm, Settings()).answer(job, rows)

        def num_blocks_after(num_rows):
            assert not any(line.error for line in itertools.islice(lines, num_rows))
            gc.collect()
            return sys.getallocatedblocks()

        before = num_blocks_after(256)
        assert num_blocks_after(512) - before < 512  # under one object for each row
    assert next(positions) < 256 + 512 + 200


@pytest.mark.parametrize("row", [{"prompt": [1] * 100}, {"prompt": "a", "image": "b" * 400}])
def test_the_rows_in_flight_are_bounded_by_their_size(row, monkeypatch):
    monkeypatch.setattr(answers, "_TOKENS_AHEAD", 1000)
    positions = itertools.count()
    job = BatchSpec(options=megarun.Options(max_tokens=1, seed=1))
    with megarun.load(LLAMA3.path) as llm:
        next(LocalAnswerer(llm, Settings()).answer(job, (Row(i, row) for i in positions)))
    assert next(positions) <= 10


@pytest.mark.slow
def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch):
    """Most rows are bad, which is quick, and is the case in which the engine holds nothing back."""
    append, growth = Output.append, {}

    def measured(output, line):
        append(output, line)
        if output.tally.num_rows % 1000 == 0:
            gc.collect()
            growth[num_rows] = max(growth.get(num_rows, 0), sys.getallocatedblocks() - before)

    monkeypatch.setattr(Output, "append", measured)
    for num_rows in (1, 1000, 4000):  # the first pays for what is imported or cached once
        rows = ({"id" if number % 1000 else "prompt": "Why"} for number in range(num_rows))
        source, output = write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / str(num_rows)
        gc.collect()
        before = sys.getallocatedblocks()
        assert run_batch(source, output, "--max-tokens=1", "--max-batch-size=8").status == (
            num_rows > 1
        )
        assert count_lines(output) == num_rows
    assert growth[4000] - growth[1000] < 1000


@pytest.mark.slow
def test_two_replicas_write_the_same_file_as_one(tmp_path):
    rows = [*numbered_prompts(12), {"prompt": 7}, {"prompt": "Why", "options": {"num_beams": 2}}]
    source = write_jsonl(tmp_path / "in.jsonl", rows)
    flags = ["--max-tokens=8", "--seed=1", "--logprobs=1"]
    assert run_batch(source, tmp_path / "one", *flags).status == 1
    assert run_batch(source, tmp_path / "two", *flags, "--dp=2").status == 1
    assert (tmp_path / "two").read_bytes() == (tmp_path / "one").read_bytes()
