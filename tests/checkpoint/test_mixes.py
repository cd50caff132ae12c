"""Real Megatron saves that cross the fixtures' features with other formats and layouts."""

import pytest

import megarun
from megarun.checkpoint.loader import open_checkpoint
from support.fixtures import MIXES, Fixture
from support.saves import assert_gives_logits

LOSSY = Fixture("mixes/moe-torch-tp1-etp2")


@pytest.mark.parametrize("fixture", [f for f in MIXES if f != LOSSY], ids=lambda f: f.name)
def test_logits_and_layout(fixture, caplog):
    assert_gives_logits(fixture.path, fixture)
    assert not caplog.messages
    layout = open_checkpoint(fixture.path).saved_layout
    for axis in ("tp", "pp", "vpp", "ep"):
        assert layout[axis] == (fixture.about["layout"][axis] or 1), axis


def test_experts_that_megatron_saved_only_half_of_are_refused():
    with pytest.raises(megarun.MegarunError, match="in 2 shards .expert_tensor_parallel_size"):
        open_checkpoint(LOSSY.path)
