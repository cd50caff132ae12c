"""`arithmetic="int8"`: against integers multiplied in PyTorch, and against itself."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch.nn import functional

from megarun import Options
from megarun.engine.runner.devices import choose_ops
from megarun.errors import OptionError
from megarun.ops import formats
from megarun.ops.types import Epilogue
from megarun.settings import Settings
from megarun.tensors import in_memory
from support.models import ARCHITECTURES, random_checkpoint, random_prompts, run_on


def byte_ops(num_threads=2):
    settings = Settings(device="cpu", quantize="int8", arithmetic="int8")
    with mock.patch("torch.get_num_threads", return_value=num_threads):
        return choose_ops(settings, torch.bfloat16)


def pack(ops, weights, dtype):
    return ops.pack([*map(in_memory, weights)], [], Epilogue(), dtype)


def in_int8(x):
    blocks = functional.pad(x, (0, -x.shape[1] % 32)).view(len(x), -1, 32)
    scales = blocks.abs().amax(2, keepdim=True) / torch.tensor([127.0])
    codes = (blocks / scales).nan_to_num(0).round()
    return (codes.double() * scales).flatten(1)[:, : x.shape[1]]


@pytest.mark.parametrize("shape", [(98, 704), (20, 42), (16, 8)])
@pytest.mark.parametrize("dtype", [torch.int8, torch.int4])
def test_products_are_those_of_the_rounded_inputs(dtype, shape):
    ops, weights, x = byte_ops(), torch.randn(2, *shape), torch.randn(200, shape[1])
    weights[:, 0], weights[:, 1] = 1, -1
    x[0], x[1], x[2], x[3, 5] = 0, 1, -1, 500  # the largest sums, and an outlier
    values = [formats.rounded(each, formats.BITS[dtype]) for each in weights]
    packed = pack(ops, weights, dtype)
    result = ops.linear(x, packed, torch.tensor([0, 193, 200]).int())
    parts = zip(in_int8(x).split(193), values, strict=True)
    expected = torch.cat([rows @ weight.double().T for rows, weight in parts])
    torch.testing.assert_close(result, expected.float(), atol=2e-4, rtol=1e-5)
    assert torch.equal(ops.embed(torch.arange(shape[0]).int(), packed), values[0])


@pytest.mark.parametrize("dtype", [torch.int8, torch.int4])
def test_a_row_depends_on_no_other(dtype):
    ops, x = byte_ops(), torch.randn(211, 200) * 10.0 ** torch.randint(-42, 30, (211, 1))
    x[5, 7], x[9, 199] = torch.nan, torch.inf
    packed = pack(ops, torch.randn(1, 70, 200), dtype)
    together = ops.linear(x, packed)
    assert together.isfinite().all(1).logical_not().nonzero().flatten().tolist() == [5, 9]
    for size in 1, 2, 3, 4, 5, 17:
        apart = torch.cat([ops.linear(rows, packed) for rows in x.split(size)])
        torch.testing.assert_close(apart, together, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(("name", "quantize"), [("llama", "int8"), ("latent-experts", "int4")])
def test_answers_keep_their_bits_whatever_the_batch_chunks_and_threads(name, quantize):
    checkpoint, prompts = random_checkpoint(ARCHITECTURES[name]), random_prompts(1, 150, 33, 7)
    options = Options(seed=1, max_tokens=20, logprobs=2, prompt_logprobs=1)

    def start(ops, **settings):
        return run_on(ops, checkpoint, quantize=quantize, prefix_cache=False, **settings)

    llm = start(byte_ops(1))
    alone = [llm.generate(prompt, options)[0] for prompt in prompts]
    assert start(byte_ops(3)).generate(prompts, [options] * 4) == alone
    assert start(byte_ops(), max_step_tokens=13).generate(prompts, [options] * 4) == alone
    wide = byte_ops()
    wide.multiplies_bytes = False
    expected = start(wide).generate(prompts[1], options)[0].prompt_logprobs[1:]
    gaps = torch.tensor(alone[1].prompt_logprobs[1:]) - torch.tensor(expected)
    assert 0 < gaps.abs().median() < 0.05  # not the largest: a token may go to another expert


def test_it_is_refused_without_integer_weights_and_on_a_gpu():
    with pytest.raises(OptionError, match="arithmetic='int8' needs quantize"):
        Settings(arithmetic="int8")
    with pytest.raises(OptionError, match="arithmetic='int8' is for a CPU"):
        choose_ops(Settings(device="cuda", quantize="int4", arithmetic="int8"), torch.bfloat16)


MULTIPLY = """
import hashlib, torch
from megarun.ops.cpu.backend import CpuOps
from megarun.ops.types import Epilogue
from megarun.tensors import in_memory
torch.manual_seed(0)
ops, weight, x = CpuOps(1), torch.randn(70, 200), torch.randn(23, 200)
ops.multiplies_bytes, weight[0], x[0], x[1] = True, 1, 1, -1
for dtype in torch.int8, torch.int4:
    y = ops.linear(x, ops.pack([in_memory(weight)], [], Epilogue(), dtype))
    print(hashlib.sha256(y.numpy()).hexdigest())
"""


@pytest.mark.slow
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="the target is x86's")
def test_a_cpu_without_vnni_gives_the_same_bits():
    older = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
    here, there = (
        subprocess.check_output([sys.executable, "-c", MULTIPLY], env=os.environ | variables)
        for variables in ({}, older)
    )
    assert here == there
