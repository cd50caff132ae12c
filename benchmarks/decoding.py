"""What beams, penalties and scheduling cost, and how much memory scoring and batch files take.

python benchmarks/decoding.py beams
python benchmarks/decoding.py penalty
python benchmarks/decoding.py host
python benchmarks/decoding.py crowd --against OTHER_CHECKOUT
python benchmarks/decoding.py memory
python benchmarks/decoding.py rows
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import psutil
import torch
from safetensors.torch import save_file

import megarun
from megarun.engine.runner.model_runner import ModelRunner
from megarun.loader import load_shape
from megarun.settings import Settings

ROOT = Path(__file__).parents[1]
CROWD = """
import statistics, sys, time, megarun
model, tokenizer, num_tokens = sys.argv[1:]
options, times = megarun.Options(max_tokens=int(num_tokens), top_p=0.95, ignore_eos=True), []
with megarun.load(model, tokenizer=tokenizer, progress=False) as llm:
    for turn in range(8):
        start = time.perf_counter()
        llm.generate([f"The baker counts {turn} and {row} boats" for row in range(256)], options)
        times.append(time.perf_counter() - start)
print(statistics.median(times[1:]))
"""


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def beams(args: argparse.Namespace) -> None:
    options = megarun.Options(max_tokens=args.tokens, temperature=0, ignore_eos=True)
    pairs = []
    with megarun.load(args.model, speculate="off") as llm:
        for _ in range(1 + args.repeats):  # the first warms up
            # A new prompt each time. The greedy requests share theirs through the prefix cache.
            first, second = torch.randint(llm.vocab_size, (2, args.prompt_tokens)).tolist()
            greedy = seconds_of(lambda: llm.generate([first] * 4, options))  # noqa: B023
            beam = seconds_of(lambda: llm.generate(second, options, num_beams=4))  # noqa: B023
            pairs.append((beam / greedy, beam, greedy))
    ratio, beam, greedy = statistics.median_low(pairs[1:])
    print(f"{ratio:.2f}x: 4 beams took {beam:.2f} s, and 4 greedy requests {greedy:.2f} s")


def penalty(args: argparse.Namespace) -> None:
    """Steps of decoding on a tiny model, where the host's time shows most."""
    options = megarun.Options(max_tokens=200, temperature=0, ignore_eos=True)
    prompts, ratios = torch.randint(512, (64, args.prompt_tokens)).tolist(), []
    settings = Settings(max_length=args.prompt_tokens + 200, cache_tokens=1 << 20)
    with load_shape("tiny", settings) as llm:
        for _ in range(1 + args.repeats):  # the first warms up
            plain, penalized = (
                seconds_of(partial(llm.generate, prompts, options, repetition_penalty=amount))
                for amount in (1, 1.2)
            )
            ratios.append(penalized / plain)
    print(f"{statistics.median(ratios[1:]):.2f}x as long with a repetition penalty")


def host(args: argparse.Namespace) -> None:
    """With the model's own work taken out, as on a card that takes no time."""

    def draw_at_random(runner, start, inputs, routes):
        return torch.randint(512, inputs.sample_rows.shape, dtype=torch.int32)

    prompts = torch.randint(512, (args.requests, 1000)).tolist()
    settings = Settings(max_length=1200, cache_tokens=1 << 19, max_step_tokens=8192, graphs=False)
    with (
        load_shape("tiny", settings) as llm,
        mock.patch.object(ModelRunner, "_forward_and_sample", draw_at_random),
    ):
        step, times = llm.driver.step, []

        def timed_step():
            start = time.thread_time()
            step()
            if llm.stats.num_running == args.requests:
                times.append(time.thread_time() - start)

        llm.driver.step = timed_step
        for options in {"temperature": 0}, {"top_p": 0.9}:
            times.clear()
            llm.generate(prompts, max_tokens=150, ignore_eos=True, **options)
            print(f"{1e3 * statistics.median(times):.2f} ms a step with {options}")


def crowd(args: argparse.Namespace) -> None:
    """Sampled requests with text, on a model too small to matter, here and in another checkout."""
    tokenizer = ROOT / "tests/checkpoints/megatron-llama3-dist-tp2pp2/tokenizer"
    with tempfile.TemporaryDirectory() as folder:
        write_wide_model(Path(folder), 420, 2048)
        for window in (None, 16):
            config = {"model_type": "mistral", "num_key_value_heads": 2, "sliding_window": window}
            file = Path(folder, "config.json")
            file.write_text(json.dumps(json.loads(file.read_text()) | config))
            command = [sys.executable, "-c", CROWD, folder, tokenizer, str(args.tokens)]
            theirs, ours = (
                float(
                    subprocess.check_output(command, env=os.environ | {"PYTHONPATH": f"{it}/src"})
                )
                for it in (args.against, ROOT)
            )
            print(f"{theirs / ours:.1f}x with {window=}: {ours:.3f} s against {theirs:.3f} s")


def write_wide_model(folder: Path, vocab_size: int, context_length: int) -> None:
    """One small Llama layer, so that the logits are all that could be large."""
    size = 32
    config = {
        "model_type": "llama",
        "vocab_size": vocab_size,
        "hidden_size": size,
        "intermediate_size": size,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": context_length,
        "tie_word_embeddings": True,
    }
    shapes = {"embed_tokens": (vocab_size, size), "norm": (size,)}
    shapes |= {f"layers.0.{name}_layernorm": (size,) for name in ("input", "post_attention")}
    shapes |= {f"layers.0.self_attn.{name}_proj": (size, size) for name in "qkvo"}
    shapes |= {f"layers.0.mlp.{name}_proj": (size, size) for name in ("gate", "up", "down")}
    weights = {f"model.{name}.weight": torch.randn(shape) for name, shape in shapes.items()}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors")


def peak_growth(work: Callable[[], object]) -> int:
    """In bytes of resident memory. The system's own peak would include loading and compiling."""
    process, is_done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not is_done.wait(0.002):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    work()
    is_done.set()
    return max(sizes) - sizes[0]


def memory(args: argparse.Namespace) -> None:
    token_ids = torch.randint(args.vocab_size, (args.tokens,)).tolist()
    with tempfile.TemporaryDirectory() as folder:
        write_wide_model(Path(folder), args.vocab_size, args.tokens)
        with megarun.load(folder, device="cpu", cache_tokens=args.tokens) as llm:
            llm.score(token_ids[:2], top_logprobs=args.top_logprobs)
            growth = peak_growth(lambda: llm.score(token_ids, top_logprobs=args.top_logprobs))
    print(
        f"{growth / 1e6:.0f} MB beyond the loaded model, to score {args.tokens} tokens of "
        f"{args.vocab_size} with {args.top_logprobs} alternatives each"
    )


def rows(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_wide_model(folder, vocab_size=128, context_length=64)
        source, output = folder / "in.jsonl", folder / "out.jsonl"
        with source.open("w") as file:
            file.writelines(f'{{"prompt": [{number % 128}]}}\n' for number in range(args.rows))
        command = [sys.executable, "-m", "megarun", "batch", folder, source, output]
        samples = []  # bytes written, and bytes of memory
        with psutil.Popen([*command, "--max-tokens=1", "--device=cpu"]) as process:
            while process.poll() is None:
                written = output.stat().st_size if output.exists() else 0
                samples.append((written, process.memory_info().rss))
                time.sleep(0.05)
        with output.open("rb") as file:
            assert sum(b'"text"' in line for line in file) == args.rows
        early = max(size for written, size in samples if written < output.stat().st_size // 10)
    growth = max(size for _, size in samples) - early
    print(f"{growth / 1e6:.0f} MB more after {args.rows} rows than after the first tenth of them")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("beams")
    command.set_defaults(run=beams)
    command.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    command.add_argument("--prompt-tokens", type=int, default=64)
    command.add_argument("--tokens", type=int, default=64)
    command.add_argument("--repeats", type=int, default=5)
    command = commands.add_parser("penalty")
    command.set_defaults(run=penalty)
    command.add_argument("--prompt-tokens", type=int, default=4000)
    command.add_argument("--repeats", type=int, default=3)
    command = commands.add_parser("host")
    command.set_defaults(run=host)
    command.add_argument("--requests", type=int, default=256)
    command = commands.add_parser("crowd")
    command.set_defaults(run=crowd)
    command.add_argument("--against", type=Path, required=True)
    command.add_argument("--tokens", type=int, default=128)
    command = commands.add_parser("memory")
    command.set_defaults(run=memory)
    command.add_argument("--tokens", type=int, default=8000)
    command.add_argument("--vocab-size", type=int, default=128_256)
    command.add_argument("--top-logprobs", type=int, default=5)
    command = commands.add_parser("rows")
    command.set_defaults(run=rows)
    command.add_argument("--rows", type=int, default=1_000_000)
    args = parser.parse_args()
    torch.manual_seed(0)
    args.run(args)


if __name__ == "__main__":
    main()
