"""Whole models in FP8."""

from dataclasses import replace

import pytest
import torch

from megarun import Options
from megarun.errors import CheckpointError
from megarun.ops.reference import ReferenceOps
from megarun.settings import FP8_RECIPES
from support import backends
from support.models import ARCHITECTURES, random_checkpoint, random_prompts, run_on

QUANTIZED = {
    "llama": {"query", "key", "value", "output", "gate", "up", "down"},
    "latent-experts": {"query_down", "query", "latent_down", "output", "gate", "up", "down"},
}


def with_scales(checkpoint, pair=(20.0, 300.0), leave_out=None):
    scales = {name: pair for name in checkpoint.weights if name != leave_out}
    return replace(checkpoint, fp8_scales=lambda: scales)


def logits(checkpoint, prompt, ops=None, **settings):
    ops = ops or ReferenceOps(torch.device("cpu"), torch.float32)
    return run_on(ops, checkpoint, **settings).logits(prompt)


@pytest.mark.parametrize("architecture", QUANTIZED)
def test_only_the_products_inside_blocks_are_quantised(architecture):
    checkpoint = random_checkpoint(ARCHITECTURES[architecture])
    names = [weight.name for weight in checkpoint.config.weights() if weight.is_quantized]
    assert {name.split(".")[-2] for name in names} == QUANTIZED[architecture]
    decoder = run_on(backends.make_ops("cpu"), checkpoint, fp8=True).driver.engine.executor.decoder
    mlp = decoder.stack.residuals[-1].sublayer
    assert (mlp.experts if "experts" in architecture else mlp.mlp).up.packed.weight.itemsize == 1
    assert decoder.embedding.packed.form == decoder.output.packed.form == "12"


@pytest.mark.parametrize("backend", ["cpu", backends.ON_GPU[0]])
@pytest.mark.parametrize("architecture", ["gpt", "latent-experts"])
@pytest.mark.parametrize("recipe", FP8_RECIPES)
def test_logits_are_those_of_the_twins(backend, architecture, recipe):
    checkpoint, (prompt,) = (
        with_scales(random_checkpoint(ARCHITECTURES[architecture])),
        random_prompts(24),
    )
    expected = logits(checkpoint, prompt, fp8=recipe)
    error = logits(checkpoint, prompt, backends.make_ops(backend), fp8=recipe) - expected
    cost_of_fp8 = (logits(checkpoint, prompt) - expected).abs().median()
    assert 0.005 < cost_of_fp8 < 0.2
    # A last bit can tip a value into the next code, and Hopper's FP8 sums have few bits.
    assert error.abs().median() < (0.01 if backend == "cpu" else 1) * cost_of_fp8


@pytest.mark.parametrize("backend", backends.BIT_EXACT)
@pytest.mark.parametrize("architecture", ["windows", "latent-experts"])
@pytest.mark.parametrize("recipe", ["rowwise", "delayed", "mxfp8"])
def test_the_same_bits_alone_and_in_a_chunked_crowd(backend, architecture, recipe):
    checkpoint = with_scales(random_checkpoint(ARCHITECTURES[architecture]))
    prompts, options = random_prompts(1, 150, 33), Options(seed=1, logprobs=2, max_tokens=12)
    alone, crowded = (
        run_on(backends.make_ops(backend), checkpoint, fp8=recipe, **settings)
        for settings in ({"max_batch_size": 1}, {"max_step_tokens": 29})
    )
    assert alone.generate(prompts, options) == crowded.generate(prompts, options)


@pytest.mark.parametrize("backend", [backends.INTERPRETED[0], backends.ON_GPU[0]])
@pytest.mark.parametrize(("recipe", "graph_sizes"), [("rowwise", [4, 8]), ("tensorwise", [3])])
def test_graphs_and_their_padding_change_nothing(backend, recipe, graph_sizes, monkeypatch):
    config = ARCHITECTURES["llama"]
    checkpoint, prompts = (
        random_checkpoint(replace(config, layers=config.layers[:1])),
        random_prompts(2, 3, 1),
    )
    options = Options(temperature=0, logprobs=0, max_tokens=3)
    llm = run_on(backends.make_ops(backend), checkpoint, fp8=recipe)
    with_graphs = llm.generate(prompts, options)
    assert sorted(it.num_tokens for it in llm.driver.engine.executor._fixed_inputs) == graph_sizes
    monkeypatch.setattr("megarun.engine.runner.model_runner.Graphs.sizes", lambda *sizes: None)
    eager = run_on(backends.make_ops(backend), checkpoint, fp8=recipe).generate(prompts, options)
    for actual, expected in zip(with_graphs, eager, strict=True):
        assert actual.logprobs == pytest.approx(expected.logprobs, abs=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda plain: plain, "no trained FP8 scales"),
        (lambda plain: with_scales(plain, (1.0, 1.0)), "no trained FP8 scales"),
        (lambda plain: with_scales(plain, (0.0, 2.0)), "layers.0.attention.query.weight"),
        (lambda plain: with_scales(plain, leave_out="layers.1.mlp.down.weight"), "1.mlp.down"),
    ],
)
def test_delayed_without_scales_is_refused(change, message):
    with pytest.raises(CheckpointError, match=message):
        logits(change(random_checkpoint()), *random_prompts(9), fp8="delayed")


def test_delayed_gives_each_saved_scale_to_its_own_side():
    # Inputs are about 1 and weights about 0.15, so a scale of 700 clips only inputs.
    checkpoint, (prompt,) = random_checkpoint(), random_prompts(9)
    right, swapped = (
        (logits(with_scales(checkpoint, pair), prompt, fp8="delayed") - logits(checkpoint, prompt))
        for pair in ((20.0, 700.0), (700.0, 20.0))
    )
    assert right.abs().mean() < 0.1 < 0.3 < swapped.abs().mean()
