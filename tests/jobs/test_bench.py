import json
from dataclasses import replace
from unittest import mock

import pytest
import torch

from megarun.checkpoint.random_shapes import SHAPES, random_checkpoint
from megarun.jobs import bench
from megarun.jobs.bench import WORKLOADS, Costs, Hardware, Lengths, Workload
from megarun.model.layers.attention import HeadsConfig
from megarun.ops.cpu.kernel_cache import bind
from megarun.ops.cpu.target import LANES, PEAK_SUMS, bfloat16_unit
from support.commands import run_megarun
from support.fixtures import LLAMA3

H100 = Hardware("H100", 3.04e12, 690e12, "bfloat16")
ONE_BYTE_A_SECOND = Hardware("slow memory", 1, 1e30, "bfloat16")
ONE_FLOP_A_SECOND = Hardware("slow arithmetic", 1e30, 1, "bfloat16")


def least_seconds(config, workload, hardware):
    return Costs(config, lambda name: 2, cache_itemsize=2).least_seconds(workload, hardware)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "published"),
    [("llama3-1b", 1_235_814_400), ("llama3-8b", 8_030_261_248), ("qwen3-30b-a3b", 30_532_122_624)],
)
def test_shapes_have_as_many_parameters_as_their_models(shape, published):
    assert random_checkpoint(shape).num_parameters == published


@pytest.mark.parametrize(("shape", "step_bytes"), [("llama3-8b", 15.0e9), ("llama3-1b", 2.47e9)])
def test_one_request_is_limited_by_reading_the_weights(shape, step_bytes):
    seconds = least_seconds(SHAPES[shape], WORKLOADS["request"], H100)
    assert seconds == pytest.approx(256 * step_bytes / 3.04e12, rel=0.01)


def test_the_limit_counts_every_product_and_cached_byte():
    # A tiny layer has 64 x (128 + 64 + 3 x 128) weights, and the output layer 64 x 512.
    layers, head, tiny = 2 * 36864, 32768, SHAPES["tiny"]
    flops_per_key, bytes_per_key = 2 * 4 * 4 * 16, 2 * 2 * 2 * 16 * 2
    scored = least_seconds(tiny, Workload([Lengths(3, 0)]), ONE_FLOP_A_SECOND)
    assert scored == 3 * 2 * (layers + head) + (1 + 2 + 3) * flops_per_key
    decoded = least_seconds(tiny, Workload([Lengths(3, 3), Lengths(10, 2)]), ONE_BYTE_A_SECOND)
    assert decoded == 3 * 2 * (layers + head) + (4 + 11 + 5) * bytes_per_key
    windowed = tiny.changing(HeadsConfig, lambda heads: replace(heads, window=2))
    saved = scored - least_seconds(windowed, Workload([Lengths(3, 0)]), ONE_FLOP_A_SECOND)
    assert saved == flops_per_key


def test_a_recurrent_layer_moves_its_state_at_any_length():
    hybrid = SHAPES["hybrid-150m"]
    mamba = replace(hybrid, layers=hybrid.layers[:1])
    prompt, short, long = (
        least_seconds(mamba, Workload([lengths]), ONE_BYTE_A_SECOND)
        for lengths in (Lengths(5, 1), Lengths(5, 2), Lengths(500, 2))
    )
    assert short == long == 2 * prompt + 2 * 4 * 24 * 128 * 64


def test_one_token_reads_only_its_own_experts():
    # The model's 3.3 billion active weights include an embedding of 0.3, which is not read.
    num_bytes = least_seconds(SHAPES["qwen3-30b-a3b"], Workload([Lengths(1, 1)]), ONE_BYTE_A_SECOND)
    assert num_bytes == pytest.approx(2 * 3.0e9, rel=0.02)


@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.parametrize("max_length", [16, 100, 1024])
def test_workloads_shrink_to_fit_the_context(name, max_length):
    whole, shrunk = WORKLOADS[name], WORKLOADS[name].within(max_length)
    assert max(map(sum, shrunk.requests)) <= max_length
    assert (len(shrunk.requests), shrunk.is_scoring) == (len(whole.requests), whole.is_scoring)


@pytest.mark.parametrize(
    ("dtype", "products_a_word"), [(torch.float32, 1), (torch.bfloat16, 2), (torch.int8, 4)]
)
def test_a_cpus_rate_counts_the_products_of_its_arithmetic(dtype, products_a_word):
    if dtype != torch.float32 and bfloat16_unit() != "pairs":
        pytest.skip("other instructions would be measured")
    with mock.patch.multiple(bench, _bandwidth=lambda device: 1, _kernel_seconds=lambda *args: 1):
        hardware = bench.measure_hardware(torch.device("cpu"), dtype)
    words = torch.get_num_threads() * PEAK_SUMS * LANES * bench._PEAK_STEPS
    assert hardware.flops_per_second == 2 * products_a_word * words


@pytest.mark.parametrize(
    ("kernel", "start", "expected"),
    [
        ("float32", torch.tensor([1.0]), torch.tensor([8.0])),  # each step doubles it
        ("bfloat16", torch.tensor([1.0]), torch.tensor([8.0])),
        ("int8", torch.tensor([1]).int(), torch.tensor([8]).int()),
    ],
)
def test_the_loops_on_registers_do_every_product(kernel, start, expected):
    if kernel == "bfloat16" and not bfloat16_unit():
        pytest.skip("no bf16 instructions")
    sums = start.repeat(1, PEAK_SUMS * LANES)
    bind(f"peak.{kernel}", sums.view(torch.int32), 3).run()
    assert (sums == expected).all()


@pytest.mark.slow
def test_a_checkpoint_gets_a_table():
    run = run_megarun("bench", LLAMA3.path, "--device", "cpu", "--repeats", 1)
    assert run.status == 0, run.stderr
    assert [line.split()[0] for line in run.stdout.splitlines() if line] == [
        *("Hardware", "Memory", "Matrix", "Start-up", "Peak"),
        *("Workload", "single", "batch16", "prompt"),
    ]


@pytest.mark.slow
def test_random_weights_as_json():
    workloads = "--workload", "request", "--workload", "scoring"
    run = run_megarun("bench", "tiny", "--random-weights", "--fp8", "--json", *workloads)
    assert run.status == 0, run.stderr
    request, scoring = json.loads(run.stdout)["workloads"].values()
    assert (request["requests"], scoring["requests"]) == ("1 x 21 in, 42 out", "32 x 63 scored")
    assert scoring["first_token_seconds"] is None
    assert request["share_of_limit"] == pytest.approx(
        request["tokens_per_second"] / request["limit_tokens_per_second"]
    )


@pytest.mark.slow
def test_the_limit_is_that_of_the_arithmetic_in_use():
    flags = "--device", "cpu", "--quantize", "int4", "--arithmetic", "int8", "--workload", "prompt"
    run = run_megarun("bench", "tiny", "--random-weights", "--json", *flags)
    assert run.status == 0, run.stderr
    assert json.loads(run.stdout)["hardware"]["arithmetic"] == "int8"


@pytest.mark.slow
def test_only_the_copying_workload_has_drafts():
    flags = "--workload", "single", "--speculate", "ngram", "--repeats", 1, "--json"
    run = run_megarun("bench", "tiny", "--random-weights", *flags)
    assert run.status == 0, run.stderr
    workloads = json.loads(run.stdout)["workloads"]
    assert workloads["single"]["drafted_tokens"] == 0
    assert 0 < workloads["copying"]["accepted_tokens"] <= workloads["copying"]["drafted_tokens"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["llama-8b"], "did you mean 'llama3-8b'"),
        (["tiny", "--workload", "batch"], "did you mean 'batch16'"),
        (["tiny", "--set", "num_layers=1"], "takes no"),
        (["tiny", "--tp", "3"], "tp"),
    ],
)
def test_refusals(arguments, message):
    run = run_megarun("bench", "--random-weights", *arguments)
    assert run.status == 2
    assert message in run.stderr
