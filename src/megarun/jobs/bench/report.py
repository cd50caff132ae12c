"""Runs the workloads, and sets their speed against the limit."""

import resource
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import torch

from megarun.checkpoint.types import Checkpoint
from megarun.errors import refuse_unknown
from megarun.execution.devices import choose_ops, chosen_dtype
from megarun.jobs.bench.hardware import Hardware, measure_hardware
from megarun.jobs.bench.limits import Costs
from megarun.jobs.bench.workloads import COPYING, USUAL_WORKLOADS, WORKLOADS, Workload
from megarun.llm import LLM
from megarun.model.quantization import integer_types
from megarun.model.sublayer import Weight
from megarun.ops.cpu.target import bfloat16_unit
from megarun.ops.fp8 import E4M3
from megarun.ops.integers import bytes_a_weight
from megarun.ops.interface import Ops
from megarun.options import Options
from megarun.parallel.layout import Layout
from megarun.settings import Settings


class _Timing(NamedTuple):
    workload: Workload
    seconds: float
    first_token_seconds: float | None
    num_drafted_tokens: int  # in all its runs
    num_accepted_tokens: int


def run_bench(
    load: Callable[[Settings], LLM],
    settings: Settings,
    names: Sequence[str],  # of workloads; none means the device's usual ones
    repeats: int,
    started_at: float,  # by `time.perf_counter`
) -> dict[str, Any]:
    refuse_unknown("workload", names, WORKLOADS)
    with load(settings.replace(speculate="off")) as llm:
        llm.generate([0], max_tokens=1, temperature=0)
        startup_seconds = time.perf_counter() - started_at
        checkpoint, ops = llm.checkpoint, choose_ops(settings, llm.checkpoint.dtype)
        names = names or USUAL_WORKLOADS[ops.device.type]
        timings = {name: _time(llm, name, repeats) for name in names if name != COPYING}
    if COPYING in names or settings.speculate not in ("auto", "off"):
        with load(settings) as llm:
            timings[COPYING] = _time(llm, COPYING, repeats)
    memory = _peak_memory(ops.device)  # before the hardware's own test adds to it
    hardware, costs = _measure_devices(settings, ops), _costs(checkpoint, settings, ops)
    return {
        "version": checkpoint.version,
        "hardware": asdict(hardware),
        "startup_seconds": startup_seconds,
        **memory,
        "workloads": {name: _speeds(timing, costs, hardware) for name, timing in timings.items()},
    }


def run_workload(llm: LLM, workload: Workload, seed: int, max_tokens: int | None = None) -> float:
    llm.frontend.may_sample_padding = False  # nobody reads these tokens
    """The seconds that it took. Greedy, and never stopping early."""
    prompts = workload.prompts(llm.vocab_size, seed)
    lengths = [] if workload.is_scoring else [max_tokens or out for _, out in workload.requests]
    options = [Options(max_tokens=length, temperature=0, ignore_eos=True) for length in lengths]
    start = time.perf_counter()
    if workload.is_scoring:
        llm.score(prompts)
    else:
        assert [len(result.token_ids) for result in llm.generate(prompts, options)] == lengths
    return time.perf_counter() - start


def _time(llm: LLM, name: str, repeats: int) -> _Timing:
    """The best of several runs, since the first also compiles kernels and records graphs."""
    workload = WORKLOADS[name].within(llm.max_length)
    seconds = min(run_workload(llm, workload, seed) for seed in range(repeats))
    drafts = llm.stats.num_drafted_tokens, llm.stats.num_accepted_tokens
    most_new = max(num_out for _, num_out in workload.requests)
    if most_new <= 1:
        return _Timing(workload, seconds, seconds if most_new else None, *drafts)
    first = min(run_workload(llm, workload, -1 - seed, max_tokens=1) for seed in range(repeats))
    return _Timing(workload, seconds, first, *drafts)


def _speeds(timing: _Timing, costs: Costs, hardware: Hardware) -> dict[str, Any]:
    workload = timing.workload
    least_seconds = costs.least_seconds(workload, hardware)
    decoding_share = None
    if (first := timing.first_token_seconds) and first < timing.seconds:
        prompts = Workload([request._replace(num_out=1) for request in workload.requests])
        least_decoding = least_seconds - costs.least_seconds(prompts, hardware)
        decoding_share = least_decoding / (timing.seconds - first)
    return {
        "requests": workload.description,
        "tokens_per_second": workload.num_tokens / timing.seconds,
        "limit_tokens_per_second": workload.num_tokens / least_seconds,
        "share_of_limit": least_seconds / timing.seconds,
        "decoding_share_of_limit": decoding_share,
        "first_token_seconds": timing.first_token_seconds,
        "drafted_tokens": timing.num_drafted_tokens,
        "accepted_tokens": timing.num_accepted_tokens,
    }


def _measure_devices(settings: Settings, ops: Ops) -> Hardware:
    """Ranks on a CPU share it. GPUs are taken to be alike, and their rates add up."""
    if ops.device.type == "cpu":
        in_bfloat16 = settings.arithmetic == "bfloat16" and bfloat16_unit()
        return measure_hardware(ops.device, torch.bfloat16 if in_bfloat16 else ops.dtype)
    one = measure_hardware(ops.device, E4M3 if settings.fp8 and ops.has_fp8_units else ops.dtype)
    count = Layout.of(settings).num_ranks
    return replace(
        one,
        name=f"{count} x {one.name}",
        bytes_per_second=count * one.bytes_per_second,
        flops_per_second=count * one.flops_per_second,
    )


def _costs(checkpoint: Checkpoint, settings: Settings, ops: Ops) -> Costs:
    config, dtype = checkpoint.config, chosen_dtype(settings) or checkpoint.dtype
    usual = 1.5 if dtype == torch.bfloat16 and not ops.is_asynchronous else dtype.itemsize
    rounded = integer_types(settings.quantize, config)

    def itemsize(weight: Weight) -> float:
        if weight.name in rounded:
            return bytes_a_weight(rounded[weight.name])
        return 1 if settings.fp8 and weight.is_quantized else usual

    return Costs(config, itemsize, ops.cache_dtype.itemsize)


def _peak_memory(device: torch.device) -> dict[str, int | None]:
    """Of the largest process, and of this one's GPU."""
    whom = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
    unit = 1 if sys.platform == "darwin" else 1024
    on_gpu = torch.cuda.max_memory_reserved(device) if device.type == "cuda" else 0
    return {
        "peak_host_bytes": unit * max(resource.getrusage(who).ru_maxrss for who in whom),
        "peak_gpu_bytes": on_gpu or None,
    }
