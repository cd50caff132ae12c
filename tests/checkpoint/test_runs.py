"""The folders that trainers write, laid out as their source lays them out."""

import json
import os
import shutil
from argparse import Namespace

import pytest
import torch

import megarun
from megarun.checkpoint.loader import open_checkpoint, reopen
from megarun.jobs.export import export_checkpoint
from support.commands import run_megarun
from support.fixtures import LLAMA3, MIXTRAL, Fixture
from support.saves import assert_gives_logits, copy_run, iteration_of, load_state

QWEN3 = Fixture("bridge-qwen3-v08")
TRACKER = "latest_checkpointed_iteration.txt"


def put_huggingface(folder, with_weights=True):
    ignore = None if with_weights else shutil.ignore_patterns("*.safetensors")
    shutil.copytree(QWEN3.folder / "hf", folder, ignore=ignore, dirs_exist_ok=True)


def put_shards(folder):
    others = shutil.ignore_patterns("run_config.yaml", "tokenizer", "train_state.pt")
    shutil.copytree(iteration_of(QWEN3.path), folder, ignore=others)


def swift(run, number):
    step = run / f"checkpoint-{number}"
    put_huggingface(step)
    (step / TRACKER).write_text(str(number))
    (iteration := step / f"iter_{number:07d}").mkdir()
    torch.save({"args": Namespace(lr=1e-5, model_type="qwen3")}, iteration / "common.pt")
    return step


def verl(parent, described, with_weights=False):
    def write(run, number):
        step = run / f"global_step_{number}"
        put_shards(step / parent / "dist_ckpt")
        put_huggingface(step / parent / described, with_weights)
        (step / "actor/optimizer/dist_ckpt").mkdir(parents=True)
        (run / TRACKER).write_text(str(number))
        return step

    return write


def nemo_rl(run, number):
    step = run / f"step_{number}"
    shutil.copytree(QWEN3.path, step / "policy/weights")
    (step / "policy/weights/iter_0000000/tokenizer").rename(step / "policy/tokenizer")
    return step


LAYOUTS = {
    "ms-swift": swift,
    "verl": verl("actor/model", "huggingface"),
    "verl with whole weights": verl("actor/model", "huggingface", with_weights=True),
    "verl 0.6": verl("actor", "huggingface"),
    "verl SFT": verl("", "huggingface"),
    "NeMo-RL": nemo_rl,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_run_a_step_and_any_folder_in_it_open(layout, tmp_path, caplog):
    older, step = (LAYOUTS[layout](tmp_path, number) for number in (9, 50))
    assert_gives_logits(tmp_path, QWEN3)
    expected = open_checkpoint(tmp_path)
    assert expected.tokenizer.vocab_size == QWEN3.about["vocab_size"]
    for path in [step, *filter(os.path.isdir, step.rglob("*"))]:
        found = open_checkpoint(path)
        is_another_copy = path == step / "actor/model/dist_ckpt"  # which is read if it is named
        assert found.path == (path if is_another_copy else expected.path), path
        assert found.version == step.name
    assert open_checkpoint(older).version == older.name
    assert megarun.saves(tmp_path) == [megarun.Save(9, older, True), megarun.Save(50, step, True)]
    assert not caplog.messages


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_unfinished_step_is_skipped_unless_it_is_named(layout, tmp_path, caplog):
    older, step = (LAYOUTS[layout](tmp_path, number) for number in (9, 50))
    for file in [*step.rglob("*.distcp"), *step.rglob("*.safetensors")]:
        os.truncate(file, 5000)
    for tracker in tmp_path.glob("latest_checkpointed_iteration.txt"):
        tracker.unlink()
    assert open_checkpoint(tmp_path).version == older.name
    assert f"Skipped {step.name}" in caplog.text
    assert [save.complete for save in megarun.saves(tmp_path)] == [True, False]
    with pytest.raises(megarun.CheckpointError, match="cut short"):
        open_checkpoint(step)


def test_ms_swift_without_safetensors_takes_the_config_of_its_first_model(tmp_path):
    step = tmp_path / "v0-20260101-120000/checkpoint-50"
    put_shards(step / "iter_0000050")
    (step / TRACKER).write_text("50")
    metadata = step / "iter_0000050/.metadata"
    # Newer writers keep the arguments among the shards, where this save has none.
    metadata.write_bytes(metadata.read_bytes().replace(b"common_state", b"common_other"))
    args = Namespace(model_dir=str(QWEN3.folder / "hf"))
    torch.save({"args": args}, step / "iter_0000050/common.pt")
    assert_gives_logits(tmp_path, QWEN3)


def test_the_per_rank_files_of_early_verl(tmp_path):
    actor = tmp_path / "global_step_5/actor"
    export_checkpoint(open_checkpoint(MIXTRAL.path), actor / "hf_config_and_tokenizer")
    (actor / "hf_config_and_tokenizer/model.safetensors").unlink()
    for file in MIXTRAL.path.rglob("model_optim_rng.pt"):
        (folder := actor / "model" / file.parent.name).mkdir(parents=True)
        torch.save([load_state(file)["model"]], folder / "model.pt")
    assert_gives_logits(tmp_path, MIXTRAL)


def test_what_nemo_rl_is_still_writing_is_not_used(tmp_path):
    nemo_rl(tmp_path, 5)
    nemo_rl(tmp_path, 6).rename(tmp_path / "tmp_step_6")
    assert open_checkpoint(tmp_path).version == "step_5"


def test_a_final_model_beats_the_steps_beside_it(tmp_path):
    swift(tmp_path, 5)
    put_huggingface(tmp_path)
    assert open_checkpoint(tmp_path).path == tmp_path


def test_every_output_names_its_save(tmp_path):
    run = copy_run(LLAMA3, tmp_path)
    shutil.copytree(run / "iter_0000010", run / "iter_0000020")
    with megarun.load(run) as llm:
        assert llm.version == llm.generate("The", max_tokens=1)[0].version == "iter_0000010"
    for command in ["generate", run, "The", "--max-tokens", 1], ["score", run, "The boat"]:
        assert json.loads(run_megarun(*command, "--json").stdout)["version"] == "iter_0000010"
    summary = json.loads(run_megarun("inspect", run, "--json").stdout)
    assert [(s["iteration"], s["complete"]) for s in summary["saves"]] == [(10, True), (20, False)]
    (tmp_path / "in.jsonl").write_text('{"prompt": "The"}')
    run_megarun("batch", run, tmp_path / "in.jsonl", tmp_path / "out.jsonl", "--max-tokens", 1)
    record = json.loads((tmp_path / "out.jsonl.resume.json").read_text())
    assert record["save"]["version"] == "iter_0000010"


def test_what_is_not_a_run_has_no_saves(tmp_path):
    with pytest.raises(megarun.CheckpointError, match="is not a Megatron"):
        megarun.saves(tmp_path)
    (save,) = megarun.saves(iteration_of(LLAMA3.path))
    assert (save.iteration, save.complete) == (10, True)


@pytest.mark.parametrize("is_renamed", [True, False])
def test_a_file_that_changes_under_the_reader_is_an_error(is_renamed, tmp_path):
    put_huggingface(tmp_path / "model")
    file = tmp_path / "model/model.safetensors"
    checkpoint = open_checkpoint(file.parent)

    def replace_weights(_):
        if is_renamed:
            shutil.copy2(file, tmp_path / "other")
            (tmp_path / "other").rename(file)
        else:
            file.write_bytes(file.read_bytes())

    with pytest.raises(megarun.CheckpointError, match="model.safetensors changed while"):
        export_checkpoint(checkpoint, tmp_path / "out", advance=replace_weights)
    assert not (tmp_path / "out").exists()


def test_a_folder_that_holds_a_model_is_the_one_that_is_read(tmp_path):
    weights = nemo_rl(tmp_path, 5) / "policy/weights"
    shutil.copytree(weights / "iter_0000000", weights / "iter_0000020")
    (weights / TRACKER).write_text("20")
    assert open_checkpoint(weights / "iter_0000000").path == weights / "iter_0000000"
    run = (
        shutil.copytree(LLAMA3.folder, tmp_path / "step_5/model", dirs_exist_ok=True) / "checkpoint"
    )
    put_huggingface(run / "iter_0000010/huggingface")
    assert open_checkpoint(run / "iter_0000010").path == run / "iter_0000010"


def test_a_folder_with_the_same_number_does_not_hide_a_save(tmp_path):
    run = copy_run(LLAMA3, tmp_path)
    put_huggingface(run / "step_10")
    assert open_checkpoint(run).path == run / "iter_0000010"
    nemo_rl(tmp_path / "rl", 5)
    (tmp_path / "rl/tmp_step_5").mkdir()
    assert open_checkpoint(tmp_path / "rl").version == "step_5"


@pytest.mark.parametrize("layout", ["ms-swift", "verl"])
@pytest.mark.parametrize("damage", [lambda file: os.truncate(file, 100), os.remove])
def test_a_step_whose_tokenizer_is_still_being_written_is_skipped(layout, damage, tmp_path):
    older, step = (LAYOUTS[layout](tmp_path, number) for number in (9, 50))
    (tmp_path / TRACKER).unlink(missing_ok=True)
    damage(next(step.rglob("tokenizer.json")))
    assert open_checkpoint(tmp_path).version == older.name
    assert [save.complete for save in megarun.saves(tmp_path)] == [True, False]


def test_a_link_is_named_for_the_save_that_it_leads_to(tmp_path):
    (tmp_path / "last-checkpoint").symlink_to(swift(tmp_path, 50))
    assert open_checkpoint(tmp_path / "last-checkpoint").version == "checkpoint-50"
    run = copy_run(LLAMA3, tmp_path)
    assert open_checkpoint(run.rename(run.with_name("step_3"))).version == "iter_0000010"


def test_a_lora_step_stands_for_its_merged_copy_and_fsdp_is_refused_by_name(tmp_path):
    (lora := tmp_path / "checkpoint-5").mkdir()
    (lora / "adapter_config.json").write_text("{}")
    put_huggingface(tmp_path / "checkpoint-5-merged")
    assert open_checkpoint(lora).version == "checkpoint-5-merged"
    (actor := tmp_path / "global_step_5/actor").mkdir(parents=True)
    (actor / "model_world_size_2_rank_0.pt").touch()
    with pytest.raises(megarun.CheckpointError, match="FSDP"):
        open_checkpoint(actor.parent)


def test_a_rank_opens_the_save_that_its_parent_did(tmp_path):
    """The step is a link, so only the name that the user gave leads to the run's tokenizer."""
    run = copy_run(LLAMA3, tmp_path)
    step = iteration_of(run)
    (tmp_path / "scratch/a").mkdir(parents=True)
    step.symlink_to(step.rename(tmp_path / "scratch/a" / step.name))
    first = open_checkpoint(run)
    again = reopen(run, None, first.overrides, first.version)
    assert (again.path, again.tokenizer.source) == (first.path, first.tokenizer.source)

    (run / TRACKER).write_text("20")  # of a save that is missing
    assert reopen(run, None, first.overrides, first.version) is None
    shutil.copytree(step, run / "iter_0000020")
    assert reopen(run, None, first.overrides, first.version) is None


def test_a_tilde_without_its_slash_is_a_missing_path():
    with pytest.raises(megarun.CheckpointError, match="'~runs/llama' does not exist"):
        open_checkpoint("~runs/llama")
