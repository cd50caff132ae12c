"""Copies of the real saves, rewritten with PyTorch alone into what other writers would leave."""

import pickle
import shutil
from types import SimpleNamespace

import torch

import megarun


class _WithoutMegatron(pickle.Unpickler):
    def find_class(self, module, name):
        if module.startswith("megatron"):  # all of them enums
            return lambda value: value
        return super().find_class(module, name)


_PICKLE = SimpleNamespace(__name__="pickle", Unpickler=_WithoutMegatron)


def copy_run(fixture, folder):
    """Gives the run's folder, which has the tokenizer beside it."""
    return shutil.copytree(fixture.folder, folder / fixture.name) / "checkpoint"


def iteration_of(run):
    return max(path for path in run.iterdir() if path.is_dir())


def state_files(run):
    return sorted([*run.rglob("model_optim_rng.pt"), *run.rglob("common.pt")])


def load_state(path):
    return torch.load(path, weights_only=False, pickle_module=_PICKLE)


def edit_states(run, edit, **save_options):
    """`edit` changes in place the dictionary of each rank's file, or of common.pt."""
    for path in state_files(run):
        state = load_state(path)
        edit(state)
        torch.save(state, path, **save_options)


def edit_args(run, **changes):
    edit_states(run, lambda state: vars(state["args"]).update(changes))


def drop_args(run):
    edit_states(run, lambda state: state.pop("args"))


def rename(tensors, old, new):
    for name in [name for name in tensors if old in name]:
        tensors[name.replace(old, new)] = tensors.pop(name)


def assert_gives_logits(path, fixture, **options):
    with megarun.load(path, dtype="float32", **options) as llm:
        actual = torch.stack([llm.logits(ids) for ids in fixture.expected["input_ids"]])
    torch.testing.assert_close(actual, fixture.expected["logits"], atol=2e-4, rtol=0)
