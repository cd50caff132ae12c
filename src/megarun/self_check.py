"""Proves a GPU's kernels on the model itself as it loads, and steps down if they fail.

The same requests compile every kernel, record the graphs from the largest down and start the
collectives, so that whatever lacks memory or cannot run shows before any traffic.
"""

import logging
import random
from collections.abc import Callable
from typing import Any

from megarun.engine.commands import CheckKernels
from megarun.engine.runner.checked_ops import SelfCheckError
from megarun.engine.runner.model_runner import BUCKETS
from megarun.errors import MegarunError
from megarun.llm import LLM
from megarun.options import Options
from megarun.results import Result
from megarun.settings import Settings

logger = logging.getLogger(__name__)

_PLAIN = Options(max_tokens=3, ignore_eos=True, seed=1, top_k=50, top_p=0.9, add_bos=False)
_REPORTING = _PLAIN.replace(logprobs=2)
_PROBE_LENGTH = 289  # past several runs of keys, and one token more than whole blocks
_LARGEST_STEP, _LEAST_MEMORY_FRACTION = 8192, 0.4
_WRONG_GAP = 0.25  # in a log-prob. Another order of sums stays far below it.


def load_proven(load: Callable[[Settings], LLM], settings: Settings) -> LLM:
    while True:
        llm = load(settings)
        try:
            if not check(llm, settings) and settings.fp8 != "tensorwise":
                logger.warning("On this GPU, the last bits of an answer depend on its batch.")
            return llm
        except BaseException as error:
            llm.close()
            is_ours = isinstance(error, Exception)
            if not (is_ours and (change := _next_step_down(settings, error))):
                raise
            cause = str(error) if isinstance(error, SelfCheckError | MegarunError) else repr(error)
        named = ", ".join(f"{name}={value!r}" for name, value in change.items())
        logger.warning("The self-check failed (%.300s). Loading again with %s.", cause, named)
        settings = settings.replace(**change)
        if settings.kernels == "plain":
            return load(settings)


def _next_step_down(settings: Settings, error: BaseException) -> dict[str, Any] | None:
    if "out of memory" in str(error):
        fraction = round((settings.memory_fraction or 0.9) - 0.15, 2)
        may_shrink = fraction > _LEAST_MEMORY_FRACTION and not settings.cache_tokens
        return {"memory_fraction": fraction} if may_shrink else None
    if settings.dependent_launch:
        return {"dependent_launch": False}
    if settings.graphs:
        return {"graphs": False}
    return {"kernels": "plain"} if settings.kernels == "auto" else None


def check(llm: LLM, settings: Settings) -> bool:
    """Raises if an answer is wrong. Returns whether it also had the same bits in every batch."""
    rng, limits = random.Random(0), llm.driver.engine.limits
    longest = llm.max_length - (_PLAIN.max_tokens or 0)

    def prompt(length: int) -> list[int]:
        return rng.choices(range(llm.vocab_size), k=max(1, min(length, longest)))

    def run(prompts: list[list[int]], options: Options) -> list[Result]:
        return llm.generate(prompts * limits.num_replicas, options)

    probe = prompt(_PROBE_LENGTH)
    llm.driver.control(CheckKernels(True))
    run([prompt(16)], _REPORTING.replace(repetition_penalty=1.1))
    alone = run([probe], _REPORTING)[0]
    llm.driver.control(CheckKernels(False))

    largest = settings.max_step_tokens or _LARGEST_STEP
    count = min(-(-largest // max(1, longest)), limits.max_batch_size)
    run([prompt(largest // count) for _ in range(count)], _PLAIN.replace(prompt_logprobs=0))
    # A recipe that takes its scales from the batch moves log-probs as far as a fault might.
    is_exact = is_judged = settings.fp8 != "tensorwise"
    for size in reversed(BUCKETS):
        fits = size <= limits.max_batch_size
        for options in _REPORTING, _PLAIN:
            others = [prompt(1) for _ in range(size - 1)] if fits else [prompt(size - 1)]
            among = run([probe, *others], options)[0]
            is_wrong = is_judged and options is _REPORTING and not _gap(among, alone) < _WRONG_GAP
            is_exact &= options is _PLAIN or among.logprobs == alone.logprobs
            if is_wrong or (is_exact and among.token_ids != alone.token_ids):
                raise SelfCheckError(f"an answer changed in a step of {size} tokens")
    return is_exact


def _gap(a: Result, b: Result) -> float:
    """Between their best log-probs, for as long as they follow the same tokens."""
    assert a.top_logprobs and b.top_logprobs
    gaps = []
    for index, tops in enumerate(zip(a.top_logprobs, b.top_logprobs, strict=True)):
        gaps.append(abs(max(tops[0].values()) - max(tops[1].values())))
        if a.token_ids[index] != b.token_ids[index]:
            break
    return max(gaps)
