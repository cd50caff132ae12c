"""Jinja as transformers sets it up, with limits on a template's time and on what it writes."""

import json
import time
from collections.abc import Mapping, Sized
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

MAX_SECONDS = 2  # of the thread's own time, so that a busy machine fails nothing
MAX_CHARACTERS = 2**26
_MAX_BITS = 2**16
_DEADLINE = "the deadline"  # no template can spell this name


def new_deadline() -> float:
    return time.thread_time() + MAX_SECONDS


def render(source: str, context: Mapping[str, Any], deadline: float | None = None) -> str:
    """Raises whatever the template does: it can fail in any way that an expression can."""
    template, pieces, length = compile_template(source), [], 0
    for piece in template.generate({**context, _DEADLINE: deadline or new_deadline()}):
        length += len(piece)
        _check_length(length)
        pieces.append(piece)
    return "".join(pieces)


@lru_cache(maxsize=8)
def compile_template(source: str) -> Template:
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters |= {"tojson": _to_json, "within_limits": _within_limits}
    environment.filters["own_list"] = pass_context(lambda _, items: _OwnList(items))
    environment.globals["raise_exception"] = _raise
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)

    # Only loops and macros repeat, and only what is stored or passed on can keep doubling.
    tree = _MarkOwnLists().visit(environment.parse(source))
    for assignment in list(tree.find_all(nodes.Assign)):
        assignment.node = _checked(assignment.node)
    for block in list(tree.find_all((nodes.For, nodes.Macro))):
        assert isinstance(block, nodes.For | nodes.Macro)
        names = [each.name for each in block.args] if isinstance(block, nodes.Macro) else []
        values = [nodes.Const(None), *(nodes.Name(name, "load") for name in names)]
        block.body[:0] = [nodes.ExprStmt(_checked(value), lineno=block.lineno) for value in values]
    tree.set_environment(environment)
    return environment.from_string(tree)


class _OwnList(list[Any]):
    """A list that the template wrote out itself. Builds of Kimi K2's keep call ids in one."""


class _MarkOwnLists(NodeTransformer):
    def visit_List(self, node: nodes.List) -> nodes.Filter:
        self.generic_visit(node)
        return nodes.Filter(node, "own_list", [], [], None, None, lineno=node.lineno)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        is_queue = isinstance(obj, _OwnList) and attr in ("append", "pop")
        return is_queue or super().is_safe_attribute(obj, attr, value)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for repeated, count in (left, right), (right, left):
            if isinstance(repeated, Sized) and isinstance(count, int):
                _check_length(len(repeated) * count)
        if isinstance(left, int) and isinstance(right, int):
            num_bits = left.bit_length() * (right if operator == "**" else 1)
            if num_bits > _MAX_BITS:
                raise ValueError("it computes a number that is too large")
        return super().call_binop(context, operator, left, right)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and here changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _checked(value: nodes.Node) -> nodes.Filter:
    return nodes.Filter(value, "within_limits", [], [], None, None, lineno=value.lineno)


@pass_context
def _within_limits(context: Context, value: Any) -> Any:
    if time.thread_time() > context[_DEADLINE]:
        raise TimeoutError(f"it ran for over {MAX_SECONDS} seconds")
    if isinstance(value, str | list):
        _check_length(len(value))
    return value


def _check_length(length: int) -> None:
    if length > MAX_CHARACTERS:
        raise ValueError(f"it wrote over {MAX_CHARACTERS:,} characters")


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML, which the model never saw in training."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise(message: str) -> NoReturn:
    raise ValueError(message)
