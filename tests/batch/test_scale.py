import gc
import itertools
import subprocess
import sys
import time

import psutil
import pytest

import megarun
from megarun.jobs.batch.answers import LocalAnswerer
from megarun.jobs.batch.job import Job
from megarun.jobs.batch.rows import Row
from megarun.settings import Settings
from support.batches import numbered_prompts, run_batch, write_jsonl
from support.fixtures import LLAMA3


def test_an_endless_input_is_read_a_little_ahead_and_leaves_nothing_behind():
    positions = itertools.count()
    rows = (Row(position, {"prompt": f"Why {position}"}) for position in positions)
    job = Job(options=megarun.Options(max_tokens=1, seed=1))
    with megarun.load(LLAMA3.path, max_batch_size=16, cache_tokens=512) as llm:
        lines = LocalAnswerer(llm, Settings()).answer(job, rows)

        def num_blocks_after(num_rows):
            assert not any(line.error for line in itertools.islice(lines, num_rows))
            gc.collect()
            return sys.getallocatedblocks()

        before = num_blocks_after(512)
        assert num_blocks_after(1536) - before < 1536  # under one object for each row
    assert next(positions) < 512 + 1536 + 200


@pytest.mark.slow
def test_memory_is_flat_at_a_million_rows(tmp_path):
    """Most rows are bad, which is quick, and is the case in which the engine holds nothing back."""
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    with source.open("w") as file:
        for number in range(1_000_000):
            file.write(f'{{"{"id" if number % 50_000 else "prompt"}": "Why {number}"}}\n')
    command = [sys.executable, "-m", "megarun", "batch", LLAMA3.path, source, output]
    samples = []  # bytes written, and bytes of memory
    with psutil.Popen([*command, "--max-tokens=1"], stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None:
            written = output.stat().st_size if output.exists() else 0
            samples.append((written, process.memory_info().rss))
            time.sleep(0.05)
        assert "999980 rows failed" in process.stderr.read()
    tenth = output.stat().st_size // 10
    early = max(memory for written, memory in samples if written < tenth)
    assert max(memory for _, memory in samples) - early < 20e6
    with output.open("rb") as file:
        assert sum(b'"index": %d,' % n in line for n, line in enumerate(file)) == 1_000_000


@pytest.mark.slow
def test_two_replicas_write_the_same_file_as_one(tmp_path):
    rows = [*numbered_prompts(12), {"prompt": 7}, {"prompt": "Why", "options": {"num_beams": 2}}]
    source = write_jsonl(tmp_path / "in.jsonl", rows)
    flags = ["--max-tokens=8", "--seed=1", "--logprobs=1"]
    assert run_batch(source, tmp_path / "one", *flags).status == 1
    assert run_batch(source, tmp_path / "two", *flags, "--dp=2").status == 1
    assert (tmp_path / "two").read_bytes() == (tmp_path / "one").read_bytes()
