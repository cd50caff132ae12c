"""Files for `megarun batch`, and runs of it."""

import json
import time

from support.commands import run_megarun
from support.fixtures import LLAMA3


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def numbered_prompts(count):
    return [{"id": number, "prompt": f"The baker counts {number}"} for number in range(count)]


def run_batch(source, output, *flags, model=LLAMA3.path):
    return run_megarun("batch", model, source, output, *flags)


def count_lines(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


def wait_for_lines(path, count, process, timeout_seconds=300):
    deadline = time.monotonic() + timeout_seconds
    while count_lines(path) < count:
        assert process.poll() is None, "the run ended too soon"
        assert time.monotonic() < deadline
        time.sleep(0.005)
