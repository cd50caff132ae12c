"""Compiles the kernels that real models launch for a card, such as `90`, with no GPU.

Prints each one's name, registers, spilled bytes and shared memory. A script of its own, because a
process that has loaded Triton's interpreter cannot compile.
"""

import re
import sys
from dataclasses import replace
from functools import partial

import machine_code
import torch
import triton
from triton.backends.compiler import GPUTarget

from megarun.ops.cuda.backend import CudaOps
from megarun.ops.cuda.packed_linear import Rounded
from megarun.ops.types import (
    Activation,
    AttentionMetadata,
    AttentionSpec,
    Epilogue,
    Filters,
    History,
    LayerCache,
    Ngrams,
    Norm,
    PackedLinear,
    Penalties,
    Pooling,
    Recipe,
    Rotation,
    Routing,
    Runs,
    Scaling,
    Scan,
    Sinkhorn,
)

CARD = int(sys.argv[1])
SHARED_MEMORY_BYTES = 1024 * {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}[CARD]
# Attention parks a few addresses outside its inner loop. A spilled tile would be far more.
MAX_SPILLED_BYTES = 128
MAX_INSTRUCTIONS_A_WEIGHT, MAX_SCAN_INSTRUCTIONS = 6, 350  # the second for a token and warp
E4M3 = torch.float8_e4m3fn
GATED = Epilogue(Activation.SILU, gated=True)
LLAMA = AttentionSpec(32, 8, 128, 128, 0.1)
GEMMA = AttentionSpec(14, 2, 256, 256, 0.1, softcap=50.0, window=4096)
DEEPSEEK = AttentionSpec(128, 1, 576, 512, 0.1, latent=True)


class Driver:
    """As much of a driver as compiling needs, so that arguments are specialised as on a card."""

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", CARD, 32)


class CompilingOps(CudaOps):
    def launch(self, kernel, grid, *args, **options):
        super().launch({grid: partial(compile_and_check, kernel)}, grid, *args, **options)


def compile_and_check(kernel, *args, **options):
    compiled = kernel.warmup(*args, grid=(1,), **options)
    num_registers, spilled_bytes = machine_code.registers_and_spills(compiled)
    ptx = compiled.asm["ptx"]
    print(compiled.name, num_registers, spilled_bytes, compiled.metadata.shared, flush=True)
    assert compiled.metadata.shared <= SHARED_MEMORY_BYTES, options
    # Latent attention in fp32 fits a card with 99 KB only with one stage, which spills.
    is_cramped = compiled.name == "attend" and options["num_stages"] == 1
    # Its 64-row tile keeps the fold of earlier segments on the stack, outside the loop.
    parks_its_fold = options.get("values_are_keys") and options["tile_rows"] == 64
    assert spilled_bytes <= MAX_SPILLED_BYTES or is_cramped or parks_its_fold, options
    assert "tf32" not in ptx
    for parameter, value in zip(kernel.params, args, strict=False):
        if isinstance(value, int) and not parameter.is_constexpr:
            assert parameter.do_not_specialize, f"each {parameter.name} would compile it anew"
    if CARD < 90:
        return
    first_access = re.search(r"griddepcontrol\.wait|(ld|st|cp)\.\S*global", ptx)[0]
    assert first_access == "griddepcontrol.wait", "it would race with the kernel before"
    if CARD != 90:
        return
    named = dict(zip(kernel.arg_names, args, strict=False)) | options
    if compiled.name == "linear":
        check_product(compiled, named["weight"])
    if compiled.name == "linear" and named["scales"] is not None:
        check_rounded_product(compiled, named)
    if compiled.name == "attend" and "qkv" in named and named["qkv"].itemsize == 2:
        check_attention(compiled, named)
    if compiled.name == "scan":
        assert len(machine_code.inner_loop(compiled, "STG")) <= MAX_SCAN_INSTRUCTIONS


def check_rounded_product(compiled, named):
    loop = machine_code.inner_loop(compiled, "HMMA", "HGMMA")
    num_weights = named["tile_outputs"] * named["tile_depth"]
    assert len(loop) * 32 * named["num_warps"] <= MAX_INSTRUCTIONS_A_WEIGHT * num_weights, named
    assert machine_code.count(loop, "LDGSTS") and not machine_code.count(loop, "LDG"), named


def check_attention(compiled, named):
    loop = machine_code.inner_loop(compiled, "HMMA", "HGMMA")
    assert machine_code.count(loop, "HGMMA") and not machine_code.count(loop, "HMMA"), named
    assert not machine_code.count(loop, "LDL", "STL"), "it spills in its loop"
    # Masks are selects, which a tile off the diagonal branches past. A cap's division has its own.
    num_left = machine_code.count(machine_code.shortest_way(loop), "FSEL")
    assert num_left < machine_code.count(loop, "FSEL") if named["softcap"] else not num_left, named


def check_product(compiled, weight):
    """What the same bits in every tile rest on, and that loads overlap the arithmetic."""
    ptx, ttir = compiled.asm["ptx"], compiled.asm["ttir"]
    if weight.dtype == E4M3:
        assert re.search(r"wgmma\S+e4m3\.e4m3", ptx) and "mma.sync" not in ptx
    if "scf.for" in ttir:
        assert "cp.async" in ptx
    else:
        start = re.search(r"tt\.dot %\w+, %\w+, (%\w+)", ttir)[1]
        assert f"{start} = arith.constant dense<0.0" in ttir, "the sum starts from the bias"


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def multiply(ops, rows, width, recipe=None, groups=1):
    weight, scaling = empty(groups, width, 4096, dtype=ops.dtype), None
    if recipe is not None:
        factors = empty(groups, width, 128 if recipe == Recipe.MXFP8 else 1)
        weight, scaling = empty(*weight.shape, dtype=E4M3), Scaling(recipe, factors, empty(groups))
    bounds = empty(groups + 1, dtype=torch.int32) if groups > 1 else None
    matrices = PackedLinear(weight, None, width, GATED, scaling=scaling)
    x = empty(rows, 4096, dtype=ops.dtype)
    if bounds is None:
        ops.linear(x, matrices)
    else:
        ops.linear_of_rows(x, empty(rows, dtype=torch.int32), matrices, bounds)


def rounded(groups, width, depth, word):
    codes = empty(groups, width, depth // (8 if word == torch.int32 else 1), dtype=word)
    scales = empty(groups, width, depth // 32, dtype=torch.bfloat16)
    return Rounded(codes, None, width, GATED, scales, depth, False)


def attend(ops, spec, cache_dtype=None, slopes=None):
    stores = [empty(4, *shape, dtype=cache_dtype or ops.dtype) for shape in ops.cache_shapes(spec)]
    qkv = empty(1, (spec.num_heads + 2 * spec.num_kv_heads) * spec.key_size, dtype=ops.dtype)
    metadata = AttentionMetadata(*[empty(4, 4, dtype=torch.int32)] * 4)
    how = empty(1, 64), LayerCache(stores[0], stores[-1]), metadata, spec, slopes
    ops.attend(qkv, *how)
    ops.norm_and_attend(qkv, Norm(empty(1, spec.key_size), None, 1e-6, False), *how)


def launch_what_varies_with_the_type(ops):
    multiply(ops, 1, 4096)
    multiply(ops, 4096, 28672)
    multiply(ops, 4096, 28672, groups=8)
    multiply(ops, 1, 4096, Recipe.ROWWISE)
    multiply(ops, 4096, 28672, Recipe.ROWWISE)
    shallow = PackedLinear(empty(1, 64, 16, dtype=ops.dtype), empty(1, 64), 64, Epilogue())
    ops.linear(empty(1, 16, dtype=ops.dtype), shallow)
    attend(ops, LLAMA)
    x = empty(4, 5120, dtype=ops.dtype)
    ops.norm(empty(4, 5120), Norm(empty(5120), empty(5120), 1e-5, True), x)
    ops.norm_heads(x, Norm(empty(36, 128), None, 1e-6, False))
    ops.combine(x, empty(4, 8, dtype=torch.int32), empty(4, 8))


def launch_newer_layers(ops):
    attend(ops, replace(LLAMA, window=8192, chunked=True), slopes=empty(32))
    attend(ops, LLAMA, E4M3)
    attend(ops, LLAMA, torch.float16)
    x, runs = empty(4, 8192), Runs(empty(4, 4, dtype=torch.int32))
    ops.gate(empty(4, 4096, dtype=ops.dtype), x[:, :32], Activation.SIGMOID, empty(32))
    ops.glu(x, Activation.QUICK_GELU, 7.0, 1.0)
    ops.convolve(x, empty(4, 6144), empty(6144), empty(2, 3, 6144), runs)
    for rates, skip in (None, empty(32)), (x[:, 32:64], None):
        scan = Scan(16, 128, 0.0, empty(32), empty(32), skip)
        ops.scan(x, x[:, :32], rates, scan, empty(2, 32, 4, 128, 32), runs)


def launch_sparse_attention(ops, cache_dtype):
    """With the sizes of DeepSeek V3.2, V4 and Qwen4-Exp."""
    metadata = AttentionMetadata(*[empty(4, 4, dtype=torch.int32)] * 4)
    x, index = empty(1, 129 * 576, dtype=ops.dtype), AttentionSpec(64, 1, 128, 0, 1.0, top_k=2048)
    keys = empty(4, 64, 128, dtype=cache_dtype)
    ops.store_rows(x, keys, metadata.slots, 4)
    selected = ops.select_keys(x, empty(1, 64), keys, metadata, index)
    pools, blocks = (
        replace(DEEPSEEK, key_size=512, ratio=4),
        AttentionSpec(16, 2, 256, 256, 0.1, run=4),
    )
    for spec in DEEPSEEK, pools, blocks:
        rows = empty(4, 64 // spec.ratio, spec.values_per_token, dtype=cache_dtype)
        near = ops.attend_selected(x, rows, metadata, spec) if spec is pools else None
        ops.attend_selected(x, rows, metadata, spec, selected, near)


def launch_rarer_layers(ops):
    x, indices = empty(4, 16384), empty(4, 4, dtype=torch.int32)
    scan = Scan(32, 128, 0.0, empty(32), empty(4096), None, decays_by_key=True)
    ops.scan(x, x[:, :4096], x[:, :32], scan, empty(2, 32, 4, 128, 32), Runs(indices))
    ops.xielu(empty(4, 14336, dtype=ops.dtype), empty(4))
    ops.rotate(empty(4, 32768, dtype=ops.dtype), empty(4, 64), Rotation(64, 512, True, True))
    for pooling in Pooling(512, 4, empty(4, 1024)), Pooling(512, 128, empty(128, 512)):
        ops.pool(empty(4, 64, 2048), AttentionMetadata(*[indices] * 4), pooling)
    weights = ops.stream_weights(
        x, empty(4, 24), Sinkhorn(4, empty(3), empty(24), 20, 1e-6, 1e-6, True)
    )
    ops.read_streams(x, weights[:, :4])
    ops.write_streams(x, empty(4, 4096, dtype=ops.dtype), weights[:, 4:])
    ops.match_streams(x, x, 4)
    ops.weigh_experts(empty(4, 256), indices, Routing(6, sqrt_softplus=True))
    wide = empty(16, dtype=torch.int64)
    ops.hash_ngrams(indices, Ngrams(wide, wide, wide, 1), empty(2, 2), Runs(indices))


def launch_wide_heads(ops):
    attend(ops, replace(LLAMA, num_kv_heads=32, key_size=64, value_size=64))
    attend(ops, GEMMA)
    attend(ops, DEEPSEEK)


def launch_the_rest(ops):
    for rows, width in [(1, 2048), (1, 28672)]:
        multiply(ops, rows, width)
    for recipe in (None, Recipe.ROWWISE):
        for rows in (64, 128, 256, 512):
            multiply(ops, rows, 4096, recipe)
    ragged = Epilogue(Activation.GELU, softcap=30.0, in_float32=True)
    experts = PackedLinear(empty(60, 1401, 600, dtype=ops.dtype), empty(60, 1401), 1401, ragged)
    ops.linear(empty(8, 600, dtype=ops.dtype), experts, empty(61, dtype=torch.int32))
    for recipe in Recipe:
        multiply(ops, 8, 1536, recipe, groups=128)
    attend(ops, replace(LLAMA, key_size=80, value_size=80))

    logits, indices = empty(4, 128256), empty(4, 8, dtype=torch.int32)
    ops.route(empty(4, 60), None, Routing(4))
    ops.route_and_sort(empty(4, 256), empty(256), Routing(8, True, True, 2.5, 8, 4, 2), range(64))
    doubles = empty(4, 4, dtype=torch.float64)
    ops.log_sum_exp(logits)
    ops.filter_logits(logits, Filters(empty(4), indices, empty(4), empty(4)))
    ops.penalize(logits, History(indices, indices), Penalties(indices, doubles, indices, doubles))
    ops.argmax(logits)
    ops.mask_logits(logits, indices, empty(4, 16032, dtype=torch.uint8))
    ops.sort_by_expert(indices, range(64, 128))
    ops.add_in_order(empty(8, 4, 8192, dtype=ops.dtype))
    attend(ops, AttentionSpec(64, 4, 192, 128, 0.1))
    attend(ops, DEEPSEEK, E4M3)
    for word in torch.int8, torch.int32:
        ops.embed(indices, rounded(1, 4096, 4096, word))
        for rows, width in (1, 4096), (1, 28672), (64, 4096), (4096, 28672):
            x, addend = empty(rows, 4096, dtype=ops.dtype), empty(rows, width)
            ops.linear(x, rounded(1, width, 4096, word), addend=addend)
    gpt_oss = replace(rounded(128, 5760, 2880, torch.int32), is_mxfp4=True)
    for rows in 4, 32768:
        sources, bounds = empty(rows, dtype=torch.int32), empty(129, dtype=torch.int32)
        ops.linear_of_rows(empty(rows // 4, 2880, dtype=ops.dtype), sources, gpt_oss, bounds)
    ops.add_noise(logits, indices)
    ops.has_fp8_units = False
    multiply(ops, 1, 4096, Recipe.ROWWISE)


if __name__ == "__main__":
    triton.runtime.driver.set_active(Driver())
    for dtype in ("bfloat16", "float32", *["float16"] * (CARD == 90)):
        ops = CompilingOps(torch.device("meta"), getattr(torch, dtype))
        ops.card = ops.card._replace(capability=divmod(CARD, 10), shared_bytes=SHARED_MEMORY_BYTES)
        ops.has_fp8_units = CARD >= 89
        ops.launches_early = CARD >= 90
        launch_what_varies_with_the_type(ops)
        if dtype != "float16":  # which takes the same tiles as bfloat16
            launch_wide_heads(ops)
        if dtype != "float16" and CARD in (86, 90):  # the least shared memory, and the most checks
            launch_sparse_attention(ops, ops.dtype)
        if dtype == "bfloat16":
            launch_newer_layers(ops)
        if dtype == "bfloat16" and CARD == 90:
            launch_the_rest(ops)
            launch_sparse_attention(ops, E4M3)
            launch_rarer_layers(ops)
