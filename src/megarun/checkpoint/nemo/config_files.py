"""Plain data from NeMo's configs: object graphs, and OmegaConf's `${...}`. No code is run."""

import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from megarun.checkpoint.storage.pickles import InertObject

_MAX_NODES = 200_000  # shared nodes are copied, so a small graph can stand for a vast tree
_LABEL = re.compile(r"\w+\((?:\w+=)?['\"]?(.*?)['\"]?\)")  # Attr(name='x'), Key(key='x')

Keys = tuple[Any, ...]

_INNERMOST = re.compile(r"\$\{([^${}]*)\}")
# NeMo registers these two.
_ARITHMETIC: dict[str, Callable[..., float]] = {"multiply": math.prod, "sum": sum}
_MAX_LENGTH = 4096  # references can double a text at each step


class _Budget:
    def __init__(self) -> None:
        self._left = _MAX_NODES

    def spend(self) -> None:
        self._left -= 1
        if self._left < 0:
            raise ValueError(f"it holds more than {_MAX_NODES} values")


def from_omegaconf(pickled: object) -> Any:
    """The `hyper_parameters` of a Lightning checkpoint."""
    budget = _Budget()

    def to_plain(node: object) -> Any:
        budget.spend()
        if isinstance(node, InertObject):
            return to_plain(node.fields.get("_content", node.fields.get("_val", node.entries)))
        if isinstance(node, dict):
            return {key: to_plain(value) for key, value in node.items()}
        return [*map(to_plain, node)] if isinstance(node, list | tuple) else node

    return to_plain(pickled)


def from_fiddle(graph: Mapping[str, Any]) -> Any:
    """The model of an `io.json`, as `model.yaml` has it, but without the classes' defaults."""
    budget = _Budget()

    def follow(node: Any) -> Any:
        is_reference = isinstance(node, dict) and node["type"] == "ref"
        return graph["objects"][node["key"]] if is_reference else node

    def items(node: Any) -> dict[str, Any]:
        return {_LABEL.sub(r"\1", label): item for label, item in follow(node)["items"]}

    def to_plain(node: Any) -> Any:
        budget.spend()
        match node := follow(node):
            case {"type": "leaf"}:
                return node["value"]
            case {"type": "pyref"}:
                return {"_target_": f"{node['module']}.{node['name']}"}
            case {"items": [["IdentityElement()", _]]}:
                return {"_target_": "a pickled object"}
            case {"type": {"name": "list" | "tuple"}}:
                return [to_plain(item) for _, item in node["items"]]
            case {"type": {"name": kind}}:
                fields = {name: to_plain(item) for name, item in items(node).items()}
                is_call = kind in ("Config", "Partial")
                return fields | (to_plain(items(node["metadata"])["fn_or_cls"]) if is_call else {})
        return node

    return to_plain(items(graph["root"])["model"])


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
