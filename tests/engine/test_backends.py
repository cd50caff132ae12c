"""Whole models on the tuned kernels, against the same models in plain PyTorch."""

import pytest
import torch

from megarun import Options
from megarun.ops.reference import ReferenceOps
from support import backends
from support.models import ARCHITECTURES, random_checkpoint, random_prompts, run_on

TOLERANCES = {torch.float32: 1e-4, torch.float16: 3e-2, torch.bfloat16: 0.3}


def on_the_reference(checkpoint):
    return run_on(ReferenceOps(torch.device("cpu"), torch.float32), checkpoint)


@pytest.mark.parametrize("backend", backends.ALL)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_logits(backend, architecture):
    checkpoint, ops = random_checkpoint(ARCHITECTURES[architecture]), backends.make_ops(backend)
    (prompt,) = random_prompts(4 if backend.startswith("interpreter") else 300)
    error = (
        run_on(ops, checkpoint).logits(prompt) - on_the_reference(checkpoint).logits(prompt)
    ).abs()
    # Rounding can flip a token's choice of experts, so in half precision a few rows may differ.
    share = 1.0 if ops.dtype == torch.float32 else 0.8
    assert error.amax(dim=1).quantile(share) < TOLERANCES[ops.dtype]


@pytest.mark.parametrize("backend", [backends.INTERPRETED[0], backends.ON_GPU[0]])
def test_two_steps_in_flight_on_padded_buffers(backend):
    checkpoint, prompts = random_checkpoint(), random_prompts(2, 3, 1)
    options = [
        Options(temperature=0, max_tokens=5),
        Options(seed=1, top_k=10, max_tokens=3),
        Options(seed=2, max_tokens=4),
    ]
    llm = run_on(backends.make_ops(backend), checkpoint)
    runner, plans = llm.driver.engine.executor, []
    launch = runner.launch
    runner.launch = lambda plan: plans.append(plan) or launch(plan)

    assert llm.generate(prompts, options) == on_the_reference(checkpoint).generate(prompts, options)
    assert all(chunk.token_ids[-1] < 0 for plan in plans[1:] for chunk in plan.chunks)
    assert [plan.num_tokens for plan in plans] == [6, 3, 3, 2, 1]
    assert sorted(sizes.num_tokens for sizes in runner._fixed_inputs) == [1, 2, 4, 8]
