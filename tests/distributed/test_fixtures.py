"""Real saves in pairs of layouts, against their writers' logits and one process's tokens."""

from functools import cache, partial

import pytest
import torch

from megarun import Options
from support.backends import make_ops
from support.fixtures import ALL_FIXTURES, GPT3
from support.models import run_on
from support.ranks import open_fixture

pytestmark = pytest.mark.slow

LAYOUTS = [{"tp": 2}, {"tp": 4}, {"pp": 2}, {"ep": 2}, {"cp": 2}, {"tp": 2, "pp": 2}]
BEAMS = Options(num_beams=3, n=2, max_tokens=4)


def is_possible(fixture, layout):
    if "ep" in layout:
        return any(name in fixture.name for name in ("mixtral", "moe", "deepseek"))
    return layout != {"tp": 4} or fixture != GPT3  # which has two heads


def layouts_for(index, fixture):
    """Two each, so that every layout meets several fixtures, and `ep` wherever it can."""
    possible = [layout for layout in LAYOUTS if is_possible(fixture, layout)]
    pair = [possible[(index + offset) % len(possible)] for offset in (0, 2)]
    return [layout for layout in possible if layout in pair or "ep" in layout]


CASES = [
    pytest.param(fixture, layout, id=f"{fixture.name}-{layout}")
    for index, fixture in enumerate(ALL_FIXTURES)
    for layout in layouts_for(index, fixture)
]


def beams(llm, fixture):
    # Long enough to reach a second block, which is another context-parallel rank's.
    (result,) = llm.generate(fixture.expected["input_ids"].flatten()[:40].tolist(), BEAMS)
    return [choice.token_ids for choice in result.choices]


@cache
def beams_in_one_process(fixture):
    return beams(run_on(make_ops("cpu"), open_fixture(fixture.name)), fixture)


@pytest.mark.parametrize(("fixture", "layout"), CASES)
def test_logits_and_tokens(ranks, fixture, layout):
    token_ids, greedy = fixture.expected["input_ids"], fixture.expected["greedy"]
    with ranks.load(partial(open_fixture, fixture.name), **layout) as llm:
        logits = torch.stack([llm.logits(ids) for ids in token_ids])
        results = llm.generate(
            token_ids[:, :8], temperature=0, max_tokens=greedy.shape[1], ignore_eos=True
        )
        assert beams(llm, fixture) == beams_in_one_process(fixture)
    num_tokens = fixture.about["tokenizer"].get("vocab_size") or fixture.about["vocab_size"]
    expected = fixture.expected["logits"][..., :num_tokens]  # NeMo's have the padding columns
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)
    assert [result.token_ids for result in results] == greedy.tolist()
