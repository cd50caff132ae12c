"""Times megarun, transformers and llama.cpp on this CPU, and draws the README's chart.

The engines take turns on the same prompts, so that a noisy machine slows them alike.
"""

import argparse
import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from contestant import Contestant
from cpu_chart import draw

from megarun.checkpoint.opening import open_checkpoint
from megarun.jobs.bench.workloads import USUAL_WORKLOADS, WORKLOADS

# How many times faster megarun should be: than the better peer, and at starting than transformers.
BARS = {"single": 1.2, "batch16": 1.5, "prompt": 1.1}
START_BAR = 2.0


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--llama-python", help="a Python that has llama-cpp-python")
    parser.add_argument("--gguf", help="the same model in 16 bits, for llama.cpp")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="where to draw it, such as docs/cpu.svg")
    args = parser.parse_args()
    if bool(args.llama_python) != bool(args.gguf):
        parser.error("--llama-python and --gguf go together")
    return args


def entrants(args, checkpoint):
    """How to start each. They get the model's folder, so that none waits for the hub."""
    start = partial(Contestant, model=checkpoint.path, vocab_size=checkpoint.config.vocab_size)
    found = {
        "megarun": partial(start, "Megarun", device="cpu"),
        "transformers": partial(start, "Transformers", device="cpu", dtype="float32"),
    }
    if args.gguf:
        found["llama.cpp"] = partial(
            start, "LlamaCpp", model=args.gguf, python=args.llama_python, num_threads=args.threads
        )
    return found


def time_starts(starters, repeats):
    """The first round only warms the caches of files and of compiled code."""
    seconds = {name: [] for name in starters}
    for _ in range(1 + repeats):
        for name, start in starters.items():
            with start() as contestant:
                seconds[name].append(contestant.start_seconds())
    return {name: min(times[1:]) for name, times in seconds.items()}


def time_workloads(starters, workloads, repeats):
    """The best tokens per second, by workload and then by engine."""
    speeds = {name: dict.fromkeys(starters, 0.0) for name in workloads}
    with ExitStack() as stack:
        running = {engine: stack.enter_context(start()) for engine, start in starters.items()}
        for contestant in running.values():
            contestant.start_seconds()
        for seed in range(repeats):
            for name, workload in workloads.items():
                for engine, contestant in running.items():
                    speed = workload.num_tokens / contestant.seconds(workload, seed)
                    speeds[name][engine] = max(speeds[name][engine], speed)
    return speeds


def print_table(speeds, starts):
    def row(label, figures, lead, bar):
        cells = "".join(f"{figure:14.2f}" for figure in figures.values())
        print(f"{label:20}{cells}{lead:7.2f}x  {bar}x {'met' if lead >= bar else 'MISSED'}")

    print(" " * 20 + "".join(f"{engine:>14}" for engine in starts) + "    lead  bar")
    for name, by_engine in speeds.items():
        ours, *peers = by_engine.values()
        row(f"{name}, tokens/s", by_engine, ours / max(peers), BARS[name])
    row("start, s", starts, starts["transformers"] / starts["megarun"], START_BAR)
    if "llama.cpp" not in starts:
        print("llama.cpp was not run, so these leads are over transformers alone.")


def main():
    args = parse_arguments()
    os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(args.threads))
    checkpoint = open_checkpoint(args.model)
    context_length = checkpoint.config.context_length
    workloads = {name: WORKLOADS[name].within(context_length) for name in USUAL_WORKLOADS["cpu"]}
    starters = entrants(args, checkpoint)
    starts = time_starts(starters, args.repeats)
    speeds = time_workloads(starters, workloads, args.repeats)
    print_table(speeds, starts)
    if args.chart:
        panels = {f"{workloads[name].description}\ntokens/s": speeds[name] for name in speeds}
        panels["start to first token\nseconds, lower is better"] = starts
        draw(f"{Path(args.model).name}, {args.threads} CPU threads", panels, args.chart)


if __name__ == "__main__":
    main()
