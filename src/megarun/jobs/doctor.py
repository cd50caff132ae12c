"""What megarun finds on this machine, and whether it runs right here."""

import os
import platform
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from megarun import __version__
from megarun.checkpoint.random_shapes import random_checkpoint
from megarun.engine.runner.builder import build_engine
from megarun.engine.runner.devices import free_bytes, unusable_card, uses_gpu
from megarun.errors import CheckpointError
from megarun.jobs.bench import run_bench
from megarun.llm import LLM
from megarun.loader import load_shape
from megarun.ops.cpu.kernel_cache import cache_folder
from megarun.ops.cpu.target import CPU_NAME
from megarun.ops.reference import ReferenceOps
from megarun.options import Options
from megarun.self_check import check
from megarun.settings import Settings

_LIBRARIES = ("torch", "triton", "numba", "llvmlite", "tokenizers")
_LEAST_SHARED_BYTES = 1 << 30
_REPORT_IT = "please report this, with this output"
_STEP_DOWN = f"try --no-dependent-launch, --no-graphs or --kernels plain; and {_REPORT_IT}"
_PROMPT = list(range(2, 42))


class Finding(NamedTuple):
    name: str
    status: Literal["ok", "warning", "failed"]
    detail: str
    remedy: str | None = None


def examine(settings: Settings, load_model: Callable[[Settings], LLM] | None) -> Iterator[Finding]:
    """Without a model of the user's, a small one with random weights is run."""
    yield from _describe_machine(settings)
    on_gpu, remedy = uses_gpu(settings), _STEP_DOWN if uses_gpu(settings) else _REPORT_IT
    small = settings.replace(tp=1, pp=1, ep=1, cp=1, dp=1, adapters=None, speculate="off")
    yield _attempt("logits", remedy, lambda: _compare_logits(small))
    load = load_model or partial(load_shape, "tiny")
    yield _attempt("self-check", remedy, lambda: _self_check(load, settings))
    if on_gpu and torch.cuda.device_count() > 1:
        advice = "run again with NCCL_DEBUG=INFO; in a container, pass --ipc=host"
        yield _attempt("NCCL", advice, lambda: _two_ranks(small))
    if load_model:
        yield _attempt("speed", remedy, lambda: _speed(load_model, settings))


def _attempt(name: str, remedy: str, work: Callable[[], str]) -> Finding:
    try:
        return Finding(name, "ok", work())
    except CheckpointError:  # the fault is not the machine's
        raise
    except Exception as error:  # whatever goes wrong is the finding
        return Finding(name, "failed", f"{type(error).__name__}: {error}"[:500], remedy)


def _describe_machine(settings: Settings) -> Iterator[Finding]:
    versions = [f"megarun {__version__}", f"Python {platform.python_version()}"]
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions.append(f"{name} {version(name)}")
    yield Finding("versions", "ok", ", ".join(versions))
    memory = f"{free_bytes(torch.device('cpu')) / 1e9:.1f} GB free"
    yield Finding(
        "CPU",
        "ok",
        f"{platform.platform()}, {CPU_NAME}, {torch.get_num_threads()} threads, {memory}",
    )
    yield _writable("CPU kernel cache", cache_folder(), "NUMBA_CACHE_DIR")
    if reason := unusable_card():
        yield Finding("GPU", "warning", "there is a card that PyTorch cannot use", reason)
    if not uses_gpu(settings):
        return
    with suppress(OSError):
        yield Finding(
            "driver", "ok", Path("/proc/driver/nvidia/version").read_text().splitlines()[0]
        )
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        size = f"{card.multi_processor_count} SMs, {card.total_memory / 1e9:.0f} GB"
        yield Finding(f"GPU {index}", "ok", f"{card.name}, sm_{card.major}{card.minor}, {size}")
    if compiler := next(
        filter(None, map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))), None
    ):
        yield Finding("C compiler", "ok", compiler)
    else:
        yield Finding("C compiler", "warning", "none", "Triton needs one: install gcc, or set CC")
    folder = Path(os.environ.get("TRITON_CACHE_DIR") or Path.home() / ".triton")
    yield _writable("GPU kernel cache", folder, "TRITON_CACHE_DIR")
    shared = shutil.disk_usage("/dev/shm").free
    remedy = None if shared >= _LEAST_SHARED_BYTES else "for several cards, pass --shm-size=8g"
    yield Finding("shared memory", "warning" if remedy else "ok", f"{shared / 1e9:.1f} GB", remedy)


def _writable(name: str, folder: Path, variable: str) -> Finding:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        remedy = f"each start compiles again; set {variable} to a folder that can be written"
        return Finding(name, "warning", f"{folder}: {error.strerror}", remedy)
    return Finding(name, "ok", str(folder))


def _compare_logits(settings: Settings) -> str:
    checkpoint = random_checkpoint("tiny")
    reference = ReferenceOps(torch.device("cpu"), torch.float32)
    unrounded = Settings(device="cpu", speculate="off")
    with LLM(checkpoint, build_engine(checkpoint, unrounded, ops=reference)) as on_cpu:
        expected = on_cpu.logits(_PROMPT)
    own = unrounded.replace(device=settings.device, kernels=settings.kernels)
    with load_shape("tiny", own) as llm:
        gap = float((llm.logits(_PROMPT) - expected).abs().max())
    if not gap < (0.2 if uses_gpu(settings) else 1e-3):
        raise ArithmeticError(f"they differ from PyTorch's on the CPU by {gap:.2g}")
    return f"within {gap:.1g} of PyTorch's on the CPU"


def _self_check(load: Callable[[Settings], LLM], settings: Settings) -> str:
    with load(settings.replace(self_check=False)) as llm:
        if uses_gpu(settings):
            is_exact = check(llm, settings)
        else:
            options = Options(max_tokens=4, seed=1, logprobs=0, ignore_eos=True)
            prompts = [_PROMPT[:length] for length in (5, 1, 9, 3)]
            is_exact = llm.generate(prompts[0], options)[0] == llm.generate(prompts, options)[0]
    if not (is_exact or uses_gpu(settings) or settings.fp8 == "tensorwise"):
        raise ArithmeticError("an answer changed with its batch")
    return "the same bits in every batch" if is_exact else "last bits depend on the batch"


def _two_ranks(settings: Settings) -> str:
    with load_shape("tiny", settings) as one, load_shape("tiny", settings.replace(tp=2)) as two:
        gap = float((one.logits(_PROMPT) - two.logits(_PROMPT)).abs().max())
    if not gap < 0.2:
        raise ArithmeticError(f"two cards' logits differ from one's by {gap:.2g}")
    return "two cards agree with one"


def _speed(load: Callable[[Settings], LLM], settings: Settings) -> str:
    speeds = run_bench(load, settings, ["single"], 2, 0)["workloads"]["single"]
    share = speeds["share_of_limit"]
    return f"{speeds['tokens_per_second']:.0f} tokens/s for one request, {share:.0%} of the limit"
