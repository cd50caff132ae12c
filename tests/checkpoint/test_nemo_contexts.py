"""NeMo 2 folders, and their LoRA adapters."""

import json
import shutil

import pytest

from megarun.checkpoint.loader import open_checkpoint
from megarun.errors import CheckpointError, OptionError
from support.commands import run_megarun
from support.nemo import GEMMA, LLAMA, LORA, MIXTRAL, NEMO2, assert_is_the_writers, copy_of, edited


@pytest.mark.parametrize("fixture", NEMO2, ids=lambda fixture: fixture.name)
@pytest.mark.parametrize("removed", ["model.yaml", "io.json"])
def test_either_description_is_enough(fixture, removed, tmp_path):
    copy = copy_of(fixture, tmp_path)
    (copy / "context" / removed).unlink()
    for pickled in copy.glob("context/*-*-*-*-*"):
        pickled.unlink()
    assert_is_the_writers(fixture, copy, base=LLAMA.path if fixture == LORA else None)


@pytest.mark.parametrize("part", ["context", "weights", "context/io.json", "weights/.metadata"])
def test_a_part_stands_for_the_whole(part):
    assert open_checkpoint(GEMMA.path / part).path == GEMMA.path


def test_a_run_stands_for_its_newest_whole_save(tmp_path, caplog):
    saves = [tmp_path / f"checkpoints/gemma--val_loss=1.00-step={step}" for step in (9, 10, 11)]
    for save in saves:
        shutil.copytree(GEMMA.path, save)
    shutil.rmtree(saves[2] / "context")
    assert open_checkpoint(tmp_path).path == saves[1]
    assert "step=11" in caplog.text
    with pytest.raises(CheckpointError, match=r"neither model\.yaml nor io\.json"):
        open_checkpoint(saves[2])


def test_a_short_model_yaml_is_not_filled_with_defaults(tmp_path):
    file = copy_of(LLAMA, tmp_path) / "context/model.yaml"
    file.write_text(file.read_text().partition("  old_context_len")[0])
    with pytest.raises(CheckpointError, match=r"model\.yaml is cut short"):
        open_checkpoint(file)


def test_mixtrals_routing_is_not_guessed_for_an_unknown_version(tmp_path):
    context = copy_of(MIXTRAL, tmp_path) / "context"
    (context / "model.yaml").unlink()
    older = (context / "io.json").read_text().replace("pipeline_model_parallel_layout", "other")
    (context / "io.json").write_text(older)
    with pytest.raises(CheckpointError, match="--set moe_router_pre_softmax"):
        open_checkpoint(context)
    assert_is_the_writers(MIXTRAL, context, config={"moe_router_pre_softmax": False})


def test_a_graph_that_refers_to_itself(tmp_path):
    context = copy_of(GEMMA, tmp_path) / "context"
    (context / "model.yaml").unlink()
    itself = {"type": "ref", "key": "it"}
    node = {"type": {"name": "dict"}, "items": [["Attr(name='model')", itself]]}
    (context / "io.json").write_text(json.dumps({"root": itself, "objects": {"it": node}}))
    with pytest.raises(CheckpointError, match=r"io\.json is damaged"):
        open_checkpoint(context)


@pytest.fixture
def orphan(tmp_path):
    copy = copy_of(LORA, tmp_path)
    (copy / "weights/adapter_metadata.json").write_text('{"model_ckpt_path": "/gone/llama"}')
    return copy


def test_a_dead_base_path_is_named_with_the_remedy(orphan):
    run = run_megarun("generate", orphan, "Hello")
    assert (run.status, run.stdout) == (2, "")
    assert "/gone/llama" in run.stderr
    assert "--base" in run.stderr


def test_the_base_flag(orphan):
    run = run_megarun("inspect", orphan, "--base", LLAMA.path / "weights", "--json")
    assert json.loads(run.stdout)["format"] == "NeMo 2 torch_dist LoRA"
    assert_is_the_writers(LORA, orphan, base=LLAMA.path)


def test_an_adapter_that_lost_its_metadata_needs_a_base(orphan):
    (orphan / "weights/adapter_metadata.json").unlink()
    with pytest.raises(CheckpointError, match=r"adapter_metadata\.json is missing"):
        open_checkpoint(orphan)
    assert_is_the_writers(LORA, orphan, base=LLAMA.path)


@pytest.mark.parametrize(("base", "cause"), [(LORA, "no whole NeMo 2 model"), (GEMMA, "shape")])
def test_a_wrong_base_beats_the_saved_one_and_is_refused(base, cause):
    with pytest.raises(CheckpointError, match=cause):
        open_checkpoint(LORA.path, base=base.path)


def test_a_base_for_a_whole_model_is_refused():
    with pytest.raises(OptionError, match="base is for"):
        open_checkpoint(LLAMA.path, base=LLAMA.path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_transform._target_": "nemo.collections.llm.peft.dora.DoRA"}, "DoRA"),
        (
            {"model_transform._target_": "nemo.collections.llm.peft.canonical_lora.CanonicalLoRA"},
            "CanonicalLoRA",
        ),
        ({"model_transform.dim": 8}, r"linear_in\.weight has shape \[4, "),
    ],
)
def test_other_adapters_are_refused(changes, cause, tmp_path):
    with pytest.raises(CheckpointError, match=cause):
        open_checkpoint(edited(LORA, tmp_path, changes), base=LLAMA.path)
