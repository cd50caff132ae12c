"""Weights in 12, 8 and 4 bits, and inputs in bf16, against the same values stored plainly."""

import os
import subprocess
import sys

import pytest
import torch

from megarun.ops import formats
from megarun.ops.cpu.backend import CpuOps
from megarun.ops.reference import ReferenceOps
from megarun.ops.types import Activation, Epilogue
from megarun.tensors import in_memory
from support import backends
from support.backends import assert_close, randn

GATED = Epilogue(Activation.SILU, gated=True)
ROW_COUNTS = (1, 2, 3, 4, 7, 150)


def pack(ops, weights, dtype, epilogue=GATED):
    return ops.pack([*map(in_memory, weights)], [], epilogue, dtype)


def awkward_weights(num_rows, depth):
    weights = torch.randn(2, num_rows, depth) * 0.05
    values = torch.tensor([0, -0.0, 1e-40, 1e-12, 300, -1e30])
    weights[:, 0].view(2, -1)[:, : len(values)] = values[:depth]
    weights[1, -1, -1] = 1e-20
    return weights.bfloat16()


@pytest.mark.parametrize("shape", [(98, 704), (16, 8)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.int4])
def test_packed_products_and_rows_have_the_bits_of_plain_ones(dtype, shape):
    ops, weights = CpuOps(2), awkward_weights(*shape)
    bits = formats.BITS.get(dtype)
    values = [formats.rounded(each, bits) for each in weights] if bits else weights
    packed, plain = pack(ops, weights, dtype), pack(ops, values, torch.float32)
    assert packed.form == str(bits or 12)
    for count in ROW_COUNTS:
        x, bounds = torch.randn(2 * count, shape[1]), torch.tensor([0, count, 2 * count]).int()
        results = [ops.linear(x, each, bounds).view(torch.int32) for each in (packed, plain)]
        assert torch.equal(*results)
    ids = torch.arange(-2, shape[0] + 2).int() + 5
    expected = torch.nn.functional.pad(values[0].float(), (0, 0, 2, 2)) * 2
    assert torch.equal(ops.embed(ids, packed, 2.0, first_id=5), expected)


@pytest.mark.parametrize("backend", backends.ALL)
def test_experts_in_mxfp4_take_4_bits_and_lose_nothing(backend):
    ops, sizes = backends.make_ops(backend), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = sizes[torch.randint(8, (2, 64, 3, 32))] * torch.randn(2, 64, 3, 32).sign()
    codes[:, 1:9] = codes[:, 1:9].clamp(-sizes[:, None, None], sizes[:, None, None])
    weights = (codes * 2.0 ** torch.randint(-9, -4, (2, 64, 3, 1))).flatten(2).bfloat16()
    reference = ReferenceOps(ops.device, ops.dtype)
    for is_exact in True, False:
        packed, plain = pack(ops, weights, ops.dtype), pack(reference, weights, torch.float32)
        assert (packed.weight.nbytes == weights.numel() // 2) == is_exact
        for count in 1, 7:
            x = randn(ops, 2 * count, 96)
            bounds = torch.tensor([0, count, 2 * count]).int().to(ops.device)
            assert_close(ops, ops.linear(x, packed, bounds), reference.linear(x, plain, bounds))
        weights[1, -1, -1] = 0.3


def test_every_bfloat16_survives_12_bits():
    every = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).view(512, 128)
    ops = CpuOps(2)
    for weight in every[1:-1], every.flatten()[torch.randperm(2**16)].view(512, 128):
        table = pack(ops, [weight], None)
        rows = ops.embed(torch.arange(len(weight)).int(), table)
        assert table.form == "12"
        torch.testing.assert_close(rows, weight.float(), rtol=0, atol=0, equal_nan=True)


def test_12_bits_take_a_quarter_less_and_a_pruned_matrix_no_more():
    ops, weight = CpuOps(2), torch.randn(256, 1024).bfloat16()
    packed = pack(ops, [weight], None)
    assert packed.weight.nbytes + packed.rare.nbytes < 0.78 * weight.nbytes
    weight[:, ::2] = 0
    assert pack(ops, [weight], None).weight.nbytes == weight.nbytes


def test_rounding_is_within_half_a_step_and_beats_q4_0():
    rows = torch.randn(64, 100)
    assert (formats.rounded(rows, 8) - rows).abs().max() < 0.51 * rows.abs().max() / 127
    blocks = torch.randn(1000, 32)
    steps = (blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / -8).half().float()
    q4_0 = (blocks / steps).round().clamp(-8, 7) * steps
    assert (formats.rounded(blocks, 4) - blocks).norm() < (q4_0 - blocks).norm()


@pytest.mark.parametrize("backend", backends.ALL)
@pytest.mark.parametrize("dtype", [torch.int8, torch.int4])
def test_integers_and_an_addend_against_the_reference(backend, dtype):
    ops, weight = backends.make_ops(backend), torch.randn(20, 42) * 0.1
    reference = ReferenceOps(ops.device, ops.dtype)
    plain = pack(reference, [formats.rounded(weight, formats.BITS[dtype])], torch.float32)
    packed, x = pack(ops, [weight], dtype), randn(ops, 3, 42)
    addend, ids = randn(ops, 3, 20, dtype=torch.float32), torch.tensor([19, 0]).int().to(ops.device)
    assert_close(
        ops, ops.linear(x, packed, addend=addend), reference.linear(x, plain, addend=addend)
    )
    assert torch.equal(ops.embed(ids, packed), reference.embed(ids, plain))


@pytest.mark.parametrize("unit", [None, *backends.BFLOAT16_UNITS])
@pytest.mark.parametrize("depth", [32, 1400, 1440])
def test_bfloat16_arithmetic_rounds_the_inputs_and_nothing_else(unit, depth):
    ops, weight, x = CpuOps(2), torch.randn(40, depth).bfloat16() / 40, torch.randn(211, depth)
    x[5, 7] = torch.tensor(-1).int().view(torch.float32)  # a NaN that rounding could carry away
    matrices = pack(ops, [weight], None)
    expected = ops.linear(x.bfloat16().float(), matrices)
    ops.rounds_inputs, ops.bfloat16_unit = True, unit
    together = ops.linear(x, matrices)
    torch.testing.assert_close(together, expected, atol=2e-5, rtol=2e-5, equal_nan=True)
    for size in 1, 17:
        apart = torch.cat([ops.linear(rows, matrices) for rows in x.split(size)])
        torch.testing.assert_close(apart, together, atol=0, rtol=0, equal_nan=True)


COMPILE_FOR_ANOTHER_CPU = """
import sys, torch
from megarun.ops.cpu import jit, matmul
floats, words = torch.float32, torch.int32
kinds = *[(floats, 2)] * 2, *[(words, 4)] * 2, (words, 1), (floats, 2), (words, 1), (floats, 2)
jit.compile_kernel("matmul." + sys.argv[1], (*kinds, int, bool, float))
kernel = getattr(matmul, sys.argv[1])
print(kernel.inspect_asm(kernel.signatures[0]))
"""


@pytest.mark.slow
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="the targets are x86's")
@pytest.mark.parametrize(
    ("cpu", "features", "kernel", "instruction"),
    [
        ("haswell", "+avx2,+fma,+f16c", "linear_12", "vfmadd231ps"),
        ("znver4", "+avx512f,+avx512bw,+avx512vl,+avx512bf16", "linear_pairs", "vdpbf16ps"),
        ("sapphirerapids", "+avx512f,+avx512bf16,+amx-bf16", "linear_amx", "tdpbf16ps"),
    ],
)
def test_products_compile_for_other_cpus(cpu, features, kernel, instruction):
    variables = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, "-c", COMPILE_FOR_ANOTHER_CPU, kernel]
    code = subprocess.check_output(command, env=variables, text=True)
    assert instruction in code and ("zmm" in code) == ("avx512" in features)


@pytest.mark.parametrize("backend", backends.ALL)
def test_ranks_parts_are_added_in_order(backend):
    ops = backends.make_ops(backend)
    parts = randn(ops, 3, 5, 300)
    expected = (parts[0].float() + parts[1] + parts[2]).to(ops.dtype)
    assert torch.equal(ops.add_in_order(parts), expected)
