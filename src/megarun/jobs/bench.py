"""Runs the workloads, and sets their speed against the limit."""

import math
import platform
import random
import resource
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import torch

from megarun.checkpoint.types import Checkpoint
from megarun.distributed.layout import Layout
from megarun.engine.runner.devices import choose_ops, chosen_dtype, free_bytes
from megarun.errors import refuse_unknown
from megarun.llm import LLM
from megarun.model.config import ModelConfig
from megarun.model.layers.attention import HeadsConfig
from megarun.model.layers.compressed_attention import CompressedAttentionConfig
from megarun.model.layers.recurrent import RecurrentConfig
from megarun.model.weights import Weight, integer_types
from megarun.ops.cpu.backend import CpuOps
from megarun.ops.cpu.graph import Threads
from megarun.ops.cpu.kernel_cache import bind
from megarun.ops.cpu.target import LANES, PEAK_SUMS, bfloat16_unit
from megarun.ops.formats import E4M3, bytes_a_weight
from megarun.ops.interface import Ops
from megarun.ops.types import Epilogue
from megarun.options import Options
from megarun.settings import Settings
from megarun.tensors import in_memory

_BUFFER_BYTES = 1 << 29  # well beyond any cache
_PEAK_STEPS = 1 << 19  # some milliseconds
_CPU = torch.device("cpu")


class Lengths(NamedTuple):
    """Of one request."""

    num_in: int
    num_out: int  # 0 scores the prompt instead of continuing it


@dataclass(frozen=True)
class Workload:
    requests: Sequence[Lengths]
    is_copying: bool = False  # its prompts repeat themselves, which a model carries on

    @property
    def is_scoring(self) -> bool:
        return not any(num_out for _, num_out in self.requests)

    @property
    def num_tokens(self) -> int:
        """Those that count towards speed: the new ones, or the prompts' if nothing is decoded."""
        ins, outs = zip(*self.requests, strict=True)
        return sum(outs if max(outs) > 1 else ins)

    @property
    def description(self) -> str:
        ins, outs = map(_span, zip(*self.requests, strict=True))
        ending = "scored" if self.is_scoring else f"in, {outs} out"
        return f"{len(self.requests)} x {ins} {ending}"

    def within(self, max_length: int) -> Self:
        """Shrunk in proportion, where a request would not fit the context."""
        longest = max(map(sum, self.requests))
        if longest <= max_length:
            return self

        def shrink(length: int) -> int:
            return length and max(1, length * (max_length - 1) // longest)

        return replace(self, requests=[Lengths(*map(shrink, request)) for request in self.requests])

    def prompts(self, vocab_size: int, seed: int) -> list[list[int]]:
        """Each run needs a seed of its own, or the prefix cache would answer it."""
        generator = random.Random(f"{seed} {self.description}")
        prompts = [generator.choices(range(vocab_size), k=num_in) for num_in, _ in self.requests]
        if self.is_copying:
            return [(ids[: -(-len(ids) // 4)] * 4)[: len(ids)] for ids in prompts]
        return prompts


def _span(lengths: Sequence[int]) -> str:
    return "-".join(map(str, sorted({min(lengths), max(lengths)})))


def _crowd(count: int, shortest: int, longest: int) -> Workload:
    draw = random.Random(0).randint
    return Workload(
        [Lengths(draw(shortest, longest), draw(shortest, longest)) for _ in range(count)]
    )


# The only one with speculation: greedy text from random ids soon loops, and would flatter the rest.
COPYING = "copying"
WORKLOADS = {
    "single": Workload([Lengths(32, 96)]),
    "batch16": Workload([Lengths(32, 32)] * 16),
    "prompt": Workload([Lengths(512, 1)]),
    "long": Workload([Lengths(4096, 257)]),
    COPYING: Workload([Lengths(64, 128)], is_copying=True),
    "request": Workload([Lengths(128, 256)]),
    "crowd": _crowd(256, 100, 1024),
    "scoring": Workload([Lengths(2048, 0)] * 32),
}
USUAL_WORKLOADS = {"cpu": ("single", "batch16", "prompt"), "cuda": ("request", "crowd", "scoring")}


@dataclass(frozen=True)
class Hardware:
    name: str
    bytes_per_second: float
    flops_per_second: float
    arithmetic: str  # the type that was multiplied


def measure_hardware(device: torch.device, dtype: torch.dtype) -> Hardware:
    if device.type == "cuda":
        with torch.cuda.device(device):
            rates = _bandwidth(device), _matrix_rate(device, dtype)
        name = torch.cuda.get_device_name(device)
    else:
        rates = _bandwidth(device), max(_cpu_matrix_rates(dtype))
        name = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    return Hardware(name, *rates, _type_name(dtype))


def _bandwidth(device: torch.device) -> float:
    count = min(_BUFFER_BYTES, free_bytes(device) // 4) // 4
    if device.type == "cpu":
        return max(_reading_rates(count))
    source = torch.rand(count, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / _seconds(lambda: target.copy_(source), device, 0.3)


def _reading_rates(count: int) -> Iterator[float]:
    """Of PyTorch's sum, a bare loop and our matmul. A copy would also read what it writes."""
    ops, x, source = CpuOps(), torch.ones(1, 1024), torch.ones(count)
    yield source.nbytes / _seconds(source.sum, ops.device, 0.3)
    sums = torch.empty(ops.num_threads)
    yield source.nbytes / _kernel_seconds("peak.read", sums, source)
    del source
    matrices = ops.pack([in_memory(x.bfloat16().expand(count // 512, -1))], [], Epilogue(), None)
    yield matrices.weight.nbytes / _seconds(partial(ops.linear, x, matrices), ops.device, 1.0)


def _cpu_matrix_rates(dtype: torch.dtype) -> Iterator[float]:
    """Of each kind of instruction that this arithmetic uses, on registers alone."""
    unit = None if dtype == torch.float32 else bfloat16_unit()
    yield _register_rate(torch.float32)
    if unit:
        yield _register_rate(torch.bfloat16)
    if dtype == torch.int8:
        yield _register_rate(torch.int8)
    if unit == "amx":  # which has no loop on registers, so the best matmul stands in
        yield _matrix_rate(_CPU, torch.bfloat16)
        yield _cached_matmul_rate()


def _register_rate(dtype: torch.dtype) -> float:
    sums = torch.zeros(torch.get_num_threads(), PEAK_SUMS * LANES, dtype=torch.int32)
    products = _PEAK_STEPS * sums.nbytes // dtype.itemsize
    return 2 * products / _kernel_seconds(f"peak.{_type_name(dtype)}", sums, _PEAK_STEPS)


def _cached_matmul_rate() -> float:
    """Of our own matmul in bf16, on a matrix whose parts stay in the threads' caches."""
    ops, x = CpuOps(), torch.ones(288, 1024)
    ops.rounds_inputs, num_rows = True, 512 * ops.num_threads
    matrices = ops.pack([in_memory(x[:1].bfloat16().expand(num_rows, -1))], [], Epilogue(), None)
    return 2 * x.numel() * num_rows / _seconds(partial(ops.linear, x, matrices), _CPU, 0.5)


def _kernel_seconds(kernel: str, *args: torch.Tensor | int) -> float:
    """With a part for each thread."""
    count = torch.get_num_threads()
    return _seconds(partial(Threads(count).run, bind(kernel, *args), count), _CPU, 0.3)


def _type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    size, duration = (8192, 2.0) if device.type == "cuda" else (1024, 0.5)
    a, b = torch.randn(2, size, size, device=device).to(dtype)
    one = torch.ones((), device=device)

    def multiply() -> object:
        if dtype == E4M3:
            return torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)
        return a @ b.T

    return 2 * size**3 / _seconds(multiply, device, duration)


def _seconds(work: Callable[[], object], device: torch.device, duration: float) -> float:
    """What `work` takes: the best on a CPU, which others share; sustained on a GPU, which heats."""
    times: list[float] = []
    count = 20 if device.type == "cuda" else 1
    work()
    while len(times) < 4 or sum(times) * count < duration:
        start = time.perf_counter()
        for _ in range(count):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append((time.perf_counter() - start) / count)
    later = times[len(times) // 2 :]
    return sum(later) / len(later) if device.type == "cuda" else min(times)


class Costs:
    """A model's arithmetic and memory traffic."""

    def __init__(
        self, config: ModelConfig, weight_itemsize: Callable[[Weight], float], cache_itemsize: int
    ) -> None:
        matrices = {weight.name: weight for weight in config.weights() if len(weight.shape) == 2}
        blocks = [weight for name, weight in matrices.items() if name.startswith("layers.")]
        head = matrices["embedding.weight" if config.tied_output else "output.weight"]
        self._head_flops = 2 * math.prod(head.shape)
        self._token_flops = 2 * sum(math.prod(weight.shape) * weight.use for weight in blocks)
        self._bytes_by_use = defaultdict[float, float](float)
        for weight in (*blocks, head):
            self._bytes_by_use[weight.use] += math.prod(weight.shape) * weight_itemsize(weight)
        self._attention = Counter(config.every(HeadsConfig))
        self._cache_itemsize = cache_itemsize
        recurrent = config.every(RecurrentConfig)
        self._state_values = sum(it.num_heads * it.key_size * it.value_size for it in recurrent)

    def least_seconds(self, workload: Workload, hardware: Hardware) -> float:
        """The prompts are one step, and each further token of all live requests is another.

        A step takes the longer of its arithmetic and its memory traffic.
        """
        requests = workload.requests
        key_flops, key_bytes = self._cache_costs(max(map(sum, requests)))

        def step(positions: Sequence[int], num_logits: int, cache_bytes: int) -> float:
            flops = len(positions) * self._token_flops + num_logits * self._head_flops
            flops += sum(key_flops[position] for position in positions)
            num_bytes = self._weight_bytes(len(positions)) + cache_bytes
            return max(flops / hardware.flops_per_second, num_bytes / hardware.bytes_per_second)

        prompts = [position for num_in, _ in requests for position in range(num_in)]
        seconds = step(prompts, len(prompts if workload.is_scoring else requests), 0)
        for done in range(1, max(num_out for _, num_out in requests)):
            live = [num_in + done - 1 for num_in, num_out in requests if num_out > done]
            seconds += step(live, len(live), sum(key_bytes[position] for position in live))
        return seconds

    def _cache_costs(self, length: int) -> tuple[list[int], list[int]]:
        """The arithmetic and the bytes of a token at each position, over all layers."""
        # A token adds to each value of a state, then multiplies by it. States move in fp32.
        flops, num_bytes = [4 * self._state_values] * length, [8 * self._state_values] * length
        for heads, count in self._attention.items():
            spec, indexer = heads.spec(), heads.own_indexer
            for position in range(length):
                num_keys = count * _count_keys(heads, position)
                flops[position] += num_keys * 2 * spec.num_heads * (spec.key_size + spec.value_size)
                num_bytes[position] += num_keys * spec.values_per_token * self._cache_itemsize
                if indexer:  # which scores all of its own keys
                    values = count * ((position + 1) // (indexer.ratio or 1)) * indexer.head_size
                    flops[position] += 2 * indexer.num_heads * values
                    num_bytes[position] += values * self._cache_itemsize
        return flops, num_bytes

    def _weight_bytes(self, num_tokens: int) -> float:
        """With experts chosen at random."""
        return sum(size * (1 - (1 - use) ** num_tokens) for use, size in self._bytes_by_use.items())


def _count_keys(heads: HeadsConfig, position: int) -> int:
    """How many the token at that position attends to."""
    num_tokens, indexer = position + 1, heads.indexer
    reach = heads.window or num_tokens
    num_near = position % reach + 1 if heads.chunked_window else min(num_tokens, reach)
    if isinstance(heads, CompressedAttentionConfig) and heads.ratio:
        num_pools = num_tokens // heads.ratio
        return num_near + (min(num_pools, indexer.top_k) if indexer else num_pools)
    return min(num_near, indexer.top_k * (indexer.ratio or 1)) if indexer else num_near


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
    """The seconds that it took. Greedy, and never stopping early."""
    llm.frontend.may_sample_padding = False  # nobody reads these tokens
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
        if settings.arithmetic == "int8":
            return measure_hardware(ops.device, torch.int8)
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
    rounded = integer_types(settings.quantize, config.all_weights())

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
