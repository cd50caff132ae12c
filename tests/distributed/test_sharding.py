"""Every kind of layer in layouts of up to four ranks, with random weights."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from megarun import Options
from megarun.distributed.layout import Layout
from megarun.errors import OptionError
from megarun.model.sharding import check_layout
from megarun.ops.reference import ReferenceOps
from support import backends
from support.models import (
    ARCHITECTURES,
    ATTENTION,
    EXPERTS,
    FRONTIER,
    LLAMA,
    MLP,
    random_checkpoint,
    random_prompts,
    run_on,
)

pytestmark = pytest.mark.slow

FOUR_HEADS = replace(ATTENTION, num_heads=4)
EIGHT_EXPERTS = replace(
    EXPERTS, num_experts=8, mlp_bias=True, routing=replace(EXPERTS.routing, top_k=3, num_groups=4)
)
MODELS = (
    ARCHITECTURES
    | FRONTIER
    | {
        "five-layers": replace(LLAMA, layers=LLAMA.layers[:1] * 5, tied_output=True),
        "one-head": replace(
            LLAMA, layers=((replace(ATTENTION, num_heads=1, num_kv_heads=1), MLP),)
        ),
        "eight-heads": replace(
            LLAMA, layers=((replace(ATTENTION, num_heads=8), replace(MLP, mlp_size=70)),) * 2
        ),
        "biased-experts": replace(
            LLAMA, layers=((FOUR_HEADS, replace(MLP, mlp_bias=True)), (FOUR_HEADS, EIGHT_EXPERTS))
        ),
    }
)
CASES = [
    *((name, {"tp": 2, "cp": 1 if name == "hybrid" else 2}) for name in ARCHITECTURES),
    *((name, {"pp": 2}) for name in ARCHITECTURES),
    *((name, {"tp": 2, "ep": 2 if name == "gated-residual" else 1}) for name in FRONTIER),
    *((name, {"ep": 2}) for name in FRONTIER),
    *(("compressed", {"pp": 2}), ("n-grams", {"pp": 2}), ("gated-residual", {"pp": 2})),
    *(("sparse", {"pp": 2}), ("beside", {"pp": 2}), ("shared-cache", {"cp": 2})),
    ("gpt", {"tp": 3}),
    ("windows", {"cp": 3}),
    ("eight-heads", {"tp": 4}),
    ("five-layers", {"pp": 3}),
    ("five-layers", {"pp": 2, "cp": 2}),
    ("latent-experts", {"ep": 3}),
    ("latent-experts", {"ep": 2, "pp": 2}),
    ("biased-experts", {"tp": 2, "ep": 4}),
    ("biased-experts", {"tp": 4, "ep": 2}),
    ("biased-experts", {"ep": 2, "cp": 2}),
]
CASES_FOR_TRITON = [
    ("biased-experts", {"tp": 2, "ep": 2}),
    ("llama", {"pp": 2}),
    ("one-head", {"cp": 2}),
]
REPORTED = {"logprobs": 3, "prompt_logprobs": 2, "max_tokens": 8}
OPTIONS = [
    Options(temperature=0, **REPORTED),
    Options(seed=1, top_k=20, repetition_penalty=1.3, **REPORTED),
    Options(seed=2, top_p=0.9, n=3, **REPORTED),
    Options(num_beams=3, n=2, **REPORTED),
    Options(seed=4, max_tokens=8),
]


def opener(name):
    return partial(random_checkpoint, MODELS[name])


def on_the_twins(name):
    return run_on(ReferenceOps(torch.device("cpu"), torch.float32), opener(name)())


def tokens(results):
    return [[choice.token_ids for choice in result.choices] for result in results]


@pytest.mark.parametrize(("name", "layout"), CASES, ids=str)
def test_equals_one_process(ranks, name, layout):
    prompts, whole = random_prompts(1, 130, 60, 30, 7), on_the_twins(name)
    with ranks.load(opener(name), **layout) as llm:
        logits, results = llm.logits(prompts[1]), llm.generate(prompts, OPTIONS)
    torch.testing.assert_close(logits, whole.logits(prompts[1]), atol=1e-4, rtol=0)
    assert tokens(results) == tokens(whole.generate(prompts, OPTIONS))


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("llama", {"tp": 2}),
        ("eight-heads", {"tp": 4}),
        ("five-layers", {"pp": 2}),
        ("latent-experts", {"ep": 2}),
        ("latent-experts", {"cp": 2}),
        ("windows", {"cp": 3}),
        ("gates", {"tp": 2}),
        ("gpt", {"tp": 2, "pp": 2}),
        ("biased-experts", {"tp": 2, "ep": 4}),
    ],
    ids=str,
)
def test_bits_do_not_depend_on_the_batch(ranks, name, layout):
    prompts, load = random_prompts(1, 120, 60, 30, 62), partial(ranks.load, opener(name), **layout)
    with load(prefix_cache=False) as llm:
        alone = [llm.generate(*each)[0] for each in zip(prompts, OPTIONS, strict=True)]
    with load() as llm:
        assert llm.generate(prompts, OPTIONS) == alone
        again = llm.generate(prompts, [each.replace(prompt_logprobs=None) for each in OPTIONS])
        assert [result.choices for result in again] == [result.choices for result in alone]
        assert llm.stats.num_cache_hit_tokens >= 64
    with load(cache_tokens=192, max_step_tokens=29) as llm:
        assert llm.generate(prompts, OPTIONS) == alone
        assert llm.stats.num_preemptions > 0
        assert llm.stats.num_used_blocks == 0


def test_a_large_sum_has_the_bits_of_small_ones(ranks):
    wide = partial(random_checkpoint, replace(ARCHITECTURES["gpt"], hidden_size=385))
    (prompt,) = random_prompts(401)
    with ranks.load(wide, tp=3) as llm:
        at_once = llm.logits(prompt)
    with ranks.load(wide, tp=3, max_step_tokens=100) as llm:
        assert torch.equal(llm.logits(prompt), at_once)


def test_the_best_token_may_be_in_any_slice_of_the_vocabulary(ranks):
    wanted = [0, 49, 50, 100]
    options = [Options(temperature=0, max_tokens=2, logit_bias={i: 100}) for i in wanted]
    with ranks.load(opener("llama"), tp=2) as llm:
        results = llm.generate([[1]] * len(wanted), options)
    assert [result.token_ids for result in results] == [[i, i] for i in wanted]


def test_every_stage_has_a_step_to_work_on(ranks):
    with ranks.load(opener("five-layers"), pp=3) as llm:
        loop, depths = llm.driver.engine, []
        launch = loop.executor.launch
        loop.executor.launch = lambda plan: depths.append(len(loop._in_flight) + 1) or launch(plan)
        llm.generate(random_prompts(*[4] * 6), max_tokens=10)
    assert depths == [1, 2] + [3] * 28


@pytest.mark.parametrize("fp8", ["rowwise", "tensorwise"])
def test_fp8_stays_close(ranks, fp8):
    (prompt,) = random_prompts(40)
    with ranks.load(opener("biased-experts"), tp=2, ep=2, fp8=fp8) as llm:
        errors = (llm.logits(prompt) - on_the_twins("biased-experts").logits(prompt)).abs()
    assert 1e-3 < errors.median() < 0.15


@pytest.mark.parametrize("backend", backends.INTERPRETED[:1])
@pytest.mark.parametrize(("name", "layout"), CASES_FOR_TRITON, ids=str)
def test_on_the_gpu_path(ranks, backend, name, layout):
    """Triton's kernels, padded buffers and tokens in flight, with Gloo in place of NCCL."""
    prompts = random_prompts(32 if "cp" in layout else 2)
    options = Options(temperature=0, max_tokens=2)
    with ranks.load(opener(name), backend, **layout) as llm:
        results = llm.generate(prompts, options)
    assert results == on_the_twins(name).generate(prompts, options)


# Mostly matrices, in sizes that need no padding.
WIDE_HEADS = replace(ATTENTION, num_heads=8, num_kv_heads=4, head_size=32)
WIDE_EXPERTS = replace(EIGHT_EXPERTS, size=512, shared_size=0, shared_gate=False, mlp_bias=False)
DENSE = replace(
    LLAMA, layers=((WIDE_HEADS, replace(MLP, mlp_size=1024)),) * 4, vocab_size=512, hidden_size=256
)
SPARSE = replace(DENSE, layers=((WIDE_HEADS, WIDE_EXPERTS),) * 2)
DENSE_WEIGHTS = 2 * 512 * 256 + 4 * (256 * (256 + 128 + 128 + 256) + 3 * 256 * 1024)
EXPERT_WEIGHTS, OTHER_WEIGHTS = 2 * 8 * 3 * 256 * 512, 2 * 512 * 256 + 2 * 256 * 768
ROUTER_WEIGHTS = 2 * 8 * 256  # on every rank


@pytest.mark.parametrize(
    ("config", "layout", "num_weights"),
    [
        (DENSE, {"tp": 1}, DENSE_WEIGHTS),
        (DENSE, {"tp": 2}, DENSE_WEIGHTS / 2),
        (DENSE, {"tp": 4}, DENSE_WEIGHTS / 4),
        (DENSE, {"pp": 2}, DENSE_WEIGHTS / 2),
        (DENSE, {"cp": 2}, DENSE_WEIGHTS),
        (DENSE, {"tp": 2, "pp": 2}, DENSE_WEIGHTS / 4),
        (SPARSE, {"ep": 4}, EXPERT_WEIGHTS / 4 + OTHER_WEIGHTS + ROUTER_WEIGHTS),
        (SPARSE, {"tp": 4, "ep": 2}, (EXPERT_WEIGHTS + OTHER_WEIGHTS) / 4 + ROUTER_WEIGHTS),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_each_rank_reads_and_holds_only_its_share(ranks, config, layout, num_weights):
    with ranks.load(partial(random_checkpoint, config), **layout):
        pass
    for num_read, num_held in ranks.usage:
        # Packing looks at a few rows of each matrix first, and then keeps 12 bits and rare values.
        assert 2 * num_weights <= num_read < 2.08 * num_weights
        assert 1.5 * num_weights <= num_held < 1.58 * num_weights


def test_each_context_rank_holds_its_share_of_the_cache(ranks):
    def cache_bytes(cp):
        with ranks.load(opener("llama"), cp=cp, cache_tokens=1024) as llm:
            executor = llm.driver.engine.executor
            layers = getattr(executor, "_runner", executor).cache.layers
            return layers["layers.0.attention."].keys.nbytes

    assert (
        cache_bytes(1)
        == 2 * cache_bytes(2)
        == 1024 * ATTENTION.num_kv_heads * ATTENTION.head_size * 4
    )


@pytest.mark.parametrize(
    ("layout", "reason"), [({"pp": 3}, "shares an earlier layer's keys"), ({"cp": 2}, "sparse")]
)
def test_sparse_attention_refuses_what_would_part_it_from_its_keys(layout, reason):
    with pytest.raises(OptionError, match=reason):
        check_layout(FRONTIER["sparse"], Layout(**layout))


def test_experts_whose_outputs_are_normed_stay_whole():
    with pytest.raises(OptionError, match="cut through experts.*would work are 2, 6"):
        check_layout(FRONTIER["gated-residual"], Layout(tp=2))
