"""Runs the `gpu` tests and times every GPU bar, with transformers as the peer.

It downloads nothing, needs 20 GB of temporary disk, and stops what cannot finish in the time given.
Exits 1 unless the tests pass and every bar is met.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from contestant import Contestant

from megarun.checkpoint.random_shapes import SHAPES, random_checkpoint
from megarun.jobs.bench import WORKLOADS, Costs, Lengths, Workload, measure_hardware
from megarun.jobs.export import export_checkpoint

MODELS = {"8B": "llama3-8b", "1B": "llama3-1b"}
SHARE_BARS = {"8B": {"request": 0.8, "crowd": 0.7, "scoring": 0.78}, "1B": {"request": 0.6}}
FP8_BARS = {"request": 1.4, "scoring": 1.3}
START_BAR_SECONDS = 20
TESTS_SHARE_OF_TIME = 0.35
# Collecting the others would need the server's libraries, and Ray.
GPU_TESTS = "tests/ops", "tests/engine"
REPEATS = {"request": 3, "crowd": 2, "scoring": 3}  # the first also records graphs


class Trial:
    def __init__(self, folder, seconds, is_rehearsal):
        self.folder, self.deadline = folder, time.monotonic() + seconds
        self.device, self.dtype = ("cpu", "float32") if is_rehearsal else ("cuda", "bfloat16")
        self.shapes = dict.fromkeys(MODELS, "tiny") if is_rehearsal else MODELS
        context_length = SHAPES[self.shapes["8B"]].context_length
        self.workloads = {name: WORKLOADS[name].within(context_length) for name in REPEATS}
        self.ours = {}  # seconds, by size and workload
        self.verdicts = []

    @property
    def seconds_left(self):
        return max(0, self.deadline - time.monotonic())

    def record(self, check, finding, is_met):
        self.verdicts.append((is_met, f"{'met' if is_met else 'MISSED':7}{check:34}{finding}"))
        print(self.verdicts[-1][1], flush=True)

    @contextmanager
    def stage(self, name):
        """One that fails or runs out of time is a miss, and the others go on."""
        try:
            yield
        except (TimeoutError, ChildProcessError) as error:
            print(error)
            self.record(name, "out of time" if isinstance(error, TimeoutError) else "failed", False)

    @contextmanager
    def start(self, engine, size, **keywords):
        """Gives the engine and its seconds to the first token."""
        model, vocab_size = self.folder / size, SHAPES[self.shapes[size]].vocab_size
        keywords |= {"device": self.device, "dtype": self.dtype}
        with Contestant(engine, model, vocab_size, **keywords) as contestant:
            yield contestant, contestant.start_seconds(self.seconds_left)

    def best_seconds(self, contestant, name):
        run = partial(contestant.seconds, self.workloads[name])
        return min(run(seed, self.seconds_left) for seed in range(REPEATS[name]))

    def excerpt(self, name):
        workload = self.workloads[name]
        requests = workload.requests[:4] if workload.is_scoring else workload.requests
        return Workload([Lengths(num_in, min(num_out, 24)) for num_in, num_out in requests])

    def show_profile(self, contestant, name):
        excerpt = self.excerpt(name)
        print(excerpt.description, contestant.profile(excerpt, -1, self.seconds_left), sep="\n")

    def speed(self, name, seconds):
        return f"{self.workloads[name].num_tokens / seconds:,.0f} tokens/s"


def prepare_models(trial):
    """Writes them, and fills Triton's cache with the kernels that the workloads need."""
    for size, shape in trial.shapes.items():
        export_checkpoint(random_checkpoint(shape), trial.folder / size)
    for fp8, names in [(None, SHARE_BARS["8B"]), ("rowwise", FP8_BARS)]:
        starting = trial.start("Megarun", "8B", fp8=fp8, cache_tokens=1 << 17)
        with trial.stage("compiling for 8B"), starting as (megarun, _):
            for name in names:
                megarun.seconds(trial.excerpt(name), 0, trial.seconds_left)


def run_tests_and_prepare_models(trial):
    """At once: both mostly compile, and neither is timed."""
    stop_at = time.monotonic() + TESTS_SHARE_OF_TIME * trial.seconds_left
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "-q", "--tb=line", *GPU_TESTS]
    command += ["--numprocesses", str(min(12, len(os.sched_getaffinity(0)) * 3 // 4))]
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], start_new_session=True) as tests:
        try:
            prepare_models(trial)
            status = tests.wait(stop_at - time.monotonic())
            trial.record("gpu tests", f"pytest exited with {status}", status == 0)
        except subprocess.TimeoutExpired:
            trial.record("gpu tests", "out of time; compiled kernels are kept for a rerun", False)
        finally:
            if tests.poll() is None:
                os.killpg(tests.pid, signal.SIGKILL)


def time_megarun(trial, size, hardware):
    costs = Costs(SHAPES[trial.shapes[size]], lambda name: 2, cache_itemsize=2)
    with trial.stage(f"{size} on megarun"), trial.start("Megarun", size) as (megarun, _):
        for name, bar in SHARE_BARS[size].items():
            seconds = trial.ours[size, name] = trial.best_seconds(megarun, name)
            share = costs.least_seconds(trial.workloads[name], hardware) / seconds
            finding = f"{trial.speed(name, seconds)}, {share:.0%} of the limit; bar {bar:.0%}"
            trial.record(f"{size} {name}", finding, share >= bar)
            if share < bar:
                trial.show_profile(megarun, name)


def time_start(trial):
    check = "8B start to first token"
    with trial.stage(check), trial.start("Megarun", "8B") as (_, seconds):
        finding = f"{seconds:.1f} s; bar {START_BAR_SECONDS} s"
        trial.record(check, finding, seconds <= START_BAR_SECONDS)


def time_fp8(trial):
    with trial.stage("8B in FP8"), trial.start("Megarun", "8B", fp8="rowwise") as (megarun, _):
        for name, bar in FP8_BARS.items():
            seconds = trial.best_seconds(megarun, name)
            gain = trial.ours.get(("8B", name), float("nan")) / seconds
            finding = f"{trial.speed(name, seconds)}, {gain:.2f}x unquantised; bar {bar}x"
            trial.record(f"8B {name} in FP8", finding, gain >= bar)
            if gain < bar:
                trial.show_profile(megarun, name)


def time_transformers(trial, size):
    names = [name for name in ("request", "scoring") if (size, name) in trial.ours]
    peer = trial.start("Transformers", size, cache="static")
    with trial.stage(f"{size} on transformers"), peer as (transformers, _):
        for name in names:
            compare(trial, size, name, trial.best_seconds(transformers, name))


def time_continuous_batching(trial):
    """It may take many minutes, so it is stopped once it has clearly lost."""
    if not (ours := trial.ours.get(("8B", "crowd"))):
        return
    # Unbounded, it would size its cache by all of a CPU's memory.
    limits = {"num_blocks": 256, "max_batch_tokens": 256} if trial.device == "cpu" else {}
    peer = trial.start("TransformersBatching", "8B", **limits)
    with trial.stage("8B on transformers' batching"), peer as (transformers, _):
        crowd, allowed = trial.workloads["crowd"], 2 * ours + 5
        if allowed > trial.seconds_left:
            raise TimeoutError("too little time is left")
        try:
            compare(trial, "8B", "crowd", transformers.seconds(crowd, 0, allowed))
        except TimeoutError:
            finding = f"it was under {trial.speed('crowd', allowed)}, and was stopped"
            trial.record("8B crowd against transformers", finding, True)


def compare(trial, size, name, their_seconds):
    lead = their_seconds / trial.ours[size, name]
    finding = f"{lead:.2f}x its {trial.speed(name, their_seconds)}"
    trial.record(f"{size} {name} against transformers", finding, lead > 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=570, help="for the whole run")
    parser.add_argument("--rehearse", action="store_true", help="tiny shapes, on the CPU")
    args = parser.parse_args()
    if not (args.rehearse or torch.cuda.is_available()):
        parser.error("PyTorch finds no GPU; --rehearse runs without one")

    with tempfile.TemporaryDirectory(prefix="megarun-bench-") as folder:
        trial = Trial(Path(folder), args.seconds, args.rehearse)
        run_tests_and_prepare_models(trial)
        hardware = measure_hardware(torch.device(trial.device), getattr(torch, trial.dtype))
        torch.cuda.empty_cache()
        for size in MODELS:
            time_megarun(trial, size, hardware)
        time_start(trial)
        time_fp8(trial)
        for size in MODELS:
            time_transformers(trial, size)
        time_continuous_batching(trial)

    rates = f"{hardware.bytes_per_second / 1e9:,.0f} GB/s, {hardware.flops_per_second / 1e12:,.1f}"
    print(f"\n{hardware.name}: {rates} TFLOP/s", *(line for _, line in trial.verdicts), sep="\n")
    if args.rehearse:
        print("This was a rehearsal: the figures say nothing about a GPU.")
    elif not all(is_met for is_met, _ in trial.verdicts):
        sys.exit(1)


if __name__ == "__main__":
    main()
