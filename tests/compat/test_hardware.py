import pytest
import torch

from megarun import OptionError
from megarun.compat import shared
from megarun.compat.lightning import (
    MegatronMixedPrecision,
    MegatronStrategy,
    Trainer,
    fp8_recipe_of,
    hardware_of,
)
from megarun.compat.shared import fit_layout, load_on
from megarun.distributed.layout import Layout
from support.fixtures import QWEN2
from support.models import LLAMA


@pytest.mark.parametrize(
    ("wanted", "num_ranks", "expected"),
    [
        (Layout(tp=2, pp=2), 4, Layout(tp=2, pp=2)),
        (Layout(tp=2, pp=2), 2, Layout(tp=2)),
        (Layout(tp=2), 8, Layout(tp=2, dp=4)),
        (Layout(tp=2), 3, Layout(dp=3)),
        (Layout(tp=4), 4, Layout(tp=2, dp=2)),  # 6 heads
        (Layout(pp=4, ep=2), 4, Layout(pp=2, dp=2)),  # 2 layers, and no experts
    ],
)
def test_a_layout_shrinks_to_what_fits(wanted, num_ranks, expected):
    assert fit_layout(wanted, LLAMA, num_ranks) == expected


@pytest.mark.parametrize(
    ("num_gpus", "expected"),
    [
        (0, {"tp": 1, "dp": 1, "dtype": "auto"}),
        (2, {"tp": 2, "dp": 1, "dtype": "float16"}),
        (8, {"tp": 2, "dp": 2, "dtype": "float16"}),
    ],
)
def test_what_a_trainer_gets_on_each_machine(num_gpus, expected, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: num_gpus)
    monkeypatch.setattr(shared, "load", lambda path, **settings: settings)
    trainer = Trainer(
        accelerator="gpu", devices=4, precision="16-mixed", strategy=MegatronStrategy(2)
    )
    settings = load_on(hardware_of(trainer), QWEN2.path)
    assert {name: settings[name] for name in expected} == expected
    assert ("reduced" in caplog.text) == (num_gpus < 4)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"precision": 64}, "trainer.precision"),
        ({"accelerator": "tpu"}, "trainer.accelerator"),
        ({"devices": [2, 3]}, "CUDA_VISIBLE_DEVICES"),
        ({"strategy": MegatronStrategy(0)}, "parallel size tp"),
    ],
)
def test_a_trainer_that_cannot_be_honoured(settings, named):
    with pytest.raises(OptionError, match=named):
        hardware_of(Trainer(**settings))


def test_fp8_without_a_recipe_is_delayed():
    plugins = MegatronMixedPrecision(fp8="hybrid", fp8_recipe=None)
    assert fp8_recipe_of(Trainer(plugins=plugins)) == "delayed"
