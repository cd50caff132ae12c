"""Times a Mamba-2 hybrid on this CPU against a Llama of its size and against transformers.

Then shows that recurrent and windowed layers cost the same at any length. Weights are random.
"""

import argparse
import os
import statistics
import tempfile
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import torch
from contestant import Contestant

from megarun.checkpoint.random_shapes import SHAPES, with_random_weights
from megarun.engine.runner.builder import build_engine
from megarun.jobs.bench import Costs, Lengths, Workload, measure_hardware, run_workload
from megarun.jobs.export import export_checkpoint
from megarun.llm import LLM
from megarun.settings import Settings

HYBRID, LLAMA = SHAPES["hybrid-150m"], SHAPES["llama-150m"]
GREEDY = {"temperature": 0, "ignore_eos": True}


def load(config):
    checkpoint = with_random_weights("model", config)
    return LLM(checkpoint, build_engine(checkpoint, Settings(device="cpu", speculate="off")))


def prompt_of(length, vocab_size):
    return Workload([Lengths(length, 1)]).prompts(vocab_size, 0)[0]


def compare_speeds(workload, repeats):
    """The three take turns, so that a noisy machine slows them alike."""
    with tempfile.TemporaryDirectory() as scratch, load(HYBRID) as hybrid, load(LLAMA) as llama:
        folder = Path(scratch, "hybrid")
        export_checkpoint(hybrid.checkpoint, folder)
        with Contestant(
            "Transformers", folder, HYBRID.vocab_size, device="cpu", dtype="float32"
        ) as peer:
            peer.start_seconds()
            rounds = [
                [run_workload(llm, workload, seed) for llm in (hybrid, llama)]
                + [peer.seconds(workload, seed)]
                for seed in range(repeats)
            ]
    ours, llamas, theirs = map(min, zip(*rounds, strict=True))
    hardware = measure_hardware(torch.device("cpu"), torch.float32)
    shares = [
        Costs(config, lambda weight: 1.5, 4).least_seconds(workload, hardware) / seconds
        for config, seconds in ((HYBRID, ours), (LLAMA, llamas))
    ]
    print(f"Decoding {workload.description}")
    print(f"  share of the limit: hybrid {shares[0]:.0%}, Llama {shares[1]:.0%}")
    print(f"  the hybrid's share is {shares[0] / shares[1]:.2f} of the Llama's")
    print(f"  the hybrid is {theirs / ours:.2f}x as fast as in transformers")


def decode_at(llm, length):
    """The median seconds of a token after a prompt of this length, and the most blocks in use."""
    times, blocks = [], []
    pool = llm.driver.engine.scheduler.cache.pools[-1]  # of the one kind of layer that it has
    for _ in llm.stream(prompt_of(length, llm.vocab_size), max_tokens=256, **GREEDY):
        times.append((time.perf_counter(), llm.stats.num_new_tokens))
        blocks.append(pool.num_blocks - pool.num_free)
    gaps = [
        (end - start) / (after - before)
        for (start, before), (end, after) in pairwise(times)
        if after > before
    ]
    return statistics.median(gaps), max(blocks[len(blocks) // 2 :])


def compare_lengths(short, long):
    (mamba,), (attention, _) = HYBRID.layers[0], LLAMA.layers[0]
    kinds = {"Mamba-2": mamba, "window of 512": replace(attention, window=512), "full": attention}
    print(f"Two layers alone, at {long:,} tokens against {short:,}")
    for name, sublayer in kinds.items():
        with load(replace(HYBRID, layers=((sublayer,),) * 2, vocab_size=512)) as llm:
            rounds = [[decode_at(llm, length) for length in (short, long)] for _ in range(5)]
        (time_a, blocks_a), (time_b, blocks_b) = map(min, zip(*rounds, strict=True))
        print(f"  {name}: {time_b / time_a:.2f}x the time a token, {blocks_b} blocks to {blocks_a}")


def second_turn(length):
    with load(replace(HYBRID, layers=HYBRID.layers[5:9], vocab_size=512)) as llm:
        first = prompt_of(length, llm.vocab_size)
        history = first + list(llm.generate([first], max_tokens=50, **GREEDY)[0].token_ids)
        (result,) = llm.generate([history + prompt_of(20, llm.vocab_size)], max_tokens=1)
    again = len(history) - result.num_cached_tokens
    print(f"A second turn recomputes {again} of the first turn's {len(history):,} tokens")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--lengths", type=int, nargs=2, default=(1000, 10000))
    args = parser.parse_args()
    os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(args.threads))
    torch.set_num_threads(args.threads)
    compare_speeds(Workload([Lengths(8, args.new_tokens)]), args.repeats)
    compare_lengths(*args.lengths)
    second_turn(args.lengths[0])


if __name__ == "__main__":
    main()
