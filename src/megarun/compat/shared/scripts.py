"""What the replaced scripts have in common: their parsers, seeds and servers."""

import os
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Iterator
from itertools import count, repeat
from typing import Any

from megarun.scheduling.draws import derive_seed
from megarun.server.settings import Login


def new_parser(module: str, description: str | None, **settings: Any) -> ArgumentParser:
    parser = ArgumentParser(f"python -m megarun.compat.{module}", None, description, **settings)
    parser.add_argument("--local-rank", "--local_rank", type=int, help=SUPPRESS)  # from launchers
    return parser


MEGATRON_SEED = 1234


def seed_stream(seed: int | None) -> Iterator[int | None]:
    """A seed for each call or row."""
    # The last part keeps these apart from the seeds that rows derive from them.
    return repeat(None) if seed is None else (derive_seed(seed, index, 0) for index in count())


def api_login() -> Login:
    """The originals have no flag for a key, so it comes from the variable of `megarun serve`."""
    return Login(os.environ.get("MEGARUN_API_KEY"))
