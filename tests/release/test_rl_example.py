"""The loop in examples/reinforce.py."""

import runpy
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_reward_rises_and_the_log_probs_are_the_trainers():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/reinforce.py"))
    rewards, gaps = zip(*example["train"](), strict=True)
    assert rewards[0] < 0.35
    assert rewards[-1] > 0.9
    assert max(gaps) < 1e-4
