"""Which layouts are refused, and what is suggested instead."""

import re
from dataclasses import replace

import psutil
import pytest

import megarun
from megarun.distributed.layout import Layout
from megarun.model.sharding import check_layout, workable_sizes
from support.commands import run_megarun
from support.fixtures import LLAMA3
from support.models import ARCHITECTURES, ATTENTION, LLAMA, MLP

TWELVE_HEADS = replace(LLAMA, layers=((replace(ATTENTION, num_heads=12, num_kv_heads=4), MLP),))
EXPERTS = ARCHITECTURES["latent-experts"]  # 6 heads, 6 experts


@pytest.mark.parametrize(
    ("config", "axis", "layout", "sizes"),
    [
        (TWELVE_HEADS, "tp", Layout(), [1, 2, 4, 12]),
        (EXPERTS, "tp", Layout(), [1, 2, 3, 6]),
        (LLAMA, "pp", Layout(), [1, 2]),
        (LLAMA, "ep", Layout(), [1]),
        (EXPERTS, "ep", Layout(), [1, 2, 3, 6]),
        (EXPERTS, "ep", Layout(tp=2), [1, 2, 6]),
    ],
)
def test_workable_sizes(config, axis, layout, sizes):
    assert workable_sizes(config, axis, layout) == sizes


@pytest.mark.parametrize(
    ("config", "layout", "message"),
    [
        (
            TWELVE_HEADS,
            Layout(tp=5),
            "12 attention heads; the sizes that would work are 1, 2, 4, 12",
        ),
        (TWELVE_HEADS, Layout(tp=6), "of the 4 key/value heads"),
        (LLAMA, Layout(pp=3), "has 2 layers; the sizes that would work are 1 to 2"),
        (LLAMA, Layout(ep=2), "ep=2 is impossible, since the model has no experts"),
        (EXPERTS, Layout(ep=4), "6 experts; the sizes that would work are 1, 2, 3, 6"),
        (EXPERTS, Layout(tp=2, ep=3), "multiple of tp=2; the sizes that would work are 1, 2, 6"),
    ],
)
def test_refusals(config, layout, message):
    with pytest.raises(megarun.OptionError, match=re.escape(message)):
        check_layout(config, layout)


def test_nothing_starts_for_an_impossible_layout():
    children = psutil.Process().children()
    run = run_megarun("generate", LLAMA3.path, "Hi", "--tp", 3)
    assert (run.status, run.stdout) == (2, "")
    assert "tp=3 is impossible" in run.stderr
    assert psutil.Process().children() == children


@pytest.mark.parametrize("size", [0, -1, 1.5, "2", True])
def test_sizes_are_positive_integers(size):
    with pytest.raises(megarun.OptionError, match="cp must be an integer"):
        megarun.load(LLAMA3.path, cp=size)
