"""Where tokenizers are looked for."""

import shutil

import pytest

from megarun.errors import CheckpointError
from megarun.text.loader import find_tokenizer
from megarun.text.tokenizer import TokenizerSpec
from support.fixtures import ROOT

SENTENCEPIECE = ROOT / "nemo1-lightning-tp2/checkpoint/tokenizer.model"
GPT2_FILES = ROOT / "megatron-gpt2-precore-tp2pp2/tokenizer"
CHAT = ROOT / "nemo2-llama32-tp2/checkpoint/context/nemo_tokenizer"
DEAD = TokenizerSpec(path="/gone/spm/my.model")


@pytest.fixture
def save(tmp_path):
    (tmp_path / "runs/llama/iter_0000010").mkdir(parents=True)
    return tmp_path / "runs/llama/iter_0000010"


@pytest.mark.parametrize("folder", [".", "tokenizer", "..", "../spm", "../..", "../../tokenizer"])
def test_a_moved_file_is_found_near_the_save(save, folder):
    (save / folder).mkdir(exist_ok=True)
    moved = shutil.copy(SENTENCEPIECE, (save / folder).resolve() / "my.model")
    assert find_tokenizer(DEAD, save).source == str(moved)


def test_a_file_of_another_name_is_not_taken(save):
    shutil.copy(SENTENCEPIECE, save.parent)
    with pytest.raises(CheckpointError, match=r"/gone/spm/my.model.*llama/my.model.*--tokenizer"):
        find_tokenizer(DEAD, save).encode("text")


def test_the_working_folder_does_not_beat_the_save(save, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in (tmp_path, save.parent):
        shutil.copy(SENTENCEPIECE, folder)
    found = find_tokenizer(TokenizerSpec(path="tokenizer.model"), save)
    assert found.source == str(save.parent / "tokenizer.model")


def test_a_folder_whose_files_were_copied_beside_the_save(save):
    shutil.copytree(CHAT, save.parent, dirs_exist_ok=True)
    found = find_tokenizer(TokenizerSpec(path="/gone/Llama-3", may_be_hub_id=True), save)
    assert found.source == str(save.parent / "tokenizer.json")


def test_gpt2_files_keep_their_saved_names(save):
    shutil.copy(GPT2_FILES / "vocab.json", save / "encoder")
    spec = TokenizerSpec(path="/gone/encoder", merges="/gone/pairs")
    with pytest.raises(CheckpointError, match="needs its merges file"):
        find_tokenizer(spec, save)
    shutil.copy(GPT2_FILES / "merges.txt", save.parent / "pairs")
    assert find_tokenizer(spec, save).kind == "GPT-2 BPE"


def test_the_users_choice_wins(save):
    shutil.copy(SENTENCEPIECE, save / "my.model")
    assert find_tokenizer(DEAD, save, str(CHAT)).source == str(CHAT / "tokenizer.json")
    with pytest.raises(CheckpointError, match="typo.model' does not exist"):
        find_tokenizer(DEAD, save, "typo.model")


def test_a_git_lfs_pointer_is_named(save):
    (save / "my.model").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(CheckpointError, match="git lfs pull"):
        find_tokenizer(DEAD, save)
