import shutil
from dataclasses import replace

import torch

from megarun.checkpoint.loader import open_checkpoint
from megarun.jobs.stored import fingerprint
from megarun.tensors import Derived, in_memory
from support.fixtures import LLAMA3
from support.models import random_checkpoint


def changed_parts(first, second):
    before, after = fingerprint(first), fingerprint(second)
    return [part for part in before if before[part] != after[part]]


def test_one_changed_value_in_a_small_model_shows():
    model = random_checkpoint()
    values = model.weights["layers.1.mlp.up.weight"].read().clone()
    values[37, 11] += 1
    other = replace(model, weights={**model.weights, "layers.1.mlp.up.weight": in_memory(values)})
    assert changed_parts(model, other) == ["weights"]


def test_the_saved_type_does_not_matter_if_the_values_are_equal():
    model = random_checkpoint()
    widened = {name: in_memory(weight.read().float()) for name, weight in model.weights.items()}
    assert changed_parts(model, replace(model, weights=widened)) == []


def test_another_chat_template_shows(tmp_path):
    folder = shutil.copytree(LLAMA3.folder / "tokenizer", tmp_path / "tokenizer")
    model = open_checkpoint(LLAMA3.path)
    assert changed_parts(model, open_checkpoint(LLAMA3.path, tokenizer=folder)) == []
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    assert changed_parts(model, open_checkpoint(LLAMA3.path, tokenizer=folder)) == ["tokenizer"]


def test_a_huge_model_is_sampled_and_every_tensor_counts():
    sizes_read = []

    def matrix(value):
        def read_box(box):
            sizes_read.append(len(box[0]) * len(box[1]))
            return torch.full([len(run) for run in box], value, dtype=torch.bfloat16)

        return Derived((32768, 8192), torch.bfloat16, read_box)

    weights = {f"matrix.{index}": matrix(1) for index in range(300)}
    model = replace(random_checkpoint(), weights=weights)
    assert model.num_parameters > 70e9
    tuned = replace(model, weights=weights | {"matrix.123": matrix(2)})
    assert changed_parts(model, tuned) == ["weights"]
    assert sum(sizes_read) < 2 * 17e6
