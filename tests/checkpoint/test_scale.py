"""What grows with a run's saves, files and chunks. Calls and bytes are counted, never timed."""

import json
import os
import pickle
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import megarun
from megarun.checkpoint.loader import open_checkpoint
from megarun.checkpoint.storage import dist_checkpoint
from megarun.checkpoint.storage.files import Blob
from megarun.checkpoint.storage.tensor_files import read_safetensors
from support.commands import run_megarun
from support.fixtures import DEEPSEEK, LLAMA3
from support.saves import copy_run, iteration_of


def spy_on(monkeypatch, owner, name):
    """Gives a list of each call's arguments."""
    calls, function = [], getattr(owner, name)

    def record(*args, **keywords):
        calls.append(args)
        return function(*args, **keywords)

    monkeypatch.setattr(owner, name, record)
    return calls


@pytest.fixture
def long_run(tmp_path):
    run = copy_run(LLAMA3, tmp_path)
    for number in range(11, 30):
        shutil.copytree(run / "iter_0000010", run / f"iter_{number:07d}")
    (run / "latest_checkpointed_iteration.txt").write_text("29")
    return run


def test_inspect_parses_only_the_saves_that_it_must(long_run, monkeypatch):
    (long_run / "iter_0000012/metadata.json").unlink()
    parses = spy_on(monkeypatch, dist_checkpoint, "read_torch_dist")
    listed = json.loads(run_megarun("inspect", long_run, "--json").stdout)["saves"]
    assert [save["iteration"] for save in listed if not save["complete"]] == [12]
    assert (len(listed), len(parses)) == (20, 1)


def test_a_listed_save_is_parsed_when_it_is_asked_about(long_run, monkeypatch):
    os.truncate(next((long_run / "iter_0000011").glob("*.distcp")), 10)
    parses = spy_on(monkeypatch, dist_checkpoint, "read_torch_dist")
    listed = megarun.saves(long_run)
    assert (len(listed), len(parses)) == (20, 0)
    assert [save.complete for save in listed[:2] * 2] == [True, False] * 2
    assert len(parses) == 2


def test_loading_opens_each_file_once_and_keeps_none_open(monkeypatch):
    opens = spy_on(monkeypatch, os, "open")
    with megarun.load(DEEPSEEK.path, device="cpu", cache_tokens=128):
        held = [str(link.resolve()) for link in Path("/proc/self/fd").iterdir()]
    counts = Counter(path for path, *_ in opens if str(path).endswith(".distcp"))
    assert set(counts.values()) == {1}
    assert not [name for name in held if name.endswith(".distcp")]


def test_a_ranks_columns_are_all_that_it_reads(tmp_path, monkeypatch):
    values = torch.randn(2, 9, 4096)
    save_file({"stack": values}, tmp_path / "file")
    stack = read_safetensors(Blob.of_file(tmp_path / "file"))["stack"]
    reads = spy_on(monkeypatch, os, "preadv")
    share = stack.select(1).narrow(0, 2, 7).chunks(8, dim=1)[3].read()
    assert share.equal(values[1, 2:, 1536:2048])
    assert sum(len(buffer) for _, (buffer,), _ in reads) == share.nbytes


def test_compressed_chunks_are_named(tmp_path):
    file = iteration_of(copy_run(LLAMA3, tmp_path)) / ".metadata"
    metadata = pickle.loads(file.read_bytes())
    for place in metadata.storage_data.values():
        place.transform_descriptors = ["stream.zstd/1"]
    file.write_bytes(pickle.dumps(metadata))
    with pytest.raises(megarun.CheckpointError, match="extension stream.zstd/1"):
        open_checkpoint(file.parent)
