"""Each option against a distribution worked out by hand, or against transformers."""

import math
from collections import Counter

import pytest
import torch

from megarun import OptionError, Options
from support import backends
from support.fixtures import LLAMA3
from support.scripted import table_model, tokenizer_of

pytestmark = pytest.mark.slow

PROBABILITIES = [0.05, 0.4, 0.1, 0.25, 0.2]
LOGITS = [math.log(p) for p in PROBABILITIES]  # all negative
NUM_DRAWS = 3000
# Chi-squared with up to 4 degrees of freedom exceeds this once in 10,000 times.
LIMIT = 23.5


@pytest.fixture(scope="module", params=["cpu", backends.ON_GPU[0]])
def llm(request):
    return table_model(LOGITS, backend=request.param)


def assert_fits(token_ids, weights):
    counts, scale = Counter(token_ids), len(token_ids) / sum(weights)
    expected = {token: weight * scale for token, weight in enumerate(weights) if weight}
    assert counts.keys() == expected.keys()
    assert sum((counts[token] - e) ** 2 / e for token, e in expected.items()) < LIMIT


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, PROBABILITIES),
        ({"top_p": 0, "top_k": 99}, PROBABILITIES),
        ({"temperature": 0.5}, [p**2 for p in PROBABILITIES]),
        ({"top_k": 3}, [0, 0.4, 0, 0.25, 0.2]),
        ({"top_p": 0.5}, [0, 0.4, 0, 0.25, 0]),  # the token that crosses p stays
        ({"top_p": 0.01}, [0, 1, 0, 0, 0]),
        ({"top_p": 0.7, "top_k": 3}, [0, 0.4, 0, 0.25, 0]),  # 0.65 / 0.85 is past 0.7
        ({"top_p": 0.7, "temperature": 0.5}, [0, 0.16, 0, 0.0625, 0]),
        ({"min_p": 0.2}, [0, 0.4, 0.1, 0.25, 0.2]),
        ({"logit_bias": {0: math.log(4), 1: -math.inf}}, [0.2, 0, 0.1, 0.25, 0.2]),
        ({"repetition_penalty": 2}, [0.05, 0.16, 0.1, 0.25, 0.2]),
        ({"presence_penalty": 5, "frequency_penalty": 5}, PROBABILITIES),  # the prompt is exempt
        ({"min_tokens": 1, "stop_token_ids": [3]}, [0.05, 0.4, 0.1, 0, 0.2]),
    ],
)
def test_frequencies_fit_the_filtered_distribution(llm, options, weights):
    (result,) = llm.generate([1], n=NUM_DRAWS, max_tokens=1, seed=0, **options)
    assert_fits([choice.token_ids[0] for choice in result.choices], weights)


def test_seeds_and_positions_draw_independently(llm):
    each = [Options(seed=2**40 + seed, max_tokens=2) for seed in range(1000)]
    pairs = [result.token_ids for result in llm.generate([[1]] * len(each), each)]
    assert_fits([first for first, _ in pairs], PROBABILITIES)
    assert_fits([second for first, second in pairs if first == 1], PROBABILITIES)


def test_without_a_seed_each_request_gets_its_own(llm):
    first, second = llm.generate([[1], [1]], max_tokens=50)
    assert first.token_ids != second.token_ids


def test_top_k_keeps_ties_and_top_p_keeps_equality():
    llm = table_model([0, 0, 0, 0, -200])
    for options, expected in [({"top_k": 2}, {0, 1, 2, 3}), ({"top_p": 0.5}, {0, 1, 2})]:
        (result,) = llm.generate([0], max_tokens=100, seed=0, **options)
        assert set(result.token_ids) == expected


def test_top_p_decays_to_its_floor(llm):
    (result,) = llm.generate(
        [1], n=300, max_tokens=4, seed=0, top_p=0.9, top_p_decay=0.8, top_p_floor=0.5
    )
    by_position = list(map(set, zip(*(c.token_ids for c in result.choices), strict=True)))
    assert by_position == [{1, 3, 4, 2}, {1, 3, 4}, {1, 3}, {1, 3}]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0, "top_p": 0.9},
        {"temperature": 1e-30},
        {"top_k": 1, "temperature": 5},
        {"temperature": 0, "num_beams": 2, "sample_beams": True},
    ],
)
def test_edge_values_are_greedy(llm, options):
    assert llm.generate([0], max_tokens=20, **options)[0].token_ids == [1] * 20
    assert [i for d in llm.stream([0], max_tokens=20, **options) for i in d.token_ids] == [1] * 20


@pytest.mark.parametrize("logprobs", [None, 0, 2])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        # Unchanged, the logits of tokens 1, 3, 4 and 2 are -0.92, -1.39, -1.61 and -2.30.
        ({"repetition_penalty": 2}, [3, 4, 1, 1]),
        ({"presence_penalty": 0.6}, [1, 3, 1, 1]),
        ({"frequency_penalty": 0.6}, [1, 3, 1, 4]),
        ({"repetition_penalty": 0.5, "divide_only_penalty": True}, [1, 3, 4, 1]),
    ],
)
def test_penalties_on_negative_logits(llm, options, expected, logprobs):
    (result,) = llm.generate([1], temperature=0, max_tokens=4, logprobs=logprobs, **options)
    assert result.token_ids == expected


def test_the_divide_only_penalty_never_counts_the_first_token(llm):
    options = Options(temperature=0, max_tokens=2, repetition_penalty=0.5, divide_only_penalty=True)
    first, later = llm.generate([[3, 0], [0, 3]], options)
    assert (first.token_ids, later.token_ids) == ([1, 3], [1, 4])


def test_logprobs_are_raw_whatever_the_options(llm):
    changes = {"temperature": 0.3, "top_k": 2, "repetition_penalty": 2, "logit_bias": {0: 9}}
    (result,) = llm.generate([1], max_tokens=6, logprobs=9, full_logprobs=True, **changes)
    assert result.logprobs == pytest.approx([LOGITS[i] for i in result.token_ids], abs=1e-5)
    assert result.choices[0].full_logprobs.tolist() == [pytest.approx(LOGITS, abs=1e-5)] * 6
    assert [list(top) for top in result.top_logprobs] == [[1, 3, 4, 2, 0]] * 6


def test_min_tokens_holds_back_the_stop_token(llm):
    (result,) = llm.generate([0], temperature=0, min_tokens=2, stop_token_ids=[1])
    assert (result.token_ids, result.finish_reason) == ([3, 3, 1], "stop")


def test_no_newline_after_colon():
    tokenizer = tokenizer_of(LLAMA3)
    logits = torch.zeros(tokenizer.vocab_size)
    logits[tokenizer.encode("\n")], logits[tokenizer.encode("x")] = 2, 1
    llm, options = table_model(logits, tokenizer), Options(temperature=0, max_tokens=2)
    assert llm.generate("a:", options)[0].text == "\n\n"
    assert llm.generate("a:", options, no_newline_after_colon=True)[0].text == "x\n"


@pytest.mark.parametrize("num_beams", [1, 2])
def test_banning_every_token_is_an_error_that_the_engine_survives(llm, num_beams):
    with pytest.raises(OptionError, match="banned every token"):
        llm.generate([0], logit_bias=dict.fromkeys(range(5), -math.inf), num_beams=num_beams)
    assert llm.generate([0], temperature=0, max_tokens=1)[0].token_ids == [1]
    assert llm.stats.num_used_blocks == 0


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"n": 8}, {"num_beams": 4, "n": 4, "sample_beams": True}]
)
def test_padding_rows_are_never_drawn(tiny, options):
    assert tiny.reference(torch.tensor([[5, 6]])).logits[0, -1].argmax() >= 420
    (result,) = tiny.llm.generate([5, 6], max_tokens=20, logprobs=1000, seed=0, **options)
    assert max(max(choice.token_ids) for choice in result.choices) < 420
    assert sorted(result.top_logprobs[0]) == list(range(420))


def test_the_repetition_penalty_is_that_of_transformers(tiny):
    prompt = [418, 39, 320, 78, 265]
    (expected,) = tiny.reference.generate(
        torch.tensor([prompt]),
        do_sample=False,
        max_new_tokens=50,
        repetition_penalty=1.5,
        suppress_tokens=list(range(420, 448)),
    ).tolist()
    (result,) = tiny.llm.generate(prompt, temperature=0, max_tokens=50, repetition_penalty=1.5)
    assert prompt + result.token_ids == expected
    assert result != tiny.llm.generate(prompt, temperature=0, max_tokens=50)[0]
