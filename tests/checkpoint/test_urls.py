"""Checkpoints, data and exports in an object store, and the ways in which a store fails."""

import gzip
import json
import shutil
import sys
import traceback
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import torch
from safetensors.torch import save_file

import megarun
from megarun import stores
from megarun.checkpoint.loader import open_checkpoint
from megarun.checkpoint.storage import read_ahead
from megarun.jobs.batch.readers import read_rows
from megarun.jobs.export import export_checkpoint
from megarun.server.updates import _Follower
from megarun.tensors import Derived, as_slices
from megarun.urls import as_path, publishing
from support.commands import run_megarun
from support.fixtures import DEEPSEEK, LLAMA3, QWEN2, ROOT, ZARR, Fixture
from support.nemo import LIGHTNING
from support.s3 import SECRET, mock_s3
from support.saves import assert_gives_logits, copy_run, edit_args, iteration_of

QWEN3 = Fixture("bridge-qwen3-v08")
ARCHIVE = Fixture(next(ROOT.glob("*/checkpoint*.nemo")).parent.name)
MODEL = "s3://runs/model"
WEIGHTS = f"{MODEL}/model.safetensors"


@pytest.fixture
def s3(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with mock_s3(monkeypatch) as store:
        yield store
    assert not Path("s3:").exists()


@pytest.fixture
def model(s3):
    s3.put(QWEN3.folder / "hf", MODEL)
    s3.requests.clear()
    return MODEL


def put_fixture(s3, fixture):
    return f"{s3.put(fixture.folder, 's3://runs/a')}/{fixture.path.name}"


@pytest.mark.parametrize(
    "fixture",
    [DEEPSEEK, QWEN2, ZARR, QWEN3, ARCHIVE, Fixture("nemo2-llama32-tp2")],
    ids=lambda fixture: fixture.name,
)
def test_each_format_gives_its_writers_logits(fixture, s3):
    url = put_fixture(s3, fixture)
    token_ids = fixture.expected["input_ids"].flatten().tolist()[:12]
    logits = fixture.expected["logits"].flatten(0, -2)[:11]
    with megarun.load(url, device="cpu", dtype="float32", cache_tokens=256) as llm:
        (score,) = llm.score([token_ids])
        expected = logits[:, : llm.vocab_size].log_softmax(-1)[range(11), token_ids[1:]]
        assert score.logprobs[1:] == pytest.approx(expected.tolist(), abs=1e-3)
        assert llm.tokenizer.kind == open_checkpoint(fixture.path).tokenizer.kind
    assert {path.split("/")[1] for _, path, _ in s3.requests} == {"runs"}


def test_only_what_is_needed_is_fetched(s3, model, monkeypatch):
    monkeypatch.setattr(stores, "_BLOCK_BYTES", 64)
    stores._block.cache_clear()
    size = (QWEN3.folder / "hf/model.safetensors").stat().st_size
    summary = json.loads(run_megarun("inspect", model, "--json").stdout)
    assert (summary["path"], summary["complete"]) == (model, True)
    assert s3.bytes_read(".safetensors") < size / 5
    s3.requests.clear()
    megarun.load(model, device="cpu", cache_tokens=256).close()
    stores._block.cache_clear()
    assert 0.9 * size < s3.bytes_read(".safetensors") < 1.2 * size


@pytest.mark.slow
def test_ranks_open_the_url_and_take_updates_from_one(s3):
    url = put_fixture(s3, LLAMA3)
    with megarun.load(LLAMA3.path, device="cpu", cache_tokens=256) as llm:
        expected = llm.generate("The", max_tokens=4, temperature=0)[0].token_ids
    with megarun.load(url, device="cpu", cache_tokens=256, tp=2) as llm:
        assert llm.generate("The", max_tokens=4, temperature=0)[0].token_ids == expected
        llm.update(f"{url}/iter_0000010")
        assert llm.generate("The", max_tokens=4, temperature=0)[0].token_ids == expected


def test_a_run_is_listed_and_an_unfinished_save_is_passed_over(s3):
    for name in ("iter_0000010", "iter_0000020"):
        s3.put(LLAMA3.path / "iter_0000010", f"s3://runs/{name}")
    s3.client.rm_file("s3://runs/iter_0000020/metadata.json")
    listed = [(str(save.path), save.complete) for save in megarun.saves("s3://runs")]
    assert listed == [("s3://runs/iter_0000010", True), ("s3://runs/iter_0000020", False)]
    s3.put(LLAMA3.folder / "tokenizer", "s3://runs/words")
    checkpoint = open_checkpoint("s3://runs/", tokenizer="s3://runs/words")
    assert checkpoint.version == "iter_0000010"
    assert checkpoint.tokenizer.source.startswith("s3://runs/words/")
    assert {path.split("/")[1] for _, path, _ in s3.requests} == {"runs"}


def test_an_outage_is_not_taken_for_an_unfinished_save(s3):
    for name in ("iter_0000010", "iter_0000020"):
        s3.put(LLAMA3.path / "iter_0000010", f"s3://runs/a/{name}")
    s3.fault = lambda method, path: path.endswith("20/metadata.json") and "deny"
    with pytest.raises(megarun.CheckpointError, match="20/metadata.json: access is denied"):
        open_checkpoint("s3://runs/a")


def test_a_key_needs_no_rights_above_the_save(s3):
    s3.put(LLAMA3.path / "iter_0000010", "s3://runs/a/iter_0000010")
    s3.fault = lambda method, path: path != "/runs" and "iter_0000010" not in path and "deny"
    assert open_checkpoint("s3://runs/a/iter_0000010").version == "iter_0000010"


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_url_that_a_save_names_is_not_followed(is_remote, s3, tmp_path):
    elsewhere = "s3://other/model"
    run = copy_run(LLAMA3, tmp_path / "saves")
    shutil.rmtree(run.parent / "tokenizer")
    edit_args(run, tokenizer_model=elsewhere)
    adapter = tmp_path / "saves/adapter"
    adapter.mkdir()
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "base_model_name_or_path": elsewhere}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    module = "base_model.model.model.layers.0.mlp.up_proj"
    factors = {f"{module}.lora_{side}.weight": torch.ones(1, 1) for side in "AB"}
    save_file(factors, adapter / "adapter_model.safetensors")
    saves = s3.put(tmp_path / "saves", "s3://runs/a") if is_remote else tmp_path / "saves"
    checkpoint = open_checkpoint(f"{saves}/{run.relative_to(adapter.parent)}")
    assert "--tokenizer" in checkpoint.tokenizer.problem
    with pytest.raises(megarun.CheckpointError, match="name one with --base"):
        open_checkpoint(f"{saves}/adapter")
    assert {path.split("/")[1] for _, path, _ in s3.requests} == {"runs"}


def test_a_followed_run_offers_a_new_save_and_a_rewritten_one(s3):
    run = put_fixture(s3, LLAMA3)
    follower = _Follower(as_path(run), open_checkpoint(run))
    assert follower.next_save() is None
    step = s3.put(LLAMA3.path / "iter_0000010", f"{run}/iter_0000020")
    assert follower.next_save() is None
    s3.client.pipe_file(f"{run}/latest_checkpointed_iteration.txt", b"20")
    follower.take(save := follower.next_save())
    assert (str(save.path), follower.next_save()) == (step, None)
    s3.client.pipe_file(f"{step}/metadata.json", s3.client.cat_file(f"{step}/metadata.json") + b" ")
    assert follower.next_save() is None
    assert follower.next_save().path == save.path


def test_a_denied_key_is_named_and_not_shown(s3, model):
    s3.fault = lambda method, path: "deny"
    with pytest.raises(megarun.CheckpointError, match=f"{model}: access is denied") as caught:
        megarun.load(model)
    assert SECRET not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("url", [f"s3://key:{SECRET}/x@runs/a", f"s3://runs/a?Signature={SECRET}"])
def test_credentials_in_a_url_are_refused_and_not_shown(url, s3):
    for command in ["inspect", url], ["serve", url], ["export", LLAMA3.path, url]:
        run = run_megarun(*command)
        assert (run.status, "may hold no password" in run.stderr) == (2, True)
        assert SECRET not in run.stdout + run.stderr


def test_a_stalled_read_is_named(s3, model, monkeypatch):
    checkpoint = open_checkpoint(model)
    stores._block.cache_clear()
    monkeypatch.setattr(stores, "_STALL_SECONDS", 0.5)
    s3.fault = lambda method, path: "stall"
    with pytest.raises(
        megarun.CheckpointError, match="safetensors: the store has stopped answering"
    ):
        checkpoint.weights["embedding.weight"].read()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[::-1], "changed"),
        (lambda data: data[:9], "changed"),
        (None, "was deleted"),
    ],
)
def test_an_object_that_changes_in_mid_read_is_named(change, message, s3, model):
    checkpoint = open_checkpoint(model)
    stores._block.cache_clear()
    if change:
        s3.client.pipe_file(WEIGHTS, change(s3.client.cat_file(WEIGHTS)))
    else:
        s3.client.rm_file(WEIGHTS)
    with pytest.raises(megarun.CheckpointError, match=f"{WEIGHTS} {message} while"):
        checkpoint.weights["embedding.weight"].read()


def test_what_cannot_be_reached_is_named(s3, monkeypatch):
    with pytest.raises(megarun.CheckpointError, match="'s3://runs/nothing' does not exist"):
        open_checkpoint("s3://runs/nothing")
    with pytest.raises(megarun.CheckpointError, match="s4:// is not a kind of URL"):
        open_checkpoint("s4://runs/a")
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3")
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(megarun.CheckpointError, match=r"pip install 'megarun\[s3\]'"):
        open_checkpoint(MODEL)


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.jsonl.gz", "rows.parquet"])
def test_rows_are_read(name, s3):
    rows, file = [{"prompt": "The"}, {"prompt": "é"}], Path(name)
    text = "".join(json.dumps(row) + "\n" for row in rows).encode()
    file.write_bytes(gzip.compress(text) if name.endswith(".gz") else text)
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    url = as_path(s3.put(file, f"s3://runs/{name}"))
    assert [row.fields for row in read_rows(url)] == rows


def test_batch_reads_a_url_and_writes_none(s3, model):
    s3.client.pipe_file("s3://runs/in.txt", b"The\nA\n")
    flags = "--max-tokens", 1, "--cache-tokens", 256
    assert run_megarun("batch", model, "s3://runs/in.txt", "out.jsonl", *flags).status == 0
    lines = Path("out.jsonl").read_text().splitlines()
    assert [json.loads(line)["prompt"] for line in lines] == ["The", "A"]
    assert SECRET not in Path("out.jsonl.resume.json").read_text()
    refused = run_megarun("batch", model, "s3://runs/in.txt", "s3://runs/out.jsonl")
    assert "s3://runs/out.jsonl is a URL" in refused.stderr


def test_a_folder_is_published_whole_or_not_at_all(s3):
    def export():
        with publishing(as_path(MODEL)) as folder:
            export_checkpoint(checkpoint, folder)

    checkpoint = open_checkpoint(put_fixture(s3, QWEN3))
    s3.fault = lambda method, path: (method, path) == ("PUT", "/runs/model/config.json") and "deny"
    with pytest.raises(megarun.MegarunError, match="cannot write .*config.json: access is denied"):
        export()
    assert not s3.client.exists(MODEL)
    s3.fault = lambda method, path: None
    export()
    assert_gives_logits(MODEL, QWEN3)
    with pytest.raises(megarun.OptionError, match="already exists"):
        export()


def test_the_commands_list_a_run_and_export_it_back(s3):
    run = put_fixture(s3, LLAMA3)
    listed = json.loads(run_megarun("inspect", run, "--json").stdout)["saves"]
    assert listed == [{"iteration": 10, "path": f"{run}/iter_0000010", "complete": True}]
    assert run_megarun("export", run, MODEL).status == 0
    assert_gives_logits(MODEL, LLAMA3)


def test_a_config_beside_the_shards_is_found(s3):
    actor = "s3://runs/a/global_step_5/actor"
    s3.put(iteration_of(QWEN3.path), f"{actor}/dist_ckpt")
    s3.put(QWEN3.folder / "hf", f"{actor}/huggingface")
    s3.client.rm([f"{actor}/dist_ckpt/run_config.yaml", f"{actor}/huggingface/model.safetensors"])
    assert_gives_logits("s3://runs/a", QWEN3)


def test_an_adapter_and_its_base(s3, model):
    import peft
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(QWEN3.folder / "hf", dtype=torch.float32)
    config = peft.LoraConfig(r=2, target_modules=["up_proj"], init_lora_weights=False)
    (adapted := peft.get_peft_model(base, config)).save_pretrained("adapter")
    url, token_ids = s3.put(Path("adapter"), "s3://runs/adapter"), [5, 6, 7]
    expected = adapted(torch.tensor([token_ids])).logits[0].log_softmax(-1)[[0, 1], [6, 7]].tolist()
    settings = {"device": "cpu", "dtype": "float32", "cache_tokens": 256}
    with megarun.load(url, base=model, **settings) as llm:
        assert llm.score([token_ids])[0].logprobs[1:] == pytest.approx(expected, abs=1e-3)
    with megarun.load(model, adapters={"a": url}, **settings) as llm:
        (score,) = llm.score([token_ids], adapter="a")
        assert score.logprobs[1:] == pytest.approx(expected, abs=1e-3)


def test_no_step_leads_out_of_a_bucket():
    bucket, save = as_path("s3://runs"), as_path(Path("s3://runs/a/b"))
    assert list(map(str, save.parents)) == ["s3://runs/a", "s3://runs"]
    assert (bucket.parent, str(bucket.with_name("other"))) == (bucket, "s3://runs/other")
    assert str((save / "../../../other").resolve()) == "s3://runs/other"
    assert (type(save / "/tmp"), as_path("file:///tmp")) == (type(Path()), Path("/tmp"))


@pytest.mark.parametrize("max_held_bytes", [1, 1 << 20])
def test_reading_ahead_changes_no_value(max_held_bytes, monkeypatch):
    monkeypatch.setattr(read_ahead, "_PIECE_BYTES", 100)
    monkeypatch.setattr(read_ahead, "_MAX_HELD_BYTES", max_held_bytes)
    values, counts = {f"experts.{i}.{n}": torch.randn(13, 7) for i in (0, 1) for n in "ab"}, []

    def counted(tensor):
        def read_box(box):
            counts.append(len(box[0]))
            return tensor[as_slices(box)]

        return Derived(tuple(tensor.shape), tensor.dtype, read_box)

    lazy = {name: counted(tensor) for name, tensor in values.items()}
    with read_ahead.read_ahead(lazy, [as_path(MODEL)]) as fetched:
        for name, tensor in fetched.items():
            parts = [tensor.narrow(0, *run).read() for run in [(0, 2), (2, 8), (10, 3)]]
            assert torch.cat(parts).equal(values[name])
    assert sum(counts) == 4 * 13 or max_held_bytes == 1
    assert fetched["experts.1.a"].narrow(1, 2, 3).read().equal(values["experts.1.a"][:, 2:5])


def test_a_lightning_save_in_a_bucket_named_checkpoints(s3):
    s3.client.mkdir("checkpoints")
    s3.put(LIGHTNING.path / "checkpoints", "s3://checkpoints")
    remote, local = map(open_checkpoint, ["s3://checkpoints", LIGHTNING.path])
    assert (remote.version, remote.config.layers) == (local.version, local.config.layers)
