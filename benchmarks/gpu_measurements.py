"""The stages of `gpu.py` that use the card themselves: gpu_measurements.py NAME."""

import logging
import sys
import time
from dataclasses import replace
from functools import partial
from unittest import mock

import torch

from megarun.checkpoint.random_shapes import SHAPES, with_random_weights
from megarun.engine.runner.builder import build_engine
from megarun.jobs import bench
from megarun.jobs.bench import Lengths, Workload
from megarun.llm import LLM
from megarun.model.layers.mla import MlaConfig
from megarun.model.rope import Rotary
from megarun.ops.cuda import launcher
from megarun.ops.cuda.backend import CudaOps
from megarun.ops.types import AttentionMetadata, AttentionSpec, Epilogue, LayerCache, Runs, Scan
from megarun.self_check import load_proven
from megarun.settings import Settings
from megarun.tensors import in_memory

CARD = torch.device("cuda", 0)
IS_REHEARSAL = torch.cuda.get_device_name(CARD).startswith("Simulated")
REPEATS = 1 if IS_REHEARSAL else 10
LONG = 64 if IS_REHEARSAL else 8192  # tokens, in a kernel's prompt

MLA = MlaConfig(
    num_heads=16,  # DeepSeek V3's, on one of eight ranks
    head_size=192,
    rotary=Rotary(64),
    q_lora_rank=1536,
    kv_lora_rank=512,
    rotary_size=64,
    value_size=128,
)
LLAMA = SHAPES["llama3-8b"]
LATENT = replace(LLAMA, layers=((MLA, LLAMA.layers[0][1]),) * 8, context_length=32768)
# Each has settings, and its workloads with the share of the limit that is aimed at, if any.
MODELS = {
    "8b": (LLAMA, {}, {"request": 0.9, "crowd": 0.75, "scoring": 0.8, "long": None}),
    "1b": (SHAPES["llama3-1b"], {}, {"request": 0.7, "crowd": None}),
    "8b-int4": (LLAMA, {"quantize": "int4"}, {"request": 0.7, "scoring": None}),
    "8b-fp8": (LLAMA, {"fp8": "rowwise"}, {"request": None, "scoring": None}),
    "experts": (SHAPES["qwen3-30b-a3b"], {}, {"request": 0.6, "scoring": None}),
    "latent": (LATENT, {}, {"request": None, "prompt32k": None}),
    "hybrid": (SHAPES["hybrid-150m"], {}, {"request": None, "long": None}),
}
HEADS = {
    "128": AttentionSpec(32, 8, 128, 128, 0.09),
    "256": AttentionSpec(16, 2, 256, 256, 0.06),
    "MLA": AttentionSpec(16, 1, 576, 512, 0.07, latent=True),
}


def microseconds(ops, work):
    """Of one run in a graph, which hides the host's time."""
    _, replay = ops.record(lambda: [work() for _ in range(REPEATS)])
    replay()
    torch.cuda.synchronize()
    start = time.perf_counter()
    replay()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / REPEATS * 1e6


def sweep_matmul(ops, dtype, width, depth):
    """Runs take turns among copies of the matrix, so that the L2 cache holds none of them."""
    weight = torch.randn(width, depth, dtype=ops.dtype)
    packed = ops.pack([in_memory(weight)], [], Epilogue(), dtype)
    copies = [replace(packed, weight=packed.weight.clone()) for _ in range(REPEATS)]
    plain = [weight.to(CARD) for _ in range(REPEATS)]
    few, many = launcher.FOR_FEW_ROWS, launcher.FOR_MANY_ROWS
    if dtype != ops.dtype:
        few, many = launcher.FOR_FEW_ROUNDED_ROWS, launcher.FOR_MANY_ROUNDED_ROWS

    def timed(multiply, x, matrices):
        turns = iter(matrices * 2)  # a recording runs the work twice
        return microseconds(ops, lambda: multiply(x, next(turns)))

    for num_rows in (1, LONG) if IS_REHEARSAL else (1, 64, 256, LONG):
        x = torch.randn(num_rows, depth, dtype=ops.dtype).to(CARD)
        cublas = timed(torch.nn.functional.linear, x, plain)
        own, expected = timed(ops.linear, x, copies), ops.linear(x, packed)
        others, is_exact = {}, True
        for tile in few if num_rows <= 16 else many:
            with mock.patch.object(launcher, "for_product", return_value=tile):
                others[tile] = timed(ops.linear, x, copies)
                is_exact &= torch.equal(ops.linear(x, packed), expected)
        best = min(others, key=others.get)
        print(
            f"{dtype} {num_rows} x {width} x {depth}: {own:.0f} us, {cublas / own:.2f}x cuBLAS;"
            f" best tile {tuple(best)}, {others[best]:.0f} us{'' if is_exact else '; BITS DIFFER'}"
        )


def time_attention(ops, name, spec):
    ints = partial(torch.tensor, dtype=torch.int32, device=CARD)
    step, num_blocks = ops.tile_tokens(spec), LONG // ops.block_size
    tiles = [(at, min(step, LONG - at), at, 0) for at in range(0, LONG, step)]
    places = ints(range(LONG))
    metadata = AttentionMetadata(places, places, ints(tiles), ints([range(num_blocks)]))
    stores = [places.new_empty(num_blocks, *it, dtype=ops.dtype) for it in ops.cache_shapes(spec)]
    size = spec.num_heads * spec.key_size + spec.values_per_token
    qkv = torch.randn(LONG, size, dtype=ops.dtype).to(CARD)
    cache = LayerCache(stores[0], stores[-1])
    taken = microseconds(ops, partial(ops.attend, qkv, None, cache, metadata, spec))
    flops = LONG**2 * spec.num_heads * (spec.key_size + spec.value_size)
    print(f"attention, heads of {name}, {LONG} tokens: {flops / taken / 1e6:.0f} TFLOP/s")


def time_scan(ops):
    """Qwen3-Next's gated delta net."""
    qkv, gates = (torch.randn(LONG, 8192) * 0.05).to(CARD), torch.randn(LONG, 64).to(CARD)
    scan = Scan(16, 128, 0.0, qkv.new_zeros(32), qkv.new_zeros(32), None)
    runs = Runs(torch.tensor([[0, LONG, -1, 0]], dtype=torch.int32, device=CARD))
    work = partial(ops.scan, qkv, gates[:, :32], gates[:, 32:], scan)
    taken = microseconds(ops, partial(work, qkv.new_empty(1, 32, 4, 128, 32), runs))
    print(f"scan, {LONG} tokens: {taken / LONG:.2f} us a token")


def time_kernels():
    ops = CudaOps(CARD, torch.bfloat16)
    for name, spec in HEADS.items():
        time_attention(ops, name, spec)
    time_scan(ops)
    for dtype in torch.bfloat16, torch.int4, torch.int8:
        for shape in [(64, 64)] if IS_REHEARSAL else [(6144, 4096), (28672, 4096), (4096, 14336)]:
            sweep_matmul(ops, dtype, *shape)


def shrunk(config):
    """A sublayer of each kind that it has."""
    sizes = {"mlp_size": 64, "size": 32, "num_experts": 8}
    kinds = {type(sublayer): sublayer for layer in config.layers for sublayer in layer}.values()
    layer = [replace(it, **{n: sizes[n] for n in sizes.keys() & vars(it)}) for it in kinds]
    return replace(config, layers=(tuple(layer),), hidden_size=64, vocab_size=64, context_length=5)


def load(config, settings):
    """A step down would be timed as if it were megarun, so it is named."""
    checkpoint = with_random_weights("random", config)

    def start(chosen):
        if chosen != settings:
            print("STEPPED DOWN: what follows is not the default path")
        return LLM(checkpoint, build_engine(checkpoint, chosen), False)

    return load_proven(start, settings)


def run_tiny_models():
    settings = Settings(device="cuda", graphs=False, kernels="tuned", cache_tokens=1024)
    settings = settings.replace(max_batch_size=2, max_step_tokens=2 if IS_REHEARSAL else 8)
    for name in ("experts",) if IS_REHEARSAL else ("8b-int4", "experts", "latent", "hybrid"):
        config, own, _ = MODELS[name]
        load(shrunk(config), settings.replace(**own)).close()
        print(f"{name}, shrunk: the self-check passed")


def time_model(config, own, aims):
    settings = Settings(device="cuda", kernels="tuned", speculate="off", **own)
    bench.WORKLOADS["prompt32k"] = Workload([Lengths(32000, 1)])
    if IS_REHEARSAL:
        config = shrunk(config)
        settings = settings.replace(max_batch_size=2, max_step_tokens=2, cache_tokens=1024)
        bench.WORKLOADS.update(dict.fromkeys(aims, Workload([Lengths(2, 2)])))
        bench.measure_hardware = lambda *_: bench.Hardware("simulated", 1e9, 1e9, "bfloat16")
    report = bench.run_bench(partial(load, config), settings, list(aims), 2, time.perf_counter())
    card = bench.Hardware(**report["hardware"])
    rates = f"{card.bytes_per_second / 1e9:,.0f} GB/s, {card.flops_per_second / 1e12:,.0f} TFLOP/s"
    print(f"{card.name}: {rates}; {report['startup_seconds']:.0f} s to the first token")
    for name, speed in report["workloads"].items():
        aim = f" (aim {aims[name]:.0%})" if aims[name] else ""
        rate, share = speed["tokens_per_second"], speed["share_of_limit"]
        print(f"{name}, {speed['requests']}: {rate:,.0f} tokens/s, {share:.0%} of the limit{aim}")


if __name__ == "__main__":
    logging.basicConfig()
    stages = {name: partial(time_model, *model) for name, model in MODELS.items()}
    {"kernels": time_kernels, "tiny": run_tiny_models, **stages}[sys.argv[1]]()
