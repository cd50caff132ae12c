"""Forms of save that no fixture has, made from those that hold the same weights."""

import shutil

import pytest
import torch
from torch.distributed import checkpoint as distributed_checkpoint

from megarun.checkpoint.loader import open_checkpoint
from support import saves
from support.fixtures import LLAMA3, MIXTRAL, NEMOTRON, PRECORE, QWEN2, ZARR
from support.saves import assert_gives_logits


@pytest.mark.parametrize(("version", "order"), [(None, (1, 0, 2)), (1.0, (0, 2, 1))])
def test_the_first_releases(version, order, tmp_path):
    def make_older(state):
        model = state["model"]["language_model"]
        layers = model["transformer"] = model.pop("encoder")
        saves.rename(layers, "self_attention", "attention")
        for name, tensor in layers.items():
            if "query_key_value" in name:
                rows = torch.arange(len(tensor)).view(2, 3, 16)  # a rank's heads, qkv, head size
                layers[name] = tensor[rows.permute(order).flatten()]
        del state["checkpoint_version"]
        state.update({"checkpoint_version": version} if version else {})
        args = vars(state["args"])
        args["model_parallel_size"] = args.pop("tensor_model_parallel_size")

    run = saves.copy_run(PRECORE, tmp_path)
    saves.edit_states(run, make_older, _use_new_zipfile_serialization=False)
    assert_gives_logits(run, PRECORE)


@pytest.mark.parametrize(
    "renames",
    [
        {"_layernorm.": "_norm."},
        {
            "input_layernorm.": "self_attention.layernorm_qkv.layer_norm_",
            "query_key_value": "layernorm_qkv",
            "self_attention.dense": "self_attention.proj",
            "post_attention_layernorm.": "layernorm_mlp.layer_norm_",
            "mlp.dense_h_to_4h.": "layernorm_mlp.fc1_",
            "mlp.dense_4h_to_h.": "layernorm_mlp.fc2_",
        },
    ],
    ids=["0.6", "transformer_engine"],
)
def test_other_names_from_before_the_core(renames, tmp_path):
    def respell(state):
        for old, new in renames.items():
            saves.rename(state["model"]["language_model"]["encoder"], old, new)

    run = saves.copy_run(PRECORE, tmp_path)
    saves.edit_states(run, respell)
    assert_gives_logits(run, PRECORE)


def test_bookkeeping_is_optional_and_norms_may_have_either_name(tmp_path):
    def strip(state):
        model = {name: t for name, t in state["model"].items() if "_extra_state" not in name}
        saves.rename(model, "self_attention.linear_qkv.layer_norm_", "input_layernorm.")
        state["model"] = model

    run = saves.copy_run(QWEN2, tmp_path)
    saves.edit_states(run, strip)
    assert_gives_logits(run, QWEN2)


def test_parameters_that_are_views_of_one_buffer(tmp_path):
    def flatten(state):
        tensors = {name: t for name, t in state["model"].items() if isinstance(t, torch.Tensor)}
        buffer = torch.cat([tensor.flatten() for tensor in tensors.values()])
        parts = buffer.split([tensor.numel() for tensor in tensors.values()])
        for (name, tensor), part in zip(tensors.items(), parts, strict=True):
            state["model"][name] = part.view_as(tensor)

    run = saves.copy_run(MIXTRAL, tmp_path)
    saves.edit_states(run, flatten)
    assert_gives_logits(run, MIXTRAL)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_plain_pytorch_checkpoint(tmp_path):
    run = saves.copy_run(NEMOTRON, tmp_path)
    stages = [saves.load_state(path) for path in saves.state_files(run)]
    model = {}
    for index, chunk in enumerate(stage[f"model{i}"] for i in (0, 1) for stage in stages):
        saves.rename(chunk, "layers.0.", f"layers.{index}.")
        model |= chunk
    iteration = saves.iteration_of(run)
    shutil.rmtree(iteration)
    state = {"model": model, "args": stages[0]["args"], "optimizer": {"step": torch.ones(1)}}
    distributed_checkpoint.save(state, checkpoint_id=iteration, no_dist=True)
    assert_gives_logits(run, NEMOTRON)
    assert open_checkpoint(run).format == "Megatron-LM torch_dcp"


def test_zarr_with_an_optimizer_and_its_lock_files(tmp_path):
    iteration = saves.iteration_of(saves.copy_run(ZARR, tmp_path))
    name = "optimizer.state.exp_avg.output_layer.weight"
    shutil.copytree(iteration / "output_layer.weight", iteration / name)
    (iteration / f"{name}.sync").mkdir()
    (iteration / f"{name}.sync" / "0.0").touch()
    assert_gives_logits(iteration, ZARR)
    assert name in open_checkpoint(iteration).ignored


@pytest.mark.parametrize(
    ("fixture", "part"),
    [
        (LLAMA3, "latest_checkpointed_iteration.txt"),
        (LLAMA3, "iter_0000010/.metadata"),
        (LLAMA3, "iter_0000010/__1_0.distcp"),
        (QWEN2, "iter_0000010/mp_rank_01_001"),
        (MIXTRAL, "release/mp_rank_00_001/model_optim_rng.pt"),
    ],
)
def test_any_part_stands_for_the_whole_save(fixture, part):
    assert_gives_logits(fixture.path / part, fixture)
