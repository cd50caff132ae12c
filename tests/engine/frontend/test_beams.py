import math
from collections import Counter
from itertools import pairwise, product

import pytest
import torch

from megarun import Options
from support.scripted import table_model

EOS = 4
TABLE = torch.randn(5, 5, generator=torch.Generator().manual_seed(2)) + torch.eye(5)[EOS]


@pytest.fixture(scope="module")
def llm():
    return table_model(TABLE)


def total_logprob(token_ids, temperature=1):
    table = (TABLE.double() / temperature).log_softmax(-1)
    return sum(table[a, b].item() for a, b in pairwise([0, *token_ids]))


def brute_force(steps, length_penalty, min_tokens=0):
    texts = {ids[: (*ids, EOS).index(EOS) + 1] for ids in product(range(5), repeat=steps)}
    allowed = [ids for ids in texts if ids[-1] != EOS or len(ids) > min_tokens]
    return {ids: total_logprob(ids) / len(ids) ** length_penalty for ids in allowed}


def megatron_search(width, steps, length_penalty):
    """Megatron-LM's rule, on whole rows of the table."""
    live, finished = [()], []

    def score(ids):
        return total_logprob(ids) / len(ids) ** length_penalty

    for _ in range(steps):
        ranked = sorted(((*b, t) for b in live for t in range(5)), key=total_logprob, reverse=True)
        finished += [ids for ids in ranked[:width] if ids[-1] == EOS]
        finished = sorted(finished, key=score, reverse=True)[:width]
        live = [ids for ids in ranked if ids[-1] != EOS][:width]
        if len(finished) == width and score(finished[-1]) >= score(ranked[0]):
            return finished
    return sorted(finished + live, key=score, reverse=True)[:width]


@pytest.mark.parametrize("min_tokens", [0, 2])
@pytest.mark.parametrize("length_penalty", [0, 1, 2, -0.5])
def test_exhaustive_beams_equal_brute_force(llm, length_penalty, min_tokens):
    expected = brute_force(3, length_penalty, min_tokens)
    options = Options(num_beams=125, n=125, max_tokens=3, stop_token_ids=[EOS], logprobs=0)
    (result,) = llm.generate([0], options, length_penalty=length_penalty, min_tokens=min_tokens)
    scores = [choice.score for choice in result.choices]
    assert scores == sorted(scores, reverse=True)
    assert len(scores) == len(expected)
    found = {tuple(choice.token_ids): choice.score for choice in result.choices}
    assert found == pytest.approx(expected, abs=1e-4)
    for choice in result.choices:
        assert choice.finish_reason == ("stop" if choice.token_ids[-1] == EOS else "length")
        assert sum(choice.logprobs) == pytest.approx(total_logprob(choice.token_ids), abs=1e-4)


@pytest.mark.parametrize("length_penalty", [0, 1, 3])
@pytest.mark.parametrize("width", [2, 3, 4])
def test_narrow_beams_follow_megatrons_rule(llm, width, length_penalty):
    options = Options(num_beams=width, n=width, max_tokens=8, stop_token_ids=[EOS])
    (result,) = llm.generate([0], options, length_penalty=length_penalty)
    expected = megatron_search(width, 8, length_penalty)
    assert [tuple(choice.token_ids) for choice in result.choices] == expected


def test_temperature_shapes_the_scores(llm):
    (result,) = llm.generate([0], num_beams=3, max_tokens=4, temperature=0.5, length_penalty=0)
    assert result.choices[0].score == pytest.approx(total_logprob(result.token_ids, 0.5), abs=1e-4)


def test_sampled_beams_are_drawn_without_replacement(llm):
    each = [
        Options(num_beams=2, n=2, max_tokens=1, sample_beams=True, seed=seed)
        for seed in range(1500)
    ]
    results = llm.generate([[0]] * len(each), each)
    counts = Counter(frozenset(c.token_ids[0] for c in result.choices) for result in results)
    assert all(len(pair) == 2 for pair in counts)
    p = TABLE[0].softmax(-1).tolist()
    for a, b in product(range(5), repeat=2):
        expected = len(each) * p[a] * p[b] * (1 / (1 - p[a]) + 1 / (1 - p[b]))
        assert a == b or abs(counts[frozenset([a, b])] - expected) < 4 * math.sqrt(expected) + 1


@pytest.mark.parametrize("options", [{"n": 8}, {"num_beams": 8}])
def test_choices_share_the_prompts_cache(options):
    llm = table_model(TABLE, prefix_cache=False, cache_tokens=1024)  # room for two prompts
    llm.generate([0] * 400, max_tokens=8, **options)
    assert (llm.stats.num_prompt_tokens, llm.stats.num_steps) == (400, 8)
    assert (llm.stats.num_preemptions, llm.stats.num_used_blocks) == (0, 0)
