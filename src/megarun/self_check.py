"""Proves a GPU's kernels on the model itself as it loads, and steps down if they fail.

The same requests compile every kernel, record the graphs from the largest down and start the
collectives, so that whatever lacks memory or cannot run shows before any traffic.
"""

import logging
import math
import random
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from megarun.engine.commands import CheckKernels
from megarun.engine.runner.checked_ops import DIFFERS, SelfCheckError
from megarun.engine.runner.model_runner import BUCKETS
from megarun.engine.scheduler.loop import StepLoop
from megarun.errors import MegarunError
from megarun.llm import LLM
from megarun.options import Options
from megarun.results import Result
from megarun.settings import Settings

logger = logging.getLogger(__name__)

_PLAIN = Options(max_tokens=3, ignore_eos=True, seed=1, top_k=50, top_p=0.9, add_bos=False)
_REPORTING = _PLAIN.replace(logprobs=5)
_CONSTRAINED = _PLAIN.replace(max_tokens=1, repetition_penalty=2.0, allowed_token_ids=[0, 1])
_SCORING = _PLAIN.replace(max_tokens=1, prompt_logprobs=0)
_PROBE_LENGTH = 257  # three segments of keys, and one token more than whole blocks
_LARGEST_STEP, _LEAST_MEMORY_FRACTION = 8192, 0.4
_WRONG_GAP = 0.25  # in a log-prob. Another order of sums stays far below it.

# A rank's error arrives as text, so these go by the words.
_RUINS_CONTEXT = re.compile(
    "illegal (memory access|instruction)|misaligned address|launch failure|device-side assert"
)
_CANNOT_COMPILE = re.compile("CompilationError|PTXAS|out of resource|C compiler")


def load_proven(load: Callable[[Settings], LLM], settings: Settings) -> LLM:
    while True:
        llm = load(settings)
        is_in_this_process = isinstance(llm.driver.engine, StepLoop)
        try:
            if not check(llm, settings) and settings.fp8 != "tensorwise":
                logger.warning("On this GPU, the last bits of an answer depend on its batch.")
            return llm
        except BaseException as error:
            with suppress(RuntimeError):  # a ruined context cannot even give its memory back
                llm.close()
            if not isinstance(error, Exception):
                raise
            cause = str(error) if isinstance(error, SelfCheckError | MegarunError) else repr(error)
            if is_in_this_process and _RUINS_CONTEXT.search(cause):
                raise SelfCheckError(
                    f"the self-check failed ({cause:.300}), and this process cannot use the GPU "
                    "again. Start again with --no-dependent-launch, then with --no-graphs as "
                    "well, then with --kernels plain (in Python: dependent_launch=False, "
                    "graphs=False, kernels='plain')"
                ) from error
            if not (change := _next_step_down(settings, cause)):
                raise
        named = ", ".join(f"{name}={value!r}" for name, value in change.items())
        logger.warning("The self-check failed (%.300s). Loading again with %s.", cause, named)
        settings = settings.replace(**change)
        if settings.kernels == "plain":
            return load(settings)


def _next_step_down(settings: Settings, cause: str) -> dict[str, Any] | None:
    if "out of memory" in cause:
        fraction = round((settings.memory_fraction or 0.9) - 0.15, 2)
        may_shrink = fraction > _LEAST_MEMORY_FRACTION and not settings.cache_tokens
        return {"memory_fraction": fraction} if may_shrink else None
    if not _CANNOT_COMPILE.search(cause):
        if settings.dependent_launch:
            return {"dependent_launch": False}
        if settings.graphs and DIFFERS not in cause:  # kernels are compared outside graphs
            return {"graphs": False}
    return {"kernels": "plain"} if settings.kernels == "auto" else None


def check(llm: LLM, settings: Settings) -> bool:
    """Raises if an answer is wrong. Returns whether it also had the same bits in every batch."""
    rng, limits = random.Random(0), llm.driver.engine.limits
    longest = max(1, llm.max_length - (_PLAIN.max_tokens or 0))
    largest = min(settings.max_step_tokens or _LARGEST_STEP, limits.max_batch_size * longest)

    def prompts(num_tokens: int, count: int) -> list[list[int]]:
        lengths = [min((num_tokens + index) // count, longest) for index in range(count)]
        return [rng.choices(range(llm.vocab_size), k=length) for length in lengths]

    def run(batch: list[list[int]], options: Options) -> list[Result]:
        # Only the probe may come from the prefix cache, so that a batch can fill its step again.
        fresh = options.replace(cache_salt=str(rng.random()))
        each = [options if prompt is probe else fresh for prompt in batch]
        return llm.generate(batch * limits.num_replicas, each * limits.num_replicas)

    (probe,) = prompts(_PROBE_LENGTH, 1)
    # Each bucket that a step can be padded to, with a batch that takes a step of that size.
    sizes = sorted({min(size, largest) for size in BUCKETS}, reverse=True)
    batches = {
        size: [*prompts(size - 1, size - 1), probe]
        if size <= limits.max_batch_size
        else prompts(size, limits.max_batch_size)
        for size in sizes
    }

    llm.driver.control(CheckKernels(True))
    try:
        alone = run([probe], _REPORTING)[0]
        run(prompts(2, 1), _CONSTRAINED)
        run(prompts(largest, -(-largest // longest)), _SCORING)
        compared = {size: run(batch, _REPORTING) for size, batch in batches.items()}
    except MegarunError:  # such as logits that are not finite, which a wrong kernel would explain
        llm.driver.control(CheckKernels(False))
        raise
    llm.driver.control(CheckKernels(False))

    # A recipe that takes its scales from the batch moves log-probs as far as a fault might.
    is_exact = is_judged = settings.fp8 != "tensorwise"
    for size, batch in batches.items():
        expected = compared[size]
        pairs = [(expected[-1], alone)] if batch[-1] is probe else []
        # A graph's first run only records it, and decoding runs just those that requests fill.
        for _ in range(1 if batch[-1] is probe else 2):
            pairs += zip(run(batch, _REPORTING), expected, strict=True)
            is_exact &= all(a.logprobs == b.logprobs for a, b in pairs)
            is_wrong = is_judged and not all(_gap(a, b) < _WRONG_GAP for a, b in pairs)
            tokens = [result.token_ids for result in run(batch, _PLAIN)]
            if is_wrong or (is_exact and tokens != [result.token_ids for result in expected]):
                raise SelfCheckError(f"an answer changed in a step of {size} tokens")
    return is_exact


def _gap(a: Result, b: Result) -> float:
    """In the log-prob of the likeliest token, for as long as they follow the same tokens."""
    assert a.top_logprobs and b.top_logprobs
    gaps = []
    for index, (own, theirs) in enumerate(zip(a.top_logprobs, b.top_logprobs, strict=True)):
        token_id, logprob = next(iter(own.items()))
        gaps.append(abs(logprob - theirs.get(token_id, -math.inf)))
        if a.token_ids[index] != b.token_ids[index]:
            break
    return max(gaps)
