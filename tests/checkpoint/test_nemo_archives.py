"""`.nemo` files, however they were packed."""

import gc
import io
import shutil
import tarfile

import pytest
import torch

from megarun.checkpoint.loader import open_checkpoint
from megarun.checkpoint.storage.files import Blob, files_kept_open, open_archive
from megarun.errors import CheckpointError
from support.commands import run_megarun
from support.fixtures import Fixture
from support.nemo import (
    ARCHIVES,
    CORE_ZARR,
    GPT_2B,
    GZIPPED,
    assert_is_the_writers,
    copy_of,
    members_of,
    pack,
)

CONFIG, WEIGHTS = "model_config.yaml", "model_weights.ckpt"


def saved(tensors):
    torch.save(tensors, buffer := io.BytesIO())
    return buffer.getvalue()


def tensors_in(data):
    return torch.load(io.BytesIO(data), weights_only=True)


@pytest.mark.parametrize("fixture", ARCHIVES, ids=lambda fixture: fixture.name)
@pytest.mark.parametrize("container", ["w", "w:gz", "extracted"])
def test_every_container_holds_every_layout(fixture, container, tmp_path):
    if container == "extracted":
        path = copy_of(fixture, tmp_path)
    else:
        path = pack(members_of(fixture), tmp_path / "no-suffix", container)
    assert_is_the_writers(fixture, path)


@pytest.mark.parametrize("prefix", ["", "my model/", "/"])
def test_an_archive_that_was_packed_again(prefix, tmp_path):
    members = members_of(GPT_2B) | {f"._{CONFIG}": b"macOS"}
    assert_is_the_writers(GPT_2B, pack(members, tmp_path / "model.nemo", prefix=prefix))


@pytest.mark.parametrize(
    ("fixture", "part"),
    [
        (GPT_2B, CONFIG),
        (GPT_2B, "tp_rank_01_pp_rank_000"),
        (GPT_2B, f"tp_rank_01_pp_rank_000/{WEIGHTS}"),
        (GZIPPED, WEIGHTS),
        (CORE_ZARR, "model_weights"),
        (CORE_ZARR, "model_weights/metadata.json"),
    ],
)
def test_a_part_stands_for_the_whole(fixture, part, tmp_path):
    copy = copy_of(fixture, tmp_path)
    assert open_checkpoint(copy / part).path == copy


def test_a_folder_stands_for_its_only_archive(tmp_path):
    archive = pack(members_of(GPT_2B), tmp_path / "a.nemo")
    pack({"train.py": b""}, tmp_path / "code.tar")
    assert open_checkpoint(tmp_path).path == archive
    pack(members_of(GPT_2B), tmp_path / "b.nemo")
    with pytest.raises(CheckpointError, match=r"name one of a\.nemo, b\.nemo"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_no_members_name_becomes_a_path(mode, tmp_path, monkeypatch):
    folder = tmp_path / "a" / "b"
    folder.mkdir(parents=True)
    monkeypatch.chdir(folder)
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    names = ["../up", "../../further", "x/../../around", str(tmp_path / "absolute"), "C:\\drive"]
    archive = pack(dict.fromkeys(names, b"!") | members_of(GPT_2B), folder / "m.nemo", mode, "")
    assert_is_the_writers(GPT_2B, archive)
    assert sorted(tmp_path.rglob("*")) == [folder.parent, folder, archive]


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE])
def test_a_link_does_not_lead_out_of_the_archive(kind, tmp_path):
    members = members_of(GZIPPED)
    (tmp_path / "outside").write_bytes(members.pop(WEIGHTS))
    link = tarfile.TarInfo(WEIGHTS)
    link.type, link.linkname = kind, str(tmp_path / "outside")
    with tarfile.open(pack(members, tmp_path / "m.nemo"), "a") as archive:
        archive.addfile(link)
    with pytest.raises(CheckpointError, match=f"{WEIGHTS} is missing"):
        open_checkpoint(tmp_path / "m.nemo")


def test_a_member_that_claims_more_than_the_archive_has(tmp_path):
    header = tarfile.TarInfo(CONFIG)
    header.size = 2**50
    (tmp_path / "m.nemo").write_bytes(header.tobuf(tarfile.GNU_FORMAT) + bytes(2048))
    with pytest.raises(CheckpointError, match="cut short"):
        open_checkpoint(tmp_path / "m.nemo")


@pytest.mark.parametrize(("rest", "cause"), [(b"", "cut short"), (b"?" * 2048, "header at byte")])
def test_an_archive_that_stops_between_two_members(rest, cause, tmp_path):
    """The members before that point would make a model with no tokenizer."""
    members = dict(sorted(members_of(GPT_2B).items(), key=lambda item: item[0].endswith(".model")))
    path = pack(members, tmp_path / "m.nemo")
    with tarfile.open(path) as archive:
        last = archive.getmembers()[-1]
    path.write_bytes(path.read_bytes()[: last.offset] + rest)
    with pytest.raises(CheckpointError, match=cause):
        open_checkpoint(path)


@pytest.mark.parametrize("lost", ["tp_rank_00_pp_rank_001", "tp_rank_01", "pp_rank_001"])
def test_missing_ranks_are_named(lost, tmp_path):
    members = {name: data for name, data in members_of(GPT_2B).items() if lost not in name}
    with pytest.raises(CheckpointError, match=f"lacks .*{lost}"):
        open_checkpoint(pack(members, tmp_path / "m.nemo"))


@pytest.mark.parametrize(
    ("config", "tensor", "cause"),
    [
        ("target: nemo.collections.asr.models.ctc_bpe_models.EncDecCTCModelBPE", "w", "speech"),
        ("target: nemo.collections.tts.models.fastpitch.FastPitchModel", "w", "speech"),
        ("sample_rate: 16000\nencoder: {d_model: 176}", "encoder.weight", "speech"),
        ("target: nemo.collections.nlp.models.MegatronBertModel", "w", "MegatronBertModel"),
        ("target: nemo.collections.nlp.models.MegatronT5Model", "w", "MegatronT5Model"),
        ("num_layers: 1", "model.language_model.pooler.dense.weight", "BERT"),
        ("peft: {peft_scheme: lora}", "model.layers.0.adapter_layer.lora.weight", "peft"),
    ],
)
def test_other_kinds_of_model_get_a_short_message(config, tensor, cause, tmp_path):
    members = {CONFIG: config.encode(), WEIGHTS: saved({tensor: torch.ones(2, 2)})}
    run = run_megarun("generate", pack(members, tmp_path / "m.nemo"), "Hello")
    assert (run.status, run.stdout) == (2, "")
    assert cause in run.stderr
    assert len(run.stderr) < 400


def test_the_legacy_order_and_names(tmp_path):
    members = members_of(GZIPPED)
    legacy = {}
    for name, tensor in tensors_in(members[WEIGHTS]).items():
        if "query_key_value" in name and tensor is not None:
            tensor = tensor.unflatten(0, (4, 3, 16)).transpose(0, 1).flatten(0, 2)
        name = name.replace(".encoder.", ".transformer.").replace(".self_attention.", ".attention.")
        legacy[name.replace("model.", "model.module.", 1)] = tensor
    members |= {WEIGHTS: saved(legacy), CONFIG: members[CONFIG] + b"megatron_legacy: true\n"}
    assert_is_the_writers(GZIPPED, pack(members, tmp_path / "m.nemo"))


def test_a_renamed_tensor_is_named_twice(tmp_path):
    members = members_of(GZIPPED)
    tensors = tensors_in(members[WEIGHTS])
    tensors["model.stray.weight"] = tensors.pop("model.language_model.encoder.final_layernorm.bias")
    with pytest.raises(CheckpointError, match=r"missing: .*final_layernorm\.bias.*unused: stray"):
        open_checkpoint(pack(members | {WEIGHTS: saved(tensors)}, tmp_path / "m.nemo"))


def test_gzipped_archives_that_are_read_in_turn_stay_apart(tmp_path):
    """As adapters are. Each is unpacked into a nameless file, whose descriptor is used again."""
    with files_kept_open():
        for text in (b"first", b"second"):
            packed = pack({CONFIG: text}, tmp_path / "lora.nemo", "w:gz").read_bytes()
            archive = Blob.of_bytes("from a store", packed)
            assert open_archive(archive).blob(CONFIG).read() == text
            gc.collect()


@pytest.mark.parametrize("name", ["model.nemo", "model.safetensors"])
def test_a_git_lfs_pointer_is_named(name, tmp_path):
    shutil.copy(Fixture("bridge-qwen3-v08").folder / "hf/config.json", tmp_path)
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0")
    with pytest.raises(CheckpointError, match="git lfs pull"):
        open_checkpoint(tmp_path / name)
