"""Real training runs with Megatron's own losses, and ways to evaluate them."""

import json
import shutil
from pathlib import Path

import numpy as np
from safetensors.torch import load_file, save_file

from support.commands import run_megarun

RUNS = Path(__file__).parents[1] / "runs"
STORIES, MASKED = RUNS / "stories", RUNS / "masked"
VALID = "valid_text_document"
FIRST_SAVE = STORIES / "checkpoint/iter_0000100"


def megatrons_loss(run, iteration, masks=""):
    return json.loads((run / "losses.json").read_text())[str(iteration)][masks]


def evaluate(out, *words, status=0):
    run = run_megarun("eval", *words, "--out", out)
    assert run.status == status, run.stderr
    return results_in(out)


def results_in(out):
    return [json.loads(line) for line in (out / "results.jsonl").read_text().splitlines()]


def copy_run(folder, *iterations):
    shutil.copytree(STORIES / "tokenizer", folder / "tokenizer")
    for iteration in iterations:
        add_save(folder / "checkpoint", iteration)
    return folder / "checkpoint"


def add_save(run, iteration):
    name = f"iter_{iteration:07d}"
    shutil.copytree(STORIES / "checkpoint" / name, run / name)
    (run / "latest_checkpointed_iteration.txt").write_text(str(iteration))


def write_indexed(prefix, documents, dtype="uint16", code=8):
    lengths = np.array([len(document) for document in documents], "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    counts = np.array([len(lengths), len(lengths) + 1], "<u8")
    header = b"MMIDIDX\0\0" + (1).to_bytes(8, "little") + bytes([code]) + counts.tobytes()
    arrays = lengths, offsets, np.arange(len(lengths) + 1, dtype="<i8")
    Path(f"{prefix}.idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))
    Path(f"{prefix}.bin").write_bytes(np.concatenate(documents).astype(dtype).tobytes())
    return prefix


def scale_weights(folder, factor):
    weights = load_file(folder / "model.safetensors")
    scaled = {name: weight * factor for name, weight in weights.items()}
    save_file(scaled, folder / "model.safetensors", {"format": "pt"})
