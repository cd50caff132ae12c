"""Times megarun, llama.cpp, OpenVINO and transformers on this CPU.

The engines take turns on the same prompts, so that a noisy machine slows them alike.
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
from pathlib import Path
from unittest import mock

from contestant import Contestant

from megarun.checkpoint.loader import open_checkpoint
from megarun.jobs.bench import USUAL_WORKLOADS, WORKLOADS
from megarun.ops.cpu.target import HAS_BFLOAT16

VARIANTS = {
    "megarun": {},
    "megarun arithmetic=bfloat16": {"arithmetic": "bfloat16"},
    "megarun int8": {"quantize": "int8"},
    "megarun int8 arithmetic=int8": {"quantize": "int8", "arithmetic": "int8"},
    "megarun int4": {"quantize": "int4"},
    "megarun int4 arithmetic=int8": {"quantize": "int4", "arithmetic": "int8"},
}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peer-python", help="one that has llama-cpp-python and openvino-genai")
    parser.add_argument(
        "--gguf", nargs="+", default=[], type=Path, help="the same model, as NAME-TYPE.gguf"
    )
    parser.add_argument(
        "--no-repack", action="store_true", help="for a llama.cpp whose AMX code crashes on Q types"
    )
    parser.add_argument("--transformers", action="store_true", help="time it too")
    parser.add_argument("--only", default="", help="time the engines with this in their names")
    parser.add_argument("--no-starts", action="store_true", help="do not time starting")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if bool(args.peer_python) != bool(args.gguf):
        parser.error("--peer-python and --gguf go together")
    return args


def entrants(args, checkpoint):
    """How to start each. They get the model's folder, so that none waits for the hub."""
    start = partial(Contestant, model=checkpoint.path, vocab_size=checkpoint.config.vocab_size)
    found = {
        name: partial(start, "Megarun", device="cpu", speculate="off", **settings)
        for name, settings in VARIANTS.items()
    }
    for file in args.gguf:
        kind = file.stem.rpartition("-")[2]
        repack = not (args.no_repack and kind.startswith("q"))
        peer = partial(start, model=file, python=args.peer_python, num_threads=args.threads)
        found[f"llama.cpp {kind}"] = partial(peer, "LlamaCpp", repack=repack)
        for precision in ["f32", *["bf16"] * HAS_BFLOAT16] * (kind == "f16"):
            found[f"OpenVINO {precision}"] = partial(peer, "OpenVino", precision=precision)
    if args.transformers:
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
    workloads = {name: WORKLOADS[name].within(context_length) for name in USUAL_WORKLOADS["cpu"]}
    starters = entrants(args, checkpoint)
    print(f"{'tokens/s':28}" + "".join(f"{name:>10}" for name in workloads))
    chosen = {name: start for name, start in starters.items() if args.only in name}
    for engine, speeds in time_workloads(chosen, workloads, args.rounds).items():
        print(f"{engine:28}" + "".join(f"{speed:10.1f}" for speed in speeds), flush=True)
    if args.no_starts:
        return
    bare, warm, cold = time_starts(starters["megarun"], args.rounds)
    print(f"import torch takes {bare:.2f} s. From process start to megarun's first token:")
    for caches, seconds in ("warm", warm), ("empty", cold):
        print(f"{seconds:.2f} s ({seconds / bare:.2f}x) with {caches} caches")


if __name__ == "__main__":
    main()
