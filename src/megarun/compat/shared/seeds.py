"""The originals seed one generator for the process, so calls differ but a whole run repeats."""

from collections.abc import Iterator
from itertools import count, repeat

from megarun.engine.draws import derive_seed

MEGATRON_SEED = 1234


def seed_stream(seed: int | None) -> Iterator[int | None]:
    """A seed for each call or row."""
    # The last part keeps these apart from the seeds that rows derive from them.
    return repeat(None) if seed is None else (derive_seed(seed, index, 0) for index in count())
