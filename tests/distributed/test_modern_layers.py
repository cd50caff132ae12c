"""Saves of newer and older architectures in several layouts, against their writers."""

from functools import partial

import pytest
import torch

from megarun import OptionError
from megarun.distributed.layout import Layout
from megarun.model.sharding import check_layout
from support.backends import make_ops
from support.fixtures import Fixture
from support.models import (
    FRONTIER,
    HYBRID,
    LONG_ROPE,
    NORM_ORDERS,
    random_checkpoint,
    random_prompts,
    run_on,
)
from support.ranks import open_fixture

CASES = [
    ("bridge-gptoss-ep2", {"tp": 2, "ep": 2}),
    ("bridge-gptoss-ep2", {"cp": 2}),
    ("bridge-olmoe", {"tp": 2}),
    ("bridge-minimax-tp2", {"tp": 4}),
    ("megatron-llama4-dist-tp2", {"ep": 2, "pp": 2}),
    ("nemo1-alibi-postln-tp2", {"tp": 2, "pp": 2}),
    ("nemo1-normformer-tp2", {"tp": 2, "cp": 2}),
    ("nemo1-falcon7b", {"tp": 2, "pp": 2}),
    ("bridge-nemotronh-latent-tp2", {"tp": 2, "ep": 2}),
    ("megatron-mamba2-torch-tp2pp2", {"pp": 4}),
    ("megatron-mamba2-torch-tp2pp2", {"tp": 4}),
    ("bridge-qwen35moe-tp2", {"tp": 2, "pp": 2}),
    ("megatron-hybrid-mtp-torch-tp2", {"tp": 2, "pp": 2}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "layout"), CASES, ids=str)
def test_logits_and_tokens(ranks, name, layout):
    fixture = Fixture(f"modern/{name}")
    expected, greedy = fixture.expected, fixture.expected["greedy"]
    prefix = "long_" if "long_logits" in expected else ""
    with ranks.load(partial(open_fixture, fixture.name), **layout) as llm:
        logits = llm.logits(expected[f"{prefix}input_ids"][0])
        prompts = expected["input_ids"][:, :8]
        results = llm.generate(prompts, temperature=0, max_tokens=greedy.shape[1], ignore_eos=True)
    theirs = expected[f"{prefix}logits"][0, :, : logits.shape[1]]
    torch.testing.assert_close(logits[-len(theirs) :], theirs, atol=2e-4, rtol=0)
    assert [result.token_ids for result in results] == greedy.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("name", NORM_ORDERS)
def test_a_pipeline_keeps_the_order_of_the_norms(ranks, name):
    opener, (prompt,) = partial(random_checkpoint, NORM_ORDERS[name]), random_prompts(40)
    with ranks.load(opener, pp=2) as llm:
        assert torch.equal(llm.logits(prompt), run_on(make_ops("cpu"), opener()).logits(prompt))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["compressed", "n-grams", "gated-residual", "longrope"])
def test_every_stage_has_the_token_ids_and_rotations(ranks, name):
    opener = partial(random_checkpoint, (FRONTIER | {"longrope": LONG_ROPE})[name])
    prompts = random_prompts(45, 30, 140)
    options = {"seed": 1, "n": 2, "max_tokens": 30, "logprobs": 0, "prompt_logprobs": 0}
    expected = run_on(make_ops("cpu"), opener()).generate(prompts, **options)
    with ranks.load(opener, pp=2) as llm:
        assert llm.generate(prompts, **options) == expected


@pytest.mark.parametrize(
    ("config", "layout", "named"),
    [
        (HYBRID, Layout(cp=2), "cp=2 .* recurrent"),
        (HYBRID, Layout(tp=6), "tp=6 .* 2 groups of the recurrent"),
        (NORM_ORDERS["normformer"], Layout(tp=6), "tp=6 .* 2 norms"),
    ],
)
def test_an_impossible_layout_is_refused_by_name(config, layout, named):
    with pytest.raises(OptionError, match=named):
        check_layout(config, layout)
