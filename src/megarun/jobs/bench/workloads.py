"""The requests that are timed."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self


class Lengths(NamedTuple):
    """Of one request."""

    num_in: int
    num_out: int  # 0 scores the prompt instead of continuing it


@dataclass(frozen=True)
class Workload:
    requests: Sequence[Lengths]
    is_copying: bool = False  # its prompts repeat themselves, which a model carries on

    @property
    def is_scoring(self) -> bool:
        return not any(num_out for _, num_out in self.requests)

    @property
    def num_tokens(self) -> int:
        """Those that count towards speed: the new ones, or the prompts' if nothing is decoded."""
        ins, outs = zip(*self.requests, strict=True)
        return sum(outs if max(outs) > 1 else ins)

    @property
    def description(self) -> str:
        ins, outs = map(_span, zip(*self.requests, strict=True))
        ending = "scored" if self.is_scoring else f"in, {outs} out"
        return f"{len(self.requests)} x {ins} {ending}"

    def within(self, max_length: int) -> Self:
        """Shrunk in proportion, where a request would not fit the context."""
        longest = max(map(sum, self.requests))
        if longest <= max_length:
            return self

        def shrink(length: int) -> int:
            return length and max(1, length * (max_length - 1) // longest)

        return replace(self, requests=[Lengths(*map(shrink, request)) for request in self.requests])

    def prompts(self, vocab_size: int, seed: int) -> list[list[int]]:
        """Each run needs a seed of its own, or the prefix cache would answer it."""
        generator = random.Random(f"{seed} {self.description}")
        prompts = [generator.choices(range(vocab_size), k=num_in) for num_in, _ in self.requests]
        if self.is_copying:
            return [(ids[: -(-len(ids) // 4)] * 4)[: len(ids)] for ids in prompts]
        return prompts


def _span(lengths: Sequence[int]) -> str:
    return "-".join(map(str, sorted({min(lengths), max(lengths)})))


def _crowd(count: int, shortest: int, longest: int) -> Workload:
    draw = random.Random(0).randint
    return Workload(
        [Lengths(draw(shortest, longest), draw(shortest, longest)) for _ in range(count)]
    )


# The only one with speculation: greedy text from random ids soon loops, and would flatter the rest.
COPYING = "copying"
WORKLOADS = {
    "single": Workload([Lengths(32, 96)]),
    "batch16": Workload([Lengths(32, 32)] * 16),
    "prompt": Workload([Lengths(512, 1)]),
    "long": Workload([Lengths(4096, 257)]),
    COPYING: Workload([Lengths(64, 128)], is_copying=True),
    "request": Workload([Lengths(128, 256)]),
    "crowd": _crowd(256, 100, 1024),
    "scoring": Workload([Lengths(2048, 0)] * 32),
}
USUAL_WORKLOADS = {"cpu": ("single", "batch16", "prompt"), "cuda": ("request", "crowd", "scoring")}
