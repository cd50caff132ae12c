"""Starting from the Hugging Face cache."""

import shutil
import socket

import huggingface_hub
import pytest

from megarun.checkpoint.loader import open_checkpoint
from megarun.errors import CheckpointError
from megarun.text.loader import find_tokenizer, load_tokenizer
from megarun.text.tokenizer import TokenizerSpec
from support.commands import run_megarun
from support.fixtures import GPT2, ROOT

CHAT = ROOT / "nemo2-llama32-tp2/checkpoint/context/nemo_tokenizer"
COMMIT = "0" * 40


def unplug(monkeypatch):
    """Gives the list of attempts to use the network, all of which fail."""
    attempts = []

    def fail(*args, **_):
        attempts.append(args)
        raise OSError("the network is unreachable")

    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", fail)
    monkeypatch.setattr(socket, "getaddrinfo", fail)
    return attempts


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    unplug(monkeypatch)
    return tmp_path / "hub"


def test_a_cache_that_an_older_library_filled_works_offline(cache):
    repository = cache / "models--someone--chat"
    snapshot = shutil.copytree(CHAT, repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    assert load_tokenizer("someone/chat").source == str(snapshot / "tokenizer.json")


def test_a_name_that_cannot_be_fetched_is_among_the_places_tried(cache):
    tokenizer = find_tokenizer(TokenizerSpec(path="someone/chat", may_be_hub_id=True), cache)
    with pytest.raises(CheckpointError, match="someone/chat on the Hugging Face hub"):
        tokenizer.encode("text")
    with pytest.raises(CheckpointError, match="could not be fetched"):
        load_tokenizer("someone/chat")


@pytest.mark.slow
def test_a_cached_model_opens_offline_and_in_silence(monkeypatch, capfd):
    open_checkpoint(GPT2)
    capfd.readouterr()
    attempts = unplug(monkeypatch)
    run = run_megarun("inspect", GPT2)
    assert (run.status, run.stderr, capfd.readouterr().err, attempts) == (0, "", "", [])
    assert "Hugging Face safetensors" in run.stdout
