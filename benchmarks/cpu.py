"""Times megarun against llama.cpp, ik_llama.cpp, OpenVINO, vLLM and transformers on this CPU.

Engines that round the same things form a class. They take turns on the same prompts, so that a
noisy machine slows them alike.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from unittest import mock

from contestant import Contestant

from megarun.checkpoint.loader import open_checkpoint
from megarun.jobs.bench import USUAL_WORKLOADS, WORKLOADS, Lengths, Workload
from megarun.ops.cpu.target import HAS_BFLOAT16

# By the GGUF type that the class's peers read.
SETTINGS = {
    "f16": {},
    "bf16": {"arithmetic": "bfloat16"},
    "q8_0": {"quantize": "int8", "arithmetic": "int8"},
    "q4_0": {"quantize": "int4", "arithmetic": "int8"},
}
DOCUMENT = Workload([Lengths(1900, 64)])


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--gguf", help="the same model, as GGUF-f16.gguf, GGUF-q8_0.gguf and so on")
    parser.add_argument("--peer-python", help="one that has llama-cpp-python and openvino-genai")
    parser.add_argument("--vllm-python", help="one that has vLLM's CPU build")
    parser.add_argument("--ik-bench", help="ik_llama.cpp's llama-batched-bench")
    parser.add_argument(
        "--no-repack", action="store_true", help="for a llama.cpp whose AMX code crashes on Q types"
    )
    parser.add_argument("--transformers", action="store_true", help="time it too")
    parser.add_argument("--classes", nargs="*", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--no-starts", action="store_true", help="do not time starting")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if bool(args.peer_python or args.ik_bench) != bool(args.gguf):
        parser.error("--gguf goes with --peer-python or --ik-bench")
    return args


def entrants(args, checkpoint, kind):
    """How to start each of a class. They get the model's folder, so that none waits for the hub."""
    start = partial(Contestant, model=checkpoint.path, vocab_size=checkpoint.config.vocab_size)
    on_gguf = partial(start, model=f"{args.gguf}-{kind}.gguf", num_threads=args.threads)
    found = {"megarun": partial(start, "Megarun", device="cpu", speculate="off", **SETTINGS[kind])}
    if args.ik_bench:
        # Repacking would turn f16 into bf16.
        how = {"program": args.ik_bench, "repack": kind != "f16"}
        found["ik_llama.cpp"] = partial(on_gguf, "IkLlamaCpp", **how)
    if args.peer_python:
        peer = partial(on_gguf, python=args.peer_python)
        repack = not (args.no_repack and kind.startswith("q"))
        found["llama.cpp"] = partial(peer, "LlamaCpp", repack=repack)
        openvino = partial(peer, "OpenVino", model=f"{args.gguf}-f16.gguf")
        if kind == "f16":
            found["OpenVINO"] = partial(openvino, precision="f32")
        elif kind == "bf16" and HAS_BFLOAT16:
            found["OpenVINO"] = partial(openvino, precision="bf16")
    if args.vllm_python and kind == "bf16":
        found["vLLM"] = partial(start, "Vllm", python=args.vllm_python)
    if args.transformers and kind == "f16":
        found["transformers"] = partial(start, "Transformers", device="cpu", dtype="float32")
    return found


def time_workloads(starters, workloads, rounds):
    """The median tokens per second, by engine and then by workload."""
    speeds = {engine: {name: [] for name in workloads} for engine in starters}
    with ExitStack() as stack:
        running = {engine: stack.enter_context(start()) for engine, start in starters.items()}
        for contestant in running.values():
            contestant.start_seconds()
        for seed in range(1, 1 + rounds):
            for name, workload in workloads.items():
                for engine, contestant in running.items():
                    seconds = contestant.seconds(workload, seed)
                    speeds[engine][name].append(workload.num_tokens / seconds)
    return {engine: list(map(statistics.median, own.values())) for engine, own in speeds.items()}


def print_class(kind, workloads, speeds):
    print(f"\n{kind + ', tokens/s':16}" + "".join(f"{name:>20}" for name in workloads))
    for engine, own in speeds.items():
        print(f"{engine:16}" + "".join(f"{speed:20.1f}" for speed in own))
    if peers := [engine for engine in speeds if engine != "megarun"]:
        cells = []
        for column, own in enumerate(speeds["megarun"]):
            speed, fastest = max((speeds[peer][column], peer) for peer in peers)
            cells.append(f"{own / speed:.2f}x {fastest}")
        print(f"{'over the fastest':16}" + "".join(f"{cell:>20}" for cell in cells), flush=True)


def time_starts(start_megarun, rounds):
    def import_torch():
        began = time.perf_counter()
        subprocess.run([sys.executable, "-c", "import os, torch; os._exit(0)"], check=True)
        return time.perf_counter() - began

    def first_token():
        with start_megarun() as contestant:
            return contestant.start_seconds()

    def with_empty_caches():
        with (
            tempfile.TemporaryDirectory() as empty,
            mock.patch.dict(os.environ, NUMBA_CACHE_DIR=empty),
        ):
            return first_token()

    times = [(import_torch(), first_token(), with_empty_caches()) for _ in range(rounds)]
    return map(statistics.median, zip(*times, strict=True))


def main():
    args = parse_arguments()
    os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(args.threads))
    checkpoint = open_checkpoint(args.model)
    context_length = checkpoint.config.context_length
    workloads = {name: WORKLOADS[name] for name in USUAL_WORKLOADS["cpu"]} | {"document": DOCUMENT}
    workloads = {name: workload.within(context_length) for name, workload in workloads.items()}
    for kind in args.classes:
        speeds = time_workloads(entrants(args, checkpoint, kind), workloads, args.rounds)
        print_class(kind, workloads, speeds)
    if args.no_starts:
        return
    bare, warm, cold = time_starts(entrants(args, checkpoint, "f16")["megarun"], args.rounds)
    print(f"\nimport torch takes {bare:.2f} s. From process start to megarun's first token:")
    for caches, seconds in ("warm", warm), ("empty", cold):
        print(f"{seconds:.2f} s ({seconds / bare:.2f}x) with {caches} caches")


if __name__ == "__main__":
    main()
