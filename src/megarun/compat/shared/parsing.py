"""The start of each script's command line."""

from argparse import SUPPRESS, ArgumentParser
from typing import Any


def new_parser(module: str, description: str | None, **settings: Any) -> ArgumentParser:
    parser = ArgumentParser(f"python -m megarun.compat.{module}", None, description, **settings)
    parser.add_argument("--local-rank", "--local_rank", type=int, help=SUPPRESS)  # from launchers
    return parser
