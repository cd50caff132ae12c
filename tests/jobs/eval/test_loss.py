"""Loss against Megatron's own, and against transformers where Megatron has none."""

import itertools
import json
import math
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from pytest import approx

from megarun.checkpoint.loader import open_checkpoint
from support.commands import run_megarun
from support.evaluating import (
    FIRST_SAVE,
    MASKED,
    STORIES,
    VALID,
    evaluate,
    megatrons_loss,
    results_in,
    write_indexed,
)
from support.fixtures import Fixture
from support.serving import Reference

MASKS = "reset_position_ids", "reset_attention_mask", "eod_mask_loss"


def agrees(measured, expected):
    return (measured["loss"], measured["tokens"]) == (
        approx(expected["loss"], abs=1e-5),
        expected["tokens"],
    )


def test_every_save_has_megatrons_loss_on_ids_and_on_their_text(tmp_path):
    sets = STORIES / VALID, STORIES / "valid.jsonl"
    rows = evaluate(tmp_path, STORIES / "checkpoint", "--data", *sets)
    assert [row["iteration"] for row in rows] == [100, 200, 300, 400]
    for row in rows:
        assert agrees(row["data"][VALID], megatrons_loss(STORIES, row["iteration"]))
        assert row["data"]["valid.jsonl"] == row["data"][VALID]
        assert row["consumed_tokens"] == row["iteration"] * 8 * 64


def test_the_saved_masks_are_followed(tmp_path):
    (row,) = evaluate(tmp_path, MASKED / "checkpoint", "--data", MASKED / VALID)
    assert agrees(row["data"][VALID], megatrons_loss(MASKED, 60, " ".join(MASKS)))


@pytest.mark.parametrize("switches", list(itertools.product([False, True], repeat=3)))
@pytest.mark.parametrize(
    ("run", "iteration"), [(MASKED, 60), (STORIES, 100)], ids=["table", "rope"]
)
def test_every_choice_of_masks(run, iteration, switches, tmp_path):
    flags = [
        f"--{'' if is_on else 'no-'}{name.replace('_', '-')}"
        for name, is_on in zip(MASKS, switches, strict=True)
    ]
    words = run / "checkpoint", "--iterations", iteration, "--data", run / VALID, *flags
    (row,) = evaluate(tmp_path, *words)
    masks = " ".join(itertools.compress(MASKS, switches))
    assert agrees(row["data"][VALID], megatrons_loss(run, iteration, masks))


def test_positions_restart_in_a_packed_table_too(tmp_path):
    words = "--data", MASKED / VALID, "--no-reset-attention-mask", "--dtype", "bfloat16"
    (row,) = evaluate(tmp_path, MASKED / "checkpoint", *words)
    restarted, running_on = (
        abs(row["data"][VALID]["loss"] - megatrons_loss(MASKED, 60, masks)["loss"])
        for masks in ("reset_position_ids eod_mask_loss", "eod_mask_loss")
    )
    assert restarted < running_on / 10


def test_masking_by_the_index_equals_masking_at_end_tokens(tmp_path):
    flags = "--no-reset-position-ids", "--no-reset-attention-mask", "--inter-document-masking"
    (row,) = evaluate(tmp_path, MASKED / "checkpoint", "--data", MASKED / VALID, *flags)
    assert agrees(row["data"][VALID], megatrons_loss(MASKED, 60, " ".join(MASKS)))


@pytest.mark.slow
def test_several_ranks_swap_weights_and_positions(tmp_path):
    words = STORIES / "checkpoint", "--data", STORIES / VALID, "--iterations", ":200", "--pp", 2
    for row in evaluate(tmp_path / "a", *words):
        assert agrees(row["data"][VALID], megatrons_loss(STORIES, row["iteration"]))
    words = MASKED / "checkpoint", "--data", MASKED / VALID, "--no-reset-position-ids", "--tp", 2
    (row,) = evaluate(tmp_path / "b", *words)
    assert agrees(row["data"][VALID], megatrons_loss(MASKED, 60, " ".join(MASKS[1:])))


@pytest.mark.parametrize("name", ["nemo1-mcore-zarr-tp2", "nemo2-gemma"])
def test_nemos_saves_give_their_sample_length(name, tmp_path):
    data = write_indexed(tmp_path / "set", [[1] * 70])
    run = run_megarun("eval", Fixture(name).path, "--data", data, "--out", tmp_path / "out")
    assert run.stderr.count("megarun:") == run.stderr.count("megarun: Running") == 1
    assert results_in(tmp_path / "out")[0]["data"]["set"]["tokens"] == 64


def test_bridges_masks_and_progress_are_read(tmp_path):
    folder = shutil.copytree(Fixture("bridge-qwen3-v08").path / "iter_0000000", tmp_path / "iter_1")
    config = folder / "run_config.yaml"
    dataset = "\ndataset: {seq_length: 8, eod_mask_loss: true}"
    config.write_text(config.read_text().replace("\ndataset: null", dataset))
    torch.save({"consumed_train_samples": torch.tensor(5)}, folder / "train_state.pt")
    end = open_checkpoint(folder).tokenizer.eos_id
    data = write_indexed(tmp_path / "set", [[1, 2, end] * 3])
    (row,) = evaluate(tmp_path / "out", folder, "--data", data)
    assert (row["consumed_tokens"], row["data"]["set"]["tokens"]) == (40, 6)


def test_every_type_of_id_gives_one_loss(tmp_path):
    documents = np.random.default_rng(0).integers(0, 127, (5, 30))
    codes = [1, 2, 3, 4, 5, 8, 6, 7, 6, 7]
    types = "uint8 int8 int16 int32 int64 uint16 float64 float32 float32 float64".split()
    sets = [
        write_indexed(tmp_path / f"{dtype}.{code}", documents, dtype, code)
        for dtype, code in zip(types, codes, strict=True)
    ]
    (row,) = evaluate(tmp_path / "out", FIRST_SAVE, "--data", *sets)
    assert len(row["data"]) == len(sets)
    assert len({(each["loss"], each["tokens"]) for each in row["data"].values()}) == 1


def test_a_limit_keeps_the_first_whole_samples(tmp_path):
    ids = np.fromfile(STORIES / f"{VALID}.bin", "uint16")
    start = write_indexed(tmp_path / "start", [ids[:129]])
    sets = STORIES / VALID, STORIES / "valid.jsonl", start
    (row,) = evaluate(tmp_path / "out", FIRST_SAVE, "--data", *sets, "--max-tokens-per-set", 191)
    assert row["data"][VALID] == row["data"]["valid.jsonl"] == row["data"]["start"]
    assert row["data"]["start"]["tokens"] == 128


@pytest.mark.slow
def test_text_and_conversations_against_transformers(tmp_path):
    reference = Reference.write(tmp_path / "model")
    text = "The café's boats leave at seven.\nWhy do the gulls stay? " * 3
    (tmp_path / "book.txt").write_bytes(
        b"\xef\xbb\xbf" + f"{text}\n\n".replace("\n", "\r\n").encode()
    )
    question, answer = (
        {"role": "user", "content": "Who"},
        {"role": "assistant", "content": "The baker"},
    )
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": [question, answer]}) + "\n")
    ids = reference.encode(text)
    sets = tmp_path / "book.txt", tmp_path / "chats.jsonl"
    (row,) = evaluate(tmp_path / "out", reference.folder, "--data", *sets, "--seq-length", len(ids))

    whole = torch.tensor([[*ids, reference.eos_id]])
    loss = reference.model(whole, labels=whole).loss.item()
    num_bytes = len(reference.decode(ids[1:]).encode())
    assert row["data"]["book.txt"] == {
        "loss": approx(loss),
        "tokens": len(ids),
        "perplexity": approx(math.exp(loss), rel=1e-4),
        "bits_per_byte": approx(loss * len(ids) / math.log(2) / num_bytes),
        **dict.fromkeys(("reset_position_ids", "reset_attention_mask"), False),
        **dict.fromkeys(("eod_mask_loss", "inter_document_masking"), False),
        "seq_length": len(ids),
    }
    chat = reference.chat_ids([question, answer], add_generation_prompt=False)
    turn = reference.logprobs(chat)[len(reference.chat_ids([question])) - 1 :]
    assert agrees(row["data"]["chats.jsonl"], {"loss": -sum(turn) / len(turn), "tokens": len(turn)})


def cut(suffix, size):
    return lambda prefix: prefix.with_suffix(suffix).write_bytes(
        prefix.with_suffix(suffix).read_bytes()[:size]
    )


def change_a_length(prefix):
    data = bytearray(prefix.with_suffix(".idx").read_bytes())
    data[34] += 1
    prefix.with_suffix(".idx").write_bytes(data)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda prefix: prefix.with_suffix(".idx").unlink(), "needs set.idx beside it"),
        (lambda prefix: prefix.with_suffix(".bin").unlink(), "needs set.bin beside it"),
        (cut(".bin", -2), "set.bin is cut short"),
        (cut(".idx", -2), "set.idx is cut short"),
        (cut(".idx", 5), "set.idx is cut short"),
        (change_a_length, "offsets and lengths disagree"),
        (lambda prefix: prefix.with_suffix(".idx").write_text("text"), "is not the index"),
        (lambda prefix: write_indexed(prefix, [[1] * 99 + [500]]), "has token id 500"),
        (lambda prefix: write_indexed(prefix, [[1, -1]], "int32", 4), "has -1 at token 1"),
        (lambda prefix: write_indexed(prefix, [[1] * 64]), "one sample takes 65"),
    ],
)
def test_bad_data_is_named_before_a_model_loads(spoil, message, tmp_path):
    for suffix in (".bin", ".idx"):
        shutil.copy(STORIES / f"{VALID}{suffix}", tmp_path / f"set{suffix}")
    spoil(tmp_path / "set")
    with mock.patch("megarun.jobs.eval.job.load", side_effect=AssertionError):
        run = run_megarun("eval", FIRST_SAVE, "--data", tmp_path / "set", "--out", tmp_path / "out")
    assert run.status == 2
    assert message in run.stderr
