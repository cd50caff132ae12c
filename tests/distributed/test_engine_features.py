"""Drafts, routes, constraints and cache groups across ranks."""

from functools import partial

import pytest

from megarun import Options
from support.fixtures import DEEPSEEK, LLAMA3, Fixture
from support.ranks import open_fixture

pytestmark = pytest.mark.slow

PROMPTS = [list(range(3, 80)), [7, 8] * 10]
HYBRID = Fixture("modern/megatron-hybrid-mtp-torch-tp2")


@pytest.mark.parametrize(
    ("fixture", "layout", "speculate"),
    [
        (HYBRID, {"tp": 2, "pp": 2}, "mtp"),
        (LLAMA3, {"cp": 2, "pp": 2}, LLAMA3.path),
        (Fixture("modern/bridge-gemma3-tp2"), {"cp": 2}, "ngram"),
    ],
)
def test_drafts_change_nothing(ranks, fixture, layout, speculate):
    options = [Options(seed=1, n=2), Options(temperature=0, regex="(ab c){9}")]
    answers = []
    for setting in ("off", speculate):
        with ranks.load(partial(open_fixture, fixture.name), speculate=setting, **layout) as llm:
            answers.append(llm.generate(PROMPTS, options, max_tokens=30, logprobs=1))
            assert (llm.stats.num_drafted_tokens > 0) == (setting != "off")
    assert answers[0] == answers[1]


def test_routes_come_from_every_stage(ranks):
    answers = []
    for pp in (1, 3):
        with ranks.load(partial(open_fixture, DEEPSEEK.name), pp=pp) as llm:
            answers.append(llm.generate(PROMPTS, temperature=0, max_tokens=9, expert_routes=True))
    assert answers[0] == answers[1]
    assert len(answers[0][0].choices[0].expert_routes) == len(PROMPTS[0]) + 8
