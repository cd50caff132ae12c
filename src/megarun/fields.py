"""Dataclass fields that carry their own help text and check.

One declaration then serves the Python API, the command-line flags and the documentation.
"""

import dataclasses
import math
import reprlib
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, Self

from megarun.errors import OptionError, refuse_unknown

# Takes a field's name and value; returns the value in its standard form or raises OptionError.
Check = Callable[[str, Any], Any]


def checked(default: Any, check: Check, description: str) -> Any:
    return dataclasses.field(default=default, metadata={"check": check, "help": description})


class CheckedFields:
    """The base of a frozen dataclass made of `checked` fields. None stands for the default."""

    __dataclass_fields__: dict[str, dataclasses.Field[Any]]
    _given: list[str]

    def __init__(self, /, **values: Any) -> None:
        refuse_unknown("option", values, self.__dataclass_fields__)
        for name, field in self.__dataclass_fields__.items():
            value = values.get(name)
            value = field.default if value is None else field.metadata["check"](name, value)
            object.__setattr__(self, name, value)
        object.__setattr__(self, "_given", [name for name in values if values[name] is not None])

    def __post_init__(self) -> None:
        """msgspec calls this, and not `__init__`, on the copy that a rank receives."""
        object.__setattr__(self, "_given", list(self.changed()))

    def given(self) -> dict[str, Any]:
        """The fields that were set, even if to their defaults."""
        return {name: getattr(self, name) for name in self._given}

    def changed(self) -> dict[str, Any]:
        """The fields that differ from their defaults."""
        values = (
            (field, getattr(self, field.name)) for field in self.__dataclass_fields__.values()
        )
        return {field.name: value for field, value in values if value != field.default}

    def replace(self, /, **changes: Any) -> Self:
        return type(self)(**(self.given() | changes))

    def __repr__(self) -> str:
        values = ", ".join(f"{name}={value!r}" for name, value in self.changed().items())
        return f"{type(self).__name__}({values})"


def invalid(name: str, value: Any, expected: str) -> OptionError:
    return OptionError(f"{name} must be {expected}, not {reprlib.repr(value)}")


def integer(minimum: int, maximum: float = math.inf) -> Check:
    def check(name: str, value: Any) -> int:
        is_integer = isinstance(value, Integral) and not isinstance(value, bool)
        if not is_integer or not minimum <= value <= maximum:
            raise invalid(name, value, f"an integer {_describe_range(minimum, maximum)}")
        return int(value)

    return check


def number(minimum: float, maximum: float) -> Check:
    def check(name: str, value: Any) -> float:
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if not is_number or not minimum <= value <= maximum:
            raise invalid(name, value, f"a number {_describe_range(minimum, maximum)}")
        return float(value)

    return check


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise invalid(name, value, "true or false")
    return value


def one_of(*choices: str) -> Check:
    def check(name: str, value: Any) -> str:
        # A torch.dtype prints as "torch.<name>".
        if (text := str(value).removeprefix("torch.")) not in choices:
            raise invalid(name, value, f"one of {', '.join(choices)}")
        return text

    return check


def _describe_range(minimum: float, maximum: float) -> str:
    return f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
