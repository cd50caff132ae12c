"""A request's tokens and log-probs have the same bits, whatever else the engine is doing."""

from unittest import mock

import pytest

from megarun import Options
from megarun.engine.runner import inputs
from support import backends
from support.models import (
    ARCHITECTURES,
    FRONTIER,
    LONG_ROPE,
    random_checkpoint,
    random_prompts,
    run_on,
)

MODELS = ARCHITECTURES | FRONTIER
REPORTED = {"logprobs": 3, "prompt_logprobs": 2, "max_tokens": 40}
OPTIONS = [
    Options(temperature=0, **REPORTED),
    Options(seed=1, top_k=20, **REPORTED),
    Options(seed=2, top_p=0.9, temperature=1.3, n=3, **REPORTED),
    Options(seed=3, repetition_penalty=1.3, **REPORTED),
    Options(num_beams=3, n=2, **REPORTED),
    Options(seed=4, max_tokens=40),
]


@pytest.fixture(params=backends.BIT_EXACT)
def backend(request):
    return request.param


@pytest.fixture(
    params=[pytest.param(a, marks=() if a == "llama" else pytest.mark.slow) for a in MODELS]
)
def start(request, backend):
    checkpoint = random_checkpoint(MODELS[request.param])
    return lambda **settings: run_on(backends.make_ops(backend), checkpoint, **settings)


@pytest.fixture
def prompts():
    return random_prompts(1, 150, 33, 64, 7, 90)


@pytest.fixture
def alone(start, prompts):
    llm = start(prefix_cache=False)
    return [llm.generate(p, o)[0] for p, o in zip(prompts, OPTIONS, strict=True)]


def test_in_a_batch(start, prompts, alone):
    assert start().generate(prompts, OPTIONS) == alone


@pytest.mark.parametrize("max_step_tokens", [1, 13, 64])
def test_in_chunks(start, prompts, alone, max_step_tokens):
    assert start(max_step_tokens=max_step_tokens).generate(prompts, OPTIONS) == alone


def test_when_preempted(start, prompts, alone):
    llm = start(cache_tokens=256)
    assert llm.generate(prompts, OPTIONS) == alone
    assert llm.stats.num_preemptions > 0
    assert llm.stats.num_used_blocks == 0


@pytest.mark.parametrize("cache_tokens", [4096, 512])
def test_in_a_steady_batch(start, cache_tokens):
    prompts = random_prompts(*range(1, 49, 4))
    plain = [{"temperature": 0}, {"top_k": 20}, {"top_p": 0.9, "min_p": 0.01}, {"logprobs": 1}]
    options = [Options(seed=i, max_tokens=70 - i, **plain[i % 4]) for i in range(len(prompts))]
    llm = start(speculate="off", cache_tokens=cache_tokens)
    alone = [llm.generate(p, o)[0] for p, o in zip(prompts, options, strict=True)]
    with mock.patch.object(inputs, "_pack_decodes", wraps=inputs._pack_decodes) as steady:
        assert llm.generate(prompts, options) == alone
    assert steady.called


def test_with_drafts(start):
    prompts = [prompt * 12 for prompt in random_prompts(3, 5, 10)]
    # Three tokens soon repeat, so drafts are made, and some are wrong.
    options = Options(seed=1, max_tokens=70, allowed_token_ids=[3, 4, 5], logprobs=1)
    llm = start(speculate="ngram")
    assert llm.generate(prompts, options) == start(speculate="off").generate(prompts, options)
    assert 0 < llm.stats.num_accepted_tokens < llm.stats.num_drafted_tokens


def test_from_the_prefix_cache(start, prompts, alone):
    llm = start()
    llm.generate(prompts, max_tokens=1)
    again = llm.generate(prompts, [options.replace(prompt_logprobs=None) for options in OPTIONS])
    assert [result.choices for result in again] == [result.choices for result in alone]
    assert llm.stats.num_cache_hit_tokens >= 128 + 64


def test_decoded_equals_scored_afterwards(start, alone):
    llm = start()
    for result in alone[:5]:
        (score,) = llm.score(result.prompt_token_ids + result.token_ids)
        assert score.logprobs == result.prompt_logprobs + result.logprobs


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{}, {"max_step_tokens": 13}, {"cache_tokens": 256}, {"speculate": "ngram"}]
)
def test_longrope_gives_each_token_the_logits_of_its_own_length(backend, settings):
    """Four of the answers pass the original length of 50, which changes every earlier key."""
    checkpoint, prompts = random_checkpoint(LONG_ROPE), random_prompts(1, 150, 33, 45, 20, 49)
    prompts[5] = prompts[5][:7] * 7
    plain = run_on(backends.make_ops(backend), checkpoint, prefix_cache=False, speculate="off")
    alone = [plain.generate(p, o)[0] for p, o in zip(prompts, OPTIONS, strict=True)]
    llm = run_on(backends.make_ops(backend), checkpoint, **settings)
    for _ in "cold", "from the prefix cache":
        assert llm.generate(prompts, OPTIONS) == alone

    result = llm.generate(prompts[3], temperature=0, max_tokens=10, ignore_eos=True, logprobs=0)[0]
    for count, (token, logprob) in enumerate(zip(result.token_ids, result.logprobs, strict=True)):
        logits = plain.logits(prompts[3] + result.token_ids[:count])[-1]
        assert logprob == pytest.approx(logits.log_softmax(0)[token].item(), abs=1e-5)
