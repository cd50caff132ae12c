"""FP8 products against their definition, worked in NumPy from a table of the E4M3 values."""

from itertools import accumulate, pairwise

import numpy as np
import pytest
import torch

from megarun.ops.reference import ReferenceOps
from megarun.ops.types import Activation, Epilogue, Fp8, Recipe
from megarun.tensors import in_memory
from support import backends

# By code: eight subnormals, then three bits of fraction under an exponent whose bias is 7.
E4M3 = np.array([c / 512 if c < 8 else (1 + c % 8 / 8) * 2.0 ** (c // 8 - 7) for c in range(127)])
SAVED_SCALES = [(37.0, 900.0), (150.0, 3000.0), (3.3, 70.0), (80.0, 11.0)]
PLAIN = Epilogue(in_float32=True)


def nearest(x):
    size = np.minimum(np.abs(x.astype(np.float64)), 448)
    above = np.searchsorted(E4M3, size).clip(1)
    lead = (E4M3[above] - size) - (size - E4M3[above - 1])
    return np.sign(x) * E4M3[above - ((lead > 0) | ((lead == 0) & (above % 2 == 1)))]


def rounded(x, recipe, saved_scale):
    """E4M3(clamp(x * s)) / s."""
    x = x.float().cpu().numpy()
    if recipe == Recipe.MXFP8:
        blocks = np.split(x, range(32, x.shape[1], 32), axis=1)
        tops = [np.abs(block).max(axis=1, keepdims=True) + 0 * block for block in blocks]
        scale = 2 ** -np.ceil(np.log2(np.hstack(tops).astype(np.float64).clip(1e-30) / 448))
    elif recipe == Recipe.DELAYED:
        scale = np.float32(saved_scale)
    else:
        top = np.abs(x).max(axis=1 if recipe == Recipe.ROWWISE else None, keepdims=True, initial=0)
        scale = np.float32(448) / np.where(top > 0, top, 448)
    return nearest(x * scale) / scale


def defined_product(x, weight, recipe, group=0):
    input_scale, weight_scale = SAVED_SCALES[group]
    return torch.tensor(rounded(x, recipe, input_scale) @ rounded(weight, recipe, weight_scale).T)


@pytest.fixture(
    params=["twin", "cpu", backends.INTERPRETED[1], *backends.ON_GPU, *backends.WITHOUT_FP8_UNITS]
)
def ops(request):
    if request.param == "twin":
        return ReferenceOps(torch.device("cpu"), torch.float32)
    return backends.make_ops(request.param)


def pack(ops, weights, recipe, biases=(), epilogue=PLAIN):
    how = Fp8(recipe, SAVED_SCALES[: len(weights)] if recipe == Recipe.DELAYED else ())
    return ops.pack_fp8([*map(in_memory, weights)], [*map(in_memory, biases)], epilogue, how)


def uneven(*shape):
    """Sizes that vary by row and by column, so that each recipe rounds differently."""
    return torch.randn(shape) * torch.randn(*shape[:-1], 1).exp() * torch.randn(shape[-1]).exp()


def assert_close(ops, actual, expected):
    # Hopper's FP8 units keep about 14 bits of a sum. One wrong scale costs several percent.
    tolerance = 4e-3 if ops.device.type == "cuda" else 1e-5
    error = (actual.cpu() - expected).norm(dim=1)
    assert (error <= tolerance * expected.norm(dim=1)).all()


@pytest.mark.parametrize("recipe", Recipe)
@pytest.mark.parametrize(("rows", "outputs", "depth"), [(1, 64, 256), (7, 37, 19), (66, 70, 300)])
def test_product(ops, recipe, rows, outputs, depth):
    x, weight = uneven(rows, depth).to(ops.device, ops.dtype), uneven(outputs, depth).bfloat16() / 9
    x[1:2] = weight[3] = 0
    matrices = pack(ops, [weight], recipe)
    assert matrices.weight.dtype == torch.float8_e4m3fn
    assert_close(ops, ops.linear(x, matrices), defined_product(x, weight, recipe))


def test_every_code_and_every_tie(ops):
    sizes = np.concatenate([E4M3, (E4M3[1:] + E4M3[:-1]) / 2, [2**-11, 480, 1e4]])
    values = torch.tensor(np.concatenate([sizes, -sizes])).float().view(16, 32)
    expected, eye = torch.tensor(nearest(values.numpy())).float(), torch.eye(32)

    def multiply(x, weight):
        matrices = ops.pack_fp8([in_memory(weight)], [], PLAIN, Fp8(Recipe.DELAYED, [(1, 1)]))
        return ops.linear(x.to(ops.device, ops.dtype), matrices).cpu()

    assert torch.equal(multiply(values, eye), expected)
    assert torch.equal(multiply(eye, values), expected.T)


def test_mxfp8_rounds_its_exponent_up(ops):
    # 448 fits a scale of 1, under which 2^-9 is a code. 450 needs 1/2, which rounds it to 0.
    x = torch.tensor([[448, 2**-9], [450, 2**-9]]).to(ops.device, ops.dtype)
    assert ops.linear(x, pack(ops, [torch.eye(2)], Recipe.MXFP8)).tolist() == [
        [448, 2**-9],
        [448, 0],
    ]


@pytest.mark.parametrize("recipe", Recipe)
def test_each_expert_has_its_own_scales(ops, recipe):
    edges = list(accumulate([2, 5, 0, 70, 1]))
    x, weights = uneven(80, 40).to(ops.device, ops.dtype), uneven(4, 50, 40) / 9
    x[:2] = x[78:] = 6e4  # another rank's rows
    biases, bounds = torch.randn(4, 50), torch.tensor(edges, dtype=torch.int32, device=ops.device)
    gated = Epilogue(Activation.RELU, gated=True, in_float32=True)
    actual = ops.linear(x, pack(ops, weights, recipe, biases, gated), bounds)
    for group, (start, end) in enumerate(pairwise(edges)):
        sums = defined_product(x[start:end], weights[group], recipe, group) + biases[group]
        assert_close(ops, actual[start:end], sums[:, 0::2].relu() * sums[:, 1::2])


@pytest.mark.parametrize("recipe", Recipe)
@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_an_overflow_is_not_hidden_and_stays_in_its_row(ops, recipe, bad):
    x, weight = torch.randn(3, 40).to(ops.device, ops.dtype), torch.randn(5, 40)
    x[1, 35] = weight[2, 3] = bad
    expected = (torch.arange(3)[:, None] == 1) | (torch.arange(5) == 2)
    assert torch.equal(ops.linear(x, pack(ops, [weight], recipe)).isnan().cpu(), expected)


@pytest.mark.parametrize("backend", backends.BIT_EXACT)
@pytest.mark.parametrize("recipe", [Recipe.ROWWISE, Recipe.DELAYED, Recipe.MXFP8])
def test_a_row_has_the_same_bits_in_any_batch(backend, recipe):
    ops = backends.make_ops(backend)
    for num_rows, width, depth in backends.sizes_that_take_every_tile(ops):
        x = uneven(num_rows, depth).to(ops.device, ops.dtype)
        matrices = pack(ops, [uneven(width, depth)], recipe)
        whole = ops.linear(x, matrices)
        for count in backends.BATCH_SIZES:
            assert torch.equal(ops.linear(x[-count:].clone(), matrices), whole[-count:]), count
