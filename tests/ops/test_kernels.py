"""Each tuned kernel against its reference."""

from functools import partial
from itertools import accumulate

import pytest
import torch

from megarun.ops.reference import ReferenceOps
from megarun.ops.types import Activation, Epilogue, Filters, History, Norm, Penalties, Routing
from megarun.tensors import in_memory
from support import backends
from support.backends import assert_close, randn


@pytest.fixture(params=backends.ALL)
def ops(request):
    return backends.make_ops(request.param)


@pytest.fixture
def reference(ops):
    return ReferenceOps(ops.device, ops.dtype)


def ints(ops, values):
    return torch.tensor(values, dtype=torch.int32, device=ops.device)


def multiply(ops, x, weights, biases, epilogue, bounds=None):
    dtype = ops.dtype if ops.is_asynchronous else None
    matrices = ops.pack([*map(in_memory, weights)], [*map(in_memory, biases)], epilogue, dtype)
    return ops.linear(x, matrices, bounds)


@pytest.mark.parametrize("saved", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("rows", "outputs", "depth"), [(1, 64, 256), (7, 37, 19), (170, 70, 300)])
def test_linear(ops, reference, rows, outputs, depth, saved):
    x, weight = randn(ops, rows, depth), (torch.randn(outputs, depth) * depth**-0.5).to(saved)
    assert_close(ops, *(multiply(o, x, [weight], [], Epilogue()) for o in (ops, reference)))


@pytest.mark.parametrize(
    "epilogue",
    [Epilogue(activation, gated) for activation in Activation for gated in (False, True)]
    + [Epilogue(softcap=3.0, in_float32=True)],
)
def test_epilogue(ops, reference, epilogue):
    x, weight, bias = randn(ops, 5, 16), torch.randn(74, 16).half() / 2, torch.randn(74)
    assert_close(ops, *(multiply(o, x, [weight], [bias], epilogue) for o in (ops, reference)))


@pytest.mark.parametrize("counts", [(0, 3, 0, 40, 1), (1, 1, 1), (0, 0, 70)])
def test_grouped_linear(ops, reference, counts):
    x, bounds = randn(ops, sum(counts), 24), ints(ops, [0, *accumulate(counts)])
    weights, biases = torch.randn(len(counts), 50, 24).half() / 5, torch.randn(len(counts), 50)
    assert_close(
        ops, *(multiply(o, x, weights, biases, Epilogue(), bounds) for o in (ops, reference))
    )


@pytest.mark.parametrize("backend", backends.BIT_EXACT)
@pytest.mark.parametrize("is_shallow", [False, True])
def test_a_row_has_the_same_bits_in_any_batch(backend, is_shallow):
    ops = backends.make_ops(backend)
    for num_rows, width, full_depth in backends.sizes_that_take_every_tile(ops):
        depth = 128 if is_shallow else full_depth
        x = randn(ops, num_rows, depth)
        parts = [torch.randn(width, depth)], [torch.randn(width)], Epilogue(in_float32=True)
        whole = multiply(ops, x, *parts)
        for size in backends.BATCH_SIZES:
            assert torch.equal(multiply(ops, x[-size:].clone(), *parts), whole[-size:]), size


@pytest.mark.parametrize("backend", backends.BIT_EXACT)
def test_an_experts_row_has_the_same_bits_in_any_company(backend):
    ops = backends.make_ops(backend)
    x, weights, gated = (
        randn(ops, 700, 320),
        torch.randn(3, 96, 320),
        Epilogue(Activation.SILU, True),
    )
    crowded = multiply(ops, x, weights, [], gated, ints(ops, [0, 199, 500, 700]))
    alone = multiply(ops, x[499:501].clone(), weights, [], gated, ints(ops, [0, 0, 1, 2]))
    assert torch.equal(alone, crowded[499:501])


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("size", [5, 64, 200])
def test_norm(ops, reference, size, centered):
    x, weight, bias = (randn(ops, *s, dtype=torch.float32) for s in [(3, size), (size,), (size,)])
    add, norm = randn(ops, 3, size), Norm(weight, bias if centered else None, 1e-5, centered)
    residual = x.clone()
    assert_close(ops, ops.norm(x, norm, add), reference.norm(residual, norm, add))
    assert_close(ops, x, residual)


def test_norm_heads(ops, reference):
    norm = Norm(randn(ops, 5, 12, dtype=torch.float32), None, 1e-5, False)
    x = randn(ops, 3, 7 * 12)
    expected = x.clone()
    ops.norm_heads(x, norm)
    reference.norm_heads(expected, norm)
    assert_close(ops, x, expected)


@pytest.mark.parametrize(
    "routing",
    [
        Routing(2),
        Routing(3, renormalize=False, scale=2.5),
        Routing(4, sigmoid=True, num_groups=4, top_groups=2, group_score_size=2),
        Routing(1, num_groups=3, top_groups=1),
        Routing(4, num_groups=4, top_groups=2, group_score_size=2, groups_by_logits=True),
    ],
)
@pytest.mark.parametrize("is_biased", [False, True])
def test_route(ops, reference, routing, is_biased):
    logits = randn(ops, 9, 12, dtype=torch.float32)
    logits[0] = 0
    bias = randn(ops, 12, dtype=torch.float32) / 4 if is_biased else None
    torch.testing.assert_close(
        ops.route(logits, bias, routing), reference.route(logits, bias, routing)
    )


@pytest.mark.parametrize("num_tokens", [1, 3])
@pytest.mark.parametrize("own", [range(12), range(4, 8)])
def test_routed_rows_meet_their_experts(ops, reference, num_tokens, own):
    x, logits = randn(ops, num_tokens, 40), randn(ops, num_tokens, 12, dtype=torch.float32)
    experts = [in_memory(torch.randn(24, 40) / 6) for _ in own]

    def mixture(ops):
        _, weights, tokens, bounds, rows = ops.route_and_sort(logits, None, Routing(5), own)
        matrices = ops.pack(experts, [], Epilogue(), ops.dtype)
        return ops.combine(ops.linear_of_rows(x, tokens, matrices, bounds), rows, weights)

    assert_close(ops, mixture(ops), mixture(reference))


def test_combine(ops, reference):
    outputs, weights = randn(ops, 6, 1100), randn(ops, 3, 2, dtype=torch.float32)
    rows = ints(ops, [[4, 0], [-1, 2], [5, 1]])
    assert_close(
        ops, ops.combine(outputs, rows, weights), reference.combine(outputs, rows, weights)
    )


def test_log_sum_exp(ops, reference):
    logits = 20 * randn(ops, 3, 9000, dtype=torch.float32)
    logits[1, ::2] = -torch.inf
    torch.testing.assert_close(ops.log_sum_exp(logits), reference.log_sum_exp(logits))


@pytest.mark.parametrize("has_ties", [False, True])
@pytest.mark.parametrize("size", [300, 17_000])
def test_filter_logits(ops, reference, has_ties, size):
    rows = [(0, 5, 0.5, 0), (0.7, 0, 1, 0), (1, 7, 1, 0), (1.3, 0, 0.8, 0), (1, 0, 1, 0.1)]
    rows += [(2, 40, 0.6, 0.05), (1, 1000, 1e-6, 0), (1, 9000, 1, 0), (1, 20, 0.9, 0)]
    types = torch.float32, torch.int32, torch.float32, torch.float32
    columns = zip(zip(*rows, strict=True), types, strict=True)
    filters = Filters(*(torch.tensor(c, dtype=t, device=ops.device) for c, t in columns))
    logits = 2 * randn(ops, len(rows), size, dtype=torch.float32)
    logits[-1, 9:] = -torch.inf
    logits = logits.round() if has_ties else logits
    expected = logits.clone()
    ops.filter_logits(logits, filters)
    reference.filter_logits(expected, filters)
    torch.testing.assert_close(logits, expected)


def test_add_noise(ops, reference):
    logits, keys = randn(ops, 3, 9000, dtype=torch.float32), ints(ops, [[1, -7], [0, 0], [-5, 0]])
    expected = logits.clone()
    ops.add_noise(logits, keys)
    reference.add_noise(expected, keys)
    torch.testing.assert_close(logits, expected)


def test_penalize(ops, reference):
    token_ids = torch.randint(40, (5, 32), dtype=torch.int32, device=ops.device)
    history = History(token_ids, ints(ops, [[3, 0, 4], [1, 2, -1]]))
    rows = [[2, 0, 0, 50, 70, 0, 3, int(token_ids[4, 5]), 44], [0, 1, 40, 3, 40, 3, 3, -1, 0]]
    amounts = [[1.3, 1 / 1.3, 0.25, 0.1], [1, 1, -0.5, 0.3]]
    doubles = partial(torch.tensor, dtype=torch.float64, device=ops.device)
    biased = ints(ops, [45, int(token_ids[4, 0]), 41]), doubles([2.5, -1, -torch.inf])
    penalties = Penalties(ints(ops, rows), doubles(amounts), *biased)
    logits = randn(ops, 3, 50, dtype=torch.float32)
    expected = logits.clone()
    ops.penalize(logits, history, penalties)
    reference.penalize(expected, history, penalties)
    assert expected[2, 44] == -torch.inf and torch.equal(logits, expected)


def test_pick(ops):
    logits = [[1, 3, 3], [0, torch.nan, 1], [-torch.inf] * 3, [0, 1, torch.inf], [0, -1, -2]]
    assert ops.argmax(torch.tensor(logits, device=ops.device)).tolist() == [1, -1, -1, -1, 0]


def test_sort_by_expert(ops):
    tokens, bounds, rows = ops.sort_by_expert(ints(ops, [[3, 1], [0, 1], [1, 4]]), range(1, 4))
    first = int(bounds[0])
    assert (bounds - first).tolist() == [0, 3, 3, 4]
    assert tokens[first : first + 4].tolist() == [0, 1, 2, 0]
    assert (rows - first).where(rows >= 0, -1).tolist() == [[3, 0], [-1, 1], [2, -1]]


def test_mask_logits(ops, reference):
    bits = torch.tensor([[0b101, 0b100], [0xFF, 0b1]], dtype=torch.uint8, device=ops.device)
    for each in ops, reference:
        logits = torch.ones(3, 11, device=ops.device)
        each.mask_logits(logits, ints(ops, [2, 0]), bits)
        allowed = [row.nonzero().flatten().tolist() for row in logits == 1]
        assert allowed == [[*range(9)], [*range(11)], [0, 2, 10]]
        assert (logits[logits != 1] == -torch.inf).all()
