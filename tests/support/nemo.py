"""Copies of the NeMo saves, changed as users and accidents change them."""

import io
import shutil
import tarfile

import torch
import yaml

import megarun
from support.fixtures import ALL_FIXTURES, Fixture

GPT_2B = Fixture("nemo1-gpt2b-tp2pp2")
GZIPPED = Fixture("nemo1-gpt2bpe-gzip")
LIGHTNING = Fixture("nemo1-lightning-tp2")
CORE_ZARR = Fixture("nemo1-mcore-zarr-tp2")
CORE_DIST = Fixture("nemo1-mcore-torchdist-o2")
ARCHIVES = [GPT_2B, GZIPPED, CORE_ZARR, CORE_DIST]
LLAMA = Fixture("nemo2-llama32-tp2")
LORA = Fixture("nemo2-llama32-lora")
GEMMA = Fixture("nemo2-gemma")
MIXTRAL = Fixture("nemo2-mixtral-ep2")
NEMO2 = [fixture for fixture in ALL_FIXTURES if fixture.name.startswith("nemo2")]


def members_of(fixture):
    """The files of a `.nemo`, by name, without the leading `./`."""
    with tarfile.open(fixture.path) as archive:
        files = filter(tarfile.TarInfo.isfile, archive)
        return {file.name.removeprefix("./"): archive.extractfile(file).read() for file in files}


def pack(members, path, mode="w", prefix="./"):
    with tarfile.open(path, mode) as archive:
        for name, data in members.items():
            header = tarfile.TarInfo(prefix + name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return path


def copy_of(fixture, folder):
    """A folder that may be changed. An archive is extracted."""
    copy = folder / "copy"
    if fixture.path.is_dir():
        return shutil.copytree(fixture.path, copy)
    for name, data in members_of(fixture).items():
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        (copy / name).write_bytes(data)
    return copy


def edit_yaml(path, changes):
    """`changes` has dotted names. `...` removes a setting."""
    values = yaml.safe_load(path.read_text())
    for dotted, value in changes.items():
        *sections, name = dotted.split(".")
        section = values
        for key in sections:
            section = section.setdefault(key, {})
        if value is ...:
            del section[name]
        else:
            section[name] = value
    path.write_text(yaml.safe_dump(values))


def edited(fixture, folder, changes):
    copy = copy_of(fixture, folder)
    edit_yaml(copy / ("context/model.yaml" if fixture in NEMO2 else "model_config.yaml"), changes)
    return copy


def assert_is_the_writers(fixture, path, **keywords):
    """The model at `path` gives the logits and token ids that NeMo gave."""
    about = fixture.about["tokenizer"]
    with megarun.load(path, dtype="float32", **keywords) as llm:
        logits = llm.logits(fixture.expected["input_ids"][0])
        for sample in about["samples"]:
            assert llm.tokenizer.encode(sample["text"], add_special_tokens=True) == sample["ids"]
    expected = fixture.expected["logits"][0, :, : about["vocab_size"]]
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
