"""Finds out, in half an hour, whether megarun is right and fast on this machine's GPU.

It runs from a checkout, downloads nothing, and writes each stage's output to a folder as it comes.
Exits 1 if a stage fails or runs out of time.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
MEASURE = [sys.executable, str(Path(__file__).with_name("gpu_measurements.py"))]
# Those that say the most come first. Collecting others would need the server's libraries, and Ray.
TESTS = (
    *("tests/engine/test_card.py", "tests/ops", "tests/engine/test_backends.py"),
    *("tests/engine/test_invariance.py", "tests/engine/test_self_check.py"),
    *("tests/engine/test_speculation.py", "tests/engine/test_weight_updates.py"),
    "tests/model/test_fp8.py",
)
MODELS = ("8b", "1b", "8b-int4", "experts", "latent", "hybrid", "8b-fp8")
SECONDS_TO_WIND_UP = 15


class Stage(NamedTuple):
    name: str
    weight: float  # its share of the time. What it leaves goes to the later ones.
    command: list[str]


def plan(is_rehearsal):
    tests = [sys.executable, "-m", "pytest", "-m", "gpu", "-v", "--tb=short"]
    if is_rehearsal:
        tests += ["tests/ops/test_packing.py", "-k", "bfloat16"]
    else:
        tests += [f"--numprocesses={min(12, len(os.sched_getaffinity(0)))}", "--dist=load", *TESTS]
    sanitizer = shutil.which("compute-sanitizer") or shutil.which(
        "/usr/local/cuda/bin/compute-sanitizer"
    )
    # Within one of PyTorch's large blocks, a stray access would go unseen.
    watched = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", sanitizer, "--error-exitcode=1"]
    watched = watched if sanitizer and not is_rehearsal else []
    doctor = [sys.executable, "-m", "megarun", "doctor", "--device=cuda"]
    small = ["--max-batch-size=2", "--max-step-tokens=8", "--max-length=44"] * is_rehearsal
    return [
        Stage("doctor", 2, doctor + small),
        Stage("tests", 7, tests),
        Stage(
            "sanitizer" if watched else "tiny-without-sanitizer", 2, [*watched, *MEASURE, "tiny"]
        ),
        Stage("kernels", 4, [*MEASURE, "kernels"]),
        *(Stage(name, 2, [*MEASURE, name]) for name in MODELS),
    ]


def run(stage, seconds, folder, environment):
    """In a process of its own, since one fault on the card can end every later call."""
    with (folder / f"{stage.name}.txt").open("w") as log:
        process = subprocess.Popen(
            stage.command,
            cwd=ROOT,
            env=environment,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        return "failed" if process.wait(seconds) else "ok"
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # at which pytest prints its failures so far
        with suppress(subprocess.TimeoutExpired):
            process.wait(SECONDS_TO_WIND_UP)
        return "out of time"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help="only these, as the summary names them")
    parser.add_argument("--minutes", type=float, default=30, help="for the whole run")
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu", help="the folder to write")
    parser.add_argument("--rehearse", action="store_true", help="tiny shapes, on a simulated card")
    args = parser.parse_args()
    stages = plan(args.rehearse)
    if unknown := set(args.stages) - {stage.name for stage in stages}:
        parser.error(f"{unknown} is not among {', '.join(stage.name for stage in stages)}")
    stages = [stage for stage in stages if stage.name in args.stages or not args.stages]

    paths = [ROOT / "src", ROOT / "tests", os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
    args.out.mkdir(parents=True, exist_ok=True)

    def say(line):
        print(line, flush=True)
        with (args.out / "summary.txt").open("a") as summary:
            print(line, file=summary)

    if args.rehearse:
        say("This is a rehearsal on a simulated card: the figures say nothing about a GPU.")
    deadline, outcomes = time.monotonic() + 60 * args.minutes, []
    for index, stage in enumerate(stages):
        if args.rehearse:
            launcher = [sys.executable, "-m", "support.simulated_card"]
            stage = stage._replace(command=launcher + stage.command[1:])
        start = time.monotonic()
        share = stage.weight / sum(later.weight for later in stages[index:])
        outcomes.append(run(stage, share * (deadline - start), args.out, environment))
        say(f"\n== {stage.name}: {outcomes[-1]}, after {time.monotonic() - start:.0f} s")
        lines = (args.out / f"{stage.name}.txt").read_text(errors="replace").splitlines()
        say("\n".join(lines[-(10 if stage.name == "tests" else 100) :]))
    sys.exit(any(outcome != "ok" for outcome in outcomes))


if __name__ == "__main__":
    main()
