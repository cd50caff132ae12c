"""Adapters side by side, and updates, on every kind of layer and over several ranks."""

from dataclasses import replace
from functools import partial
from unittest import mock

import pytest

from megarun import Options
from megarun.engine import commands
from megarun.engine.runner import builder
from megarun.tensors import in_memory
from support import backends
from support.adapters import open_with_adapters, random_adapter
from support.models import ARCHITECTURES, random_prompts, run_on

NAMES = ("wide", "narrow", "sparse")
ADAPTERS = {"adapters": dict.fromkeys(NAMES, "unread")}


@pytest.fixture(autouse=True)
def restore_reading():
    with mock.patch.object(builder, "read_adapters", builder.read_adapters):
        yield


def merged(checkpoint, name):
    weights = dict(checkpoint.weights)
    for key, (up, down, scale) in random_adapter(checkpoint.config, name).items():
        weights[key] = in_memory(weights[key].read().float() + scale * up @ down)
    return replace(checkpoint, weights=weights)


def answers(llm, prompts, names, **options):
    options = {"max_tokens": 4, "ignore_eos": True, "logprobs": 0, "seed": 1} | options
    results = llm.generate(prompts, [Options(adapter=name, **options) for name in names])
    return [result.logprobs for result in results]


def assert_like_merged(llm, checkpoint, names=NAMES, atol=1e-4, length=37, **options):
    prompts = random_prompts(length) * len(names)
    for name, given in zip(names, answers(llm, prompts, names, **options), strict=True):
        with run_on(backends.make_ops("cpu"), merged(checkpoint, name)) as alone:
            (expected,) = answers(alone, prompts[:1], [None], **options)
        assert given == pytest.approx(expected, abs=atol)


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("backend", backends.BIT_EXACT)
def test_a_crowd_of_adapters_changes_no_bit(name, backend):
    checkpoint, names = open_with_adapters(name), [None, *NAMES, *reversed(NAMES), None]
    # The same prompts, so that one adapter's cache could be mistaken for another's.
    prompts = random_prompts(40, 3) * 4
    with run_on(backends.make_ops(backend), checkpoint, **ADAPTERS) as llm:
        together = answers(llm, prompts, names)
        assert answers(llm, prompts, names) == together
        if backend in ("cpu", "cuda-float32"):
            assert_like_merged(llm, checkpoint)
    for own in dict.fromkeys(names):
        settings = {"adapters": {own: "unread"}} if own else {}
        with run_on(backends.make_ops(backend), checkpoint, **settings) as llm:
            for prompt, its, expected in zip(prompts, names, together, strict=True):
                assert its != own or answers(llm, [prompt], [own]) == [expected]


@pytest.mark.parametrize("backend", backends.INTERPRETED[:1])
def test_the_gpus_kernels(backend):
    checkpoint = open_with_adapters("latent-experts")
    with run_on(backends.make_ops(backend), checkpoint, **ADAPTERS) as llm:
        assert_like_merged(llm, checkpoint, NAMES[:2], length=3, max_tokens=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("gpt", {"tp": 2, "cp": 2}),
        ("latent-experts", {"tp": 2, "pp": 2}),
        ("latent-experts", {"ep": 3}),
    ],
)
def test_layouts(name, layout, ranks):
    opener = partial(open_with_adapters, name)
    with ranks.load(opener, **layout, **ADAPTERS) as llm:
        checkpoint, prompts = llm.checkpoint, random_prompts(40)
        expected = answers(llm, prompts, ["wide"])
        assert_like_merged(llm, checkpoint)
        for weights in (merged(checkpoint, "narrow").weights, checkpoint.weights):
            llm.driver.control(commands.BeginUpdate(salt=bytes([weights is checkpoint.weights])))
            llm.driver.control(commands.TakeTensors(commands.Tensors(weights)))
            is_restored = weights is checkpoint.weights
            assert (answers(llm, prompts, ["wide"]) == expected) == is_restored
