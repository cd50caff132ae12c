"""Loads and unloads LoRA adapters while requests run."""

import itertools
import os

from megarun.checkpoint.adapters import read_adapters
from megarun.checkpoint.types import Checkpoint
from megarun.engine.commands import AddAdapter, DropAdapters, Tensors
from megarun.engine.frontend.driver import Driver
from megarun.engine.frontend.requests import Frontend
from megarun.errors import OptionError
from megarun.fields import invalid
from megarun.tensors import in_memory


class AdapterLoader:
    """Each load has a new number, so a name that is used again finds none of its old prefixes.

    An adapter that has lost its name stays on the ranks until a later call finds it unused.
    """

    def __init__(self, checkpoint: Checkpoint, frontend: Frontend, driver: Driver) -> None:
        self._checkpoint, self._frontend, self._driver = checkpoint, frontend, driver
        self._on_ranks = set(frontend.adapter_numbers.values())
        self._numbers = itertools.count(len(self._on_ranks) + 1)

    def load(self, name: str, path: str | os.PathLike[str]) -> None:
        if not (isinstance(name, str) and 0 < len(name) <= 200 and name.isprintable()):
            raise invalid("an adapter's name", name, "printable text of up to 200 characters")
        (adapter,) = read_adapters({name: os.fspath(path)}, self._checkpoint)
        ups = {key: in_memory(each.up.float() * each.scale) for key, each in adapter.items()}
        downs = {key: in_memory(each.down) for key, each in adapter.items()}
        with self._driver.adapters_in_use() as in_use:
            number = next(self._numbers)
            self._on_ranks.add(number)  # even if only some of them take it
            self._driver.control(AddAdapter(number, Tensors(ups), Tensors(downs)))
            self._frontend.adapter_numbers = self._frontend.adapter_numbers | {name: number}
            self._drop_unused(in_use)

    def unload(self, name: str) -> None:
        with self._driver.adapters_in_use() as in_use:
            numbers = dict(self._frontend.adapter_numbers)
            if numbers.pop(name, None) is None:
                raise OptionError(f"no adapter named {name!r:.200} is loaded")
            self._frontend.adapter_numbers = numbers
            self._drop_unused(in_use)

    def _drop_unused(self, in_use: set[int]) -> None:
        if unused := self._on_ranks - in_use - set(self._frontend.adapter_numbers.values()):
            self._driver.dropped_adapters |= unused
            self._driver.control(DropAdapters(sorted(unused)))
            self._on_ranks -= unused
