"""What a trainer needs back: sampled log-probs, expert routes, and whose fault a failure is."""

import math
from dataclasses import replace

import pytest
import torch

from megarun import OptionError, Options
from megarun.errors import DivergedError
from megarun.model.decoder import Decoder
from megarun.model.weights import Weights
from megarun.tensors import in_memory
from support.backends import make_ops
from support.forward import whole_pass
from support.models import ARCHITECTURES, random_checkpoint, random_prompts, run_on
from support.scripted import table_model


@pytest.mark.parametrize(
    ("options", "chances"),
    [
        ({"temperature": 0.5, "top_k": 2}, {3: 16 / 25, 2: 9 / 25}),
        ({"logit_bias": {3: -math.inf, 0: math.log(5)}}, {0: 0.5, 2: 0.3, 1: 0.2}),
        ({"temperature": 0}, {3: 1.0}),
    ],
)
def test_sampled_logprobs_are_of_what_was_drawn_from(options, chances):
    llm = table_model(torch.tensor([1.0, 2, 3, 4]).log())
    sampled = Options(sampled_logprobs=True, logprobs=4, max_tokens=6, **options)
    own, raw = llm.generate([[0], [0]], [sampled, sampled.replace(sampled_logprobs=False)])
    expected = {token_id: math.log(chance) for token_id, chance in chances.items()}
    assert own.logprobs == pytest.approx([expected[t] for t in own.token_ids], abs=1e-4)
    assert own.choices[0].top_logprobs[0] == pytest.approx(expected, abs=1e-4)
    assert raw.logprobs == pytest.approx([math.log((t + 1) / 10) for t in raw.token_ids], abs=1e-4)


def routes_of_a_whole_pass(checkpoint, token_ids):
    ops, routes = make_ops("cpu"), []
    decoder = Decoder(checkpoint.config, Weights(checkpoint.config, checkpoint.weights, ops, None))
    decoder(torch.tensor(token_ids).int(), whole_pass(ops, decoder.stack, len(token_ids), routes))
    return torch.stack(routes, dim=1).tolist()


@pytest.mark.slow
def test_expert_routes_cover_prompt_and_answer_however_they_were_computed():
    config = ARCHITECTURES["latent-experts"]
    checkpoint = random_checkpoint(replace(config, layers=config.layers * 2))
    llm = run_on(
        make_ops("cpu"), checkpoint, cache_tokens=192, max_step_tokens=30, speculate="ngram"
    )
    prompts = random_prompts(70, 40, 33)
    llm.generate(prompts, max_tokens=1)
    options = [Options(n=3), Options(num_beams=2, n=2), Options(logit_bias={4: 100})]
    results = llm.generate(prompts, options, max_tokens=40, expert_routes=True)
    assert llm.stats.num_preemptions > 0
    assert llm.stats.num_accepted_tokens > 0
    for prompt, result in zip(prompts, results, strict=True):
        for choice in result.choices:
            assert choice.expert_routes == routes_of_a_whole_pass(
                checkpoint, prompt + choice.token_ids[:-1]
            )


def test_logits_that_are_not_finite_are_the_models_fault():
    checkpoint = random_checkpoint()
    broken = {"final_norm.weight": in_memory(torch.full((48,), math.nan))}
    llm = run_on(make_ops("cpu"), replace(checkpoint, weights={**checkpoint.weights, **broken}))
    with pytest.raises(DivergedError, match="not finite"):
        llm.score([1, 2, 3])
    for options in ({}, {"logit_bias": {1: -math.inf}}, {"num_beams": 2}):
        with pytest.raises(DivergedError, match="not finite"):
            llm.generate([1, 2, 3], **options)
    assert math.isnan(llm.logits([1, 2])[0, 0])


def test_banning_every_token_is_the_requests_fault():
    with pytest.raises(OptionError, match="banned every token"):
        table_model([0.0, 0.0]).generate([0], logit_bias={0: -math.inf, 1: -math.inf})
