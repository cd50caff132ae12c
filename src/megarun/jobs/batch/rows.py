"""One row of an input file, and finding things in it."""

import json
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from megarun.errors import PromptError, summarize

Fields = dict[str, Any]

PROMPT_FIELDS = ("prompt", "query", "input", "text", "messages")
# ShareGPT's and Alpaca's.
DATA_SET_FIELDS = ("conversations", "instruction")
# Whatever the task, these names in the output are never the input's.
_RESERVED = frozenset({"index", "text", "error"})

_MAX_DEPTH = 100  # well short of where writing a row back would overflow the stack


class Row(NamedTuple):
    position: int  # from 0; headers and blank lines do not count
    fields: Fields
    problem: str | None = None  # why it cannot be answered


def find_field(names: Collection[str], wanted: Sequence[str]) -> str | None:
    """The first of `wanted` that is in `names`, whatever its case and the spaces around it."""
    for name in wanted:
        if name in names:
            return name
        alike = [each for each in names if each.strip().casefold() == name.casefold()]
        if len(alike) > 1:
            raise PromptError(f"the fields {alike} could each be {name!r}; keep one")
        if alike:
            return alike[0]
    return None


def required_field(fields: Fields, wanted: Sequence[str]) -> str:
    name = find_field(fields, wanted)
    if name is None:
        raise PromptError(
            f"the row has no field {' or '.join(wanted)}; it has {summarize(fields) or 'none'}"
        )
    return name


def structured(fields: Fields, name: str) -> Any:
    """A table's cell holds an object or a list as JSON text."""
    value = fields[name]
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value) if value.strip() else None
    except PromptError as error:
        raise PromptError(f"in the field {name!r}: {error}") from None


def given_values(options: Fields) -> Fields:
    """A table with gaps fills them with nulls, and makes floats of the integers beside them."""
    return {name: _whole(value) for name, value in options.items() if value is not None}


def _whole(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_whole, value))
    # Past 2**53, digits have been lost.
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) <= 2**53
    return int(value) if is_whole else value


def kept_name(name: str, own: Collection[str], answered: Collection[str]) -> str:
    """What the output calls a field of the input."""
    if name not in _RESERVED and name not in answered:
        return name
    while name in own:
        name = f"input_{name}"
    return name


def size_of(row: Row) -> int:
    """Roughly, in characters."""
    return len(repr(row.fields))


def repeated(names: Sequence[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def parse_json(text: str) -> Any:
    """Raises PromptError for what is not JSON, and for JSON that could not be written back."""
    try:
        value = _DECODER.decode(text)
        if text.count("[") + text.count("{") <= _MAX_DEPTH or _fits(value, _MAX_DEPTH):
            return value
    except json.JSONDecodeError as error:
        raise PromptError(f"not valid JSON at character {error.pos + 1}: {error.msg}") from None
    except ValueError as error:
        raise PromptError(str(error)) from None
    except RecursionError:
        pass
    raise PromptError(f"the JSON is nested more than {_MAX_DEPTH} deep")


def _fits(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return True
    items = value.values() if isinstance(value, dict) else value
    return depth > 0 and all(_fits(item, depth - 1) for item in items)


def _to_object(pairs: list[tuple[str, Any]]) -> Fields:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError(f"the key {repeated([key for key, _ in pairs])[0]!r} appears twice")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_to_object)
