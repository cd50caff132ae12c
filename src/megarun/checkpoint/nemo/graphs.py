"""Plain data from the object graphs in which NeMo saves its configs. Nothing is imported."""

import re
from collections.abc import Mapping
from typing import Any

from megarun.checkpoint.storage.pickles import Record

_MAX_NODES = 200_000  # shared nodes are copied, so a small graph can stand for a vast tree
_LABEL = re.compile(r"\w+\((?:\w+=)?['\"]?(.*?)['\"]?\)")  # Attr(name='x'), Key(key='x')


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
        if isinstance(node, Record):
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
