"""The GPU path on PyTorch's meta device, for faults that Triton's interpreter cannot show.

Meta tensors have no values, so whatever would make the host wait for a GPU raises an error. And
they are not CPU tensors, so one that was left on the host stands out.
"""

import inspect
from dataclasses import replace

import pytest
import torch
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megarun import OptionError, Options
from megarun.checkpoint.loader import open_checkpoint
from megarun.engine.runner.model_runner import Graphs
from megarun.ops.cuda.backend import CudaOps
from megarun.ops.types import Routing
from megarun.tensors import in_memory
from support.fixtures import Fixture
from support.models import (
    ARCHITECTURES,
    ATTENTION,
    EXPERTS,
    LLAMA,
    random_checkpoint,
    random_prompts,
    run_on,
)

pytestmark = pytest.mark.slow


class DryOps(CudaOps):
    def __init__(self):
        super().__init__(torch.device("meta"), torch.bfloat16)
        self.variants = set()  # what Triton would compile apart, besides tiles

    def launch(self, kernel, grid, *args, **options):
        variant = [kernel.fn.__name__]
        parameters = inspect.signature(kernel.fn).parameters.values()
        for parameter, value in zip(parameters, args, strict=False):
            if isinstance(value, torch.Tensor):
                assert value.is_meta, parameter
                assert value.is_contiguous() or parameter.name == "basis", parameter
                assert value.storage_offset() * value.itemsize % 16 == 0, parameter
                variant.append(value.dtype)
            elif parameter.annotation is tl.constexpr or value is None:
                variant.append(value)
        self.variants.add(tuple(variant))


class WithoutHostMemory(TorchDispatchMode):
    """A graph would go on using whatever was at that address when it was recorded."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for value in tree_leaves([args, kwargs, result]):
            assert not isinstance(value, torch.Tensor) or value.is_meta, function
        return result


@pytest.fixture(autouse=True)
def stand_in_for_the_card(monkeypatch):
    def download(values):
        assert values.is_meta
        return torch.zeros_like(values, device="cpu")

    def record(graphs, key, work):
        with WithoutHostMemory():
            return work()

    monkeypatch.setattr("megarun.engine.runner.model_runner.download", download)
    monkeypatch.setattr("megarun.engine.runner.sampler.download", download)
    monkeypatch.setattr(Graphs, "run", record)


def start(architecture, fp8=None):
    config, ops = ARCHITECTURES[architecture], DryOps()
    checkpoint = random_checkpoint(replace(config, layers=config.layers[-1:]))
    scales = dict.fromkeys(checkpoint.weights, (2.0, 2.0))
    return run_on(ops, replace(checkpoint, fp8_scales=lambda: scales), fp8=fp8), ops


@pytest.mark.parametrize(
    ("architecture", "fp8"),
    [
        *((name, None) for name in ARCHITECTURES),
        *(("latent-experts", recipe) for recipe in ("rowwise", "tensorwise", "delayed", "mxfp8")),
    ],
)
def test_no_batch_size_compiles_a_kernel_anew(architecture, fp8):
    llm, ops = start(architecture, fp8)
    llm.generate([0, 1], max_tokens=2)  # a lone token needs no sorting by expert
    at_first = set(ops.variants)
    llm.generate(random_prompts(3, 300, 300), max_tokens=2)
    llm.generate(random_prompts(*[1] * 37), max_tokens=1)
    assert ops.variants == at_first


def test_no_option_makes_the_host_wait():
    llm, _ = start("llama")
    options = [
        Options(logprobs=2, prompt_logprobs=1, top_p=0.5, n=2),
        Options(repetition_penalty=1.2, logit_bias={3: 1.0}),
        Options(num_beams=2),
    ]
    results = llm.generate(random_prompts(5, 70, 2), options, max_tokens=3)
    assert [len(result.token_ids) for result in results] == [3, 3, 3]
    assert llm.logits([1, 2]).shape == (2, llm.vocab_size)


def test_nor_do_guesses_masks_and_routes():
    checkpoint = open_checkpoint(Fixture("modern/megatron-deepseek-mtp-dist-pp2").path)
    llm = run_on(DryOps(), checkpoint, speculate="mtp")
    options = [
        Options(expert_routes=True, sampled_logprobs=True),
        Options(allowed_token_ids=[0, 1]),
    ]
    results = llm.generate([[1, 2], [3] * 40], options, max_tokens=6, ignore_eos=True)
    assert [len(result.token_ids) for result in results] == [6, 6]
    assert llm.stats.num_accepted_tokens > 0  # since every download is of zeros


@pytest.mark.parametrize(("value", "gigabytes"), [(1.5, "68.8"), (1.3, "233.6")])
def test_experts_in_mxfp4_are_counted_as_they_will_be_kept(value, gigabytes, monkeypatch):
    """gpt-oss-120b has 114.66e9 weights in its experts, at 4.5 bits or 16, and 2.13e9 others."""
    attention = replace(ATTENTION, num_heads=64, num_kv_heads=8, head_size=64)
    experts = replace(EXPERTS, num_experts=128, size=2880, routing=Routing(4))
    layer = attention, replace(experts, shared_size=0, shared_gate=False)
    config = replace(LLAMA, layers=(layer,) * 36, hidden_size=2880, vocab_size=201088)
    one = torch.tensor(value, dtype=torch.bfloat16)
    weights = {weight.name: in_memory(one.expand(weight.shape)) for weight in config.weights()}
    monkeypatch.setattr("megarun.engine.runner.builder.free_bytes", lambda device: 0)
    with pytest.raises(OptionError, match=f"the weights need {gigabytes} GB"):
        run_on(DryOps(), replace(random_checkpoint(), config=config, weights=weights))
