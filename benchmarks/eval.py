"""python benchmarks/eval.py [MODEL] [--samples N] [--tp N]

The speed of `megarun eval`'s loss, as a share of the engine's on prompts of the same length, which
need the logits of one position where the loss needs them all.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

import megarun
from megarun.jobs.eval.data import MappedArray, TokenFile
from megarun.jobs.eval.loss import SamplePacking, packed_loss
from megarun.util import ignore_progress


def seconds_of(llm, folder, num_samples, length, seed):
    ids = np.random.default_rng(seed).integers(llm.vocab_size, size=num_samples * length + 1)
    ids.tofile(path := Path(folder, f"{seed}.bin"))
    file = TokenFile(MappedArray(path, ids.dtype, len(ids)))
    prompts = ids[1:].reshape(num_samples, length)[:, 1:].tolist()
    works = {
        "prompt": lambda: llm.generate(prompts, max_tokens=1),
        "score": lambda: llm.score(prompts),
        "eval": lambda: packed_loss(
            llm, "random", file, SamplePacking(length - 1), None, ignore_progress
        ),
    }
    for name, work in works.items():
        start = time.perf_counter()
        work()
        yield name, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--samples", type=int, default=2)
    parser.add_argument("--tp", type=int, default=1)
    args = parser.parse_args()
    with (
        megarun.load(args.model, tp=args.tp, prefix_cache=False, progress=False) as llm,
        tempfile.TemporaryDirectory() as folder,
    ):
        length = min(513, llm.max_length)
        rounds = [dict(seconds_of(llm, folder, args.samples, length, seed)) for seed in range(3)]
    best = {name: min(each[name] for each in rounds) for name in rounds[0]}
    for name in ("prompt", "score"):
        print(f"eval runs at {best[name] / best['eval']:.0%} of the speed of {name}")


if __name__ == "__main__":
    main()
