"""Exports to Megatron. tests/writers/megatron/load_export.py gives them to the real one."""

import json
import shlex
import shutil

import pytest
import torch
from torch.distributed.checkpoint import FileSystemReader, load

from megarun.checkpoint.loader import open_checkpoint
from megarun.checkpoint.megatron import torch_dist
from megarun.errors import CheckpointError
from megarun.jobs.export.megatron import export_megatron
from megarun.jobs.verify import compare_conventions, compare_weights
from megarun.model.config import find_differences
from megarun.util import ignore_progress
from support.commands import run_megarun
from support.fixtures import LLAMA3, Fixture
from support.s3 import mock_s3


def read_with_pytorch(run):
    """Every tensor of a run's one save, and the keys of its objects."""
    reader = FileSystemReader(next(run.glob("*/.metadata")).parent)
    entries = reader.read_metadata().state_dict_metadata
    tensors = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype)
        for key, entry in entries.items()
        if hasattr(entry, "size")
    }
    load(tensors, storage_reader=reader, no_dist=True)
    return tensors, {key for key in entries if "_extra_state" in key}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    "name",
    [
        "megatron-qwen3-dist-v021",
        "bridge-deepseek-v08",
        "frontier/megatron-dsa-dist-tp2",
        "frontier/megatron-mup-dist-tp2",
        "modern/bridge-gptoss-ep2",
        "modern/bridge-nemotronh-latent-tp2",
        "modern/bridge-qwen3next",
        "modern/megatron-deepseek-mtp-dist-pp2",
        "modern/megatron-llama4-dist-tp2",
    ],
)
def test_it_writes_the_keys_and_values_that_megatron_did(name, tmp_path, monkeypatch):
    monkeypatch.setattr(torch_dist, "_CHUNK_BYTES", 3000)
    checkpoint = open_checkpoint(Fixture(name).path)
    export_megatron(checkpoint, tmp_path, max_shard_bytes=50_000)
    own, own_objects = read_with_pytorch(tmp_path)
    theirs, their_objects = read_with_pytorch(Fixture(name).path)
    assert own.keys() == theirs.keys()
    assert own_objects >= their_objects
    for key, tensor in theirs.items():
        is_table = key.startswith(("embedding.word", "output_layer"))
        expected = tensor[: checkpoint.config.vocab_size] if is_table else tensor
        torch.testing.assert_close(own[key], expected, rtol=0, atol=2**-23, msg=key)


@pytest.mark.parametrize(
    "name",
    [
        "megatron-gpt2-precore-tp2pp2",
        "megatron-mixtral-torch-ep2-release",
        "nemo1-lightning-tp2",
        "frontier/bridge-glm5-tp2",
        "mixes/mla-torch-tp2-local",
        "modern/megatron-hybrid-mtp-torch-tp2",
        "modern/megatron-qwen3next-mtp-torch-tp2",
    ],
)
def test_an_older_format_opens_as_the_same_model(name, tmp_path):
    source = open_checkpoint(Fixture(name).path)
    assert export_megatron(source, tmp_path).left_out == []
    copy = open_checkpoint(tmp_path)
    assert find_differences(source.config, copy.config) == []
    assert copy.mtp_weights.keys() == source.mtp_weights.keys()
    assert list(compare_weights(source, copy, ignore_progress)) == []
    assert compare_conventions(source.tokenizer, copy.tokenizer) == []


def test_the_flags_find_the_tokenizer_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = run_megarun("export", LLAMA3.path, "my run", "--format", "megatron", "--dtype", "float16")
    assert run.status == 0, run.stderr
    flags = shlex.split((tmp_path / "my run/megatron_flags.txt").read_text())
    folder = tmp_path.resolve() / "my run/release/tokenizer"
    assert flags[flags.index("--tokenizer-model") + 1] == str(folder)
    assert {"--fp16", "--swiglu", "--use-rope-scaling", "--disable-bias-linear"} <= set(flags)
    assert not any("parallel" in flag for flag in flags if flag.startswith("--"))
    assert open_checkpoint("my run").dtype == torch.float16
    source = json.loads((tmp_path / "my run/megarun_export.json").read_text())
    assert source["version"] == "iter_0000010"


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("nemo2-gemma", "embedding_scale"),
        ("modern/bridge-olmoe", "qk_norm_across_heads"),
        ("modern/nemo1-falcon7b", "parallel_sublayers"),
        ("mixes/mla-dist-local-noq", "norms_query_input"),
    ],
)
def test_what_megatron_cannot_build_is_refused_by_name(name, setting, tmp_path):
    with pytest.raises(CheckpointError, match=setting):
        export_megatron(open_checkpoint(Fixture(name).path), tmp_path / "out")
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("format", ["huggingface", "megatron"])
def test_an_export_goes_to_a_url(format, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock_s3(monkeypatch):
        run = run_megarun("export", LLAMA3.path, "s3://runs/copy", "--format", format)
        assert run.status == 0, run.stderr
        assert run_megarun("verify", LLAMA3.path, "s3://runs/copy").status == 0
    assert not any(tmp_path.iterdir())


def test_padding_rows_do_not_become_tokens(tmp_path):
    shutil.copytree(LLAMA3.path, tmp_path / "alone/checkpoint")
    source = open_checkpoint(tmp_path / "alone/checkpoint")
    assert source.may_have_padding
    export_megatron(source, tmp_path / "out")
    assert open_checkpoint(tmp_path / "out").may_have_padding
