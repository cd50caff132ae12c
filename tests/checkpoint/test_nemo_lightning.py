"""The folders that NeMo 1 writes during training."""

import shutil

import pytest
import torch
import yaml

from megarun.checkpoint.loader import open_checkpoint
from megarun.errors import CheckpointError
from support.nemo import CORE_DIST, LIGHTNING, assert_is_the_writers, copy_of, edit_yaml

NAME = "megatron_gpt--val_loss=3.21-step=100-last.ckpt"
NEWER = "megatron_gpt--val_loss=3.10-step=1000.ckpt"


@pytest.fixture
def run(tmp_path):
    return copy_of(LIGHTNING, tmp_path)


def save_again(run, name, ranks=(0, 1)):
    for rank in ranks:
        folder = run / f"checkpoints/mp_rank_{rank:02}"
        shutil.copy(folder / NAME, folder / name)


@pytest.mark.parametrize(
    "part", ["checkpoints", f"checkpoints/{NAME}", f"checkpoints/mp_rank_01/{NAME}"]
)
def test_any_of_its_paths(part):
    assert_is_the_writers(LIGHTNING, LIGHTNING.path / part)


@pytest.mark.parametrize("num_lines", [None, 0, 12])
def test_the_pickle_supplies_what_hparams_lacks(run, num_lines):
    hparams = run / "hparams.yaml"
    if num_lines is None:
        hparams.unlink()
    else:
        hparams.write_text("\n".join(hparams.read_text().splitlines()[:num_lines]))
    assert_is_the_writers(LIGHTNING, run)


def test_hparams_beats_the_pickle(run):
    moved = (run / "tokenizer.model").rename(run.parent / "elsewhere.model")
    edit_yaml(run / "hparams.yaml", {"cfg.tokenizer.model": str(moved)})
    assert_is_the_writers(LIGHTNING, run)


def test_a_training_config_in_place_of_hparams(run):
    model = yaml.safe_load((run / "hparams.yaml").read_text())["cfg"] | {
        "hidden_size": "${sizes.hidden}",
        "ffn_hidden_size": "${multiply:${multiply:2, 12}, ${.num_attention_heads}}",
        "max_position_embeddings": "${.encoder_seq_length}",
        "num_layers": "???",
        "precision": "${trainer.in_another_file}",
        "layernorm_epsilon": "EPSILON",
    }
    text = yaml.safe_dump({"name": "my run", "sizes": {"hidden": 64}, "model": model})
    (run / "hparams.yaml").unlink()
    (run / "train.yaml").write_text(text.replace("EPSILON", "1e-5"))
    assert_is_the_writers(LIGHTNING, run, config=run / "train.yaml")
    origins = open_checkpoint(run, config=run / "train.yaml").settings.origins
    assert origins["ffn_hidden_size"] == (96, str(run / "train.yaml"))


def test_the_newest_step_is_taken_and_not_its_average(run):
    for name in (NEWER, NEWER.replace(".ckpt", "-EMA.ckpt"), NEWER.replace("1000", "20")):
        save_again(run, name)
    assert open_checkpoint(run).path.name == NEWER


@pytest.mark.parametrize("fault", ["a rank is missing", "a file is short", "it is marked"])
def test_an_unfinished_step_is_skipped_unless_named(run, fault, caplog):
    save_again(run, NEWER, [0] if fault == "a rank is missing" else [0, 1])
    if fault == "a file is short":
        file = run / "checkpoints/mp_rank_01" / NEWER
        file.write_bytes(file.read_bytes()[:5000])
    if fault == "it is marked":
        (run / "checkpoints" / NEWER.replace(".ckpt", "-unfinished")).touch()
    assert open_checkpoint(run).path.name == NAME
    assert f"Skipped {NEWER}" in caplog.text
    with pytest.raises(CheckpointError, match="step=1000"):
        open_checkpoint(run / "checkpoints" / NEWER)


def test_a_core_run_keeps_each_step_in_a_folder(tmp_path):
    run = copy_of(CORE_DIST, tmp_path)
    (run / "checkpoints").mkdir()
    step = (run / "model_weights").rename(run / "checkpoints" / NAME.removesuffix(".ckpt"))
    config = (run / "model_config.yaml").rename(tmp_path / "config.yaml").read_text()
    common = {"pytorch-lightning_version": "2.0.7", "hyper_parameters": {}}
    torch.save(common, step / "common.pt")
    (run / "hparams.yaml").write_text(yaml.safe_dump({"cfg": yaml.safe_load(config)}))
    for file in [*run.glob("*_vocab.json"), *run.glob("*_merges.txt")]:
        file.rename(run / file.name.partition("_")[2])
    for path in (run, step, step.parent / NAME):
        assert_is_the_writers(CORE_DIST, path)


def test_without_its_tokenizer(run):
    moved = (run / "tokenizer.model").rename(run.parent / "elsewhere.model")
    with pytest.raises(CheckpointError, match=r"/data/tokenizers/tokenizer\.model.*--tokenizer"):
        open_checkpoint(run).tokenizer.encode("text")
    assert_is_the_writers(LIGHTNING, run, tokenizer=moved)
