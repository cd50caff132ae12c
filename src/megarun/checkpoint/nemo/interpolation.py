"""OmegaConf's `${...}`, without its resolvers, which read the environment or run any function."""

import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

Keys = tuple[Any, ...]

_INNERMOST = re.compile(r"\$\{([^${}]*)\}")
# NeMo registers these two.
_ARITHMETIC: dict[str, Callable[..., float]] = {"multiply": math.prod, "sum": sum}
_MAX_LENGTH = 4096  # references can double a text at each step


class Interpolated:
    """A config whose values are resolved as they are asked for."""

    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root = root
        self._resolved: dict[Keys, Any] = {}

    def names(self, *keys: Any) -> list[Any]:
        """Those in a section. Empty if there is no such section."""
        with suppress(LookupError, TypeError, ValueError):
            if isinstance(section := self._written(keys), Mapping):
                return list(section)
        return []

    def get(self, *keys: Any) -> Any:
        """What cannot be resolved stays as written, for whoever needs it to refuse."""
        value = self._written(keys)
        if isinstance(value, list):
            return [self.get(*keys, index) for index in range(len(value))]
        if not isinstance(value, str) or "${" not in value:
            return value
        if keys not in self._resolved:
            self._resolved[keys] = value  # which ends a cycle
            with suppress(LookupError, TypeError, ValueError, OverflowError, RecursionError):
                self._resolved[keys] = self._resolve(value, keys)
        return self._resolved[keys]

    def _written(self, keys: Keys) -> Any:
        node: Any = self._root
        for key in keys:
            node = node[int(key) if isinstance(node, list) else key]
        return node

    def _resolve(self, text: str, keys: Keys) -> Any:
        while match := _INNERMOST.search(text):
            value = self._evaluate(match[1].strip(), keys)
            if match[0] == text:
                return value
            if not isinstance(value, str | int | float) or "$" in str(value):
                raise ValueError(value)
            text = f"{text[: match.start()]}{value}{text[match.end() :]}"
            if len(text) > _MAX_LENGTH:
                raise ValueError(text)
        return text

    def _evaluate(self, expression: str, keys: Keys) -> Any:
        function, is_call, arguments = expression.partition(":")
        if is_call:
            result = _ARITHMETIC[function](float(number) for number in arguments.split(","))
            return int(result) if result == int(result) else result
        path = expression.lstrip(".")
        num_dots = len(expression) - len(path)
        if num_dots > len(keys):
            raise LookupError(expression)
        target = (*(keys[:-num_dots] if num_dots else ()), *re.findall(r"[^.\[\]]+", path))
        # Lists that refer to lists could multiply without bound.
        is_list = isinstance(self._written(target), list)
        return self._written(target) if is_list else self.get(*target)
