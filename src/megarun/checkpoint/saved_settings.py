"""A checkpoint's settings, read by name from several sources that overrule one another."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, overload

from megarun.errors import CheckpointError, OptionError, summarize

T = TypeVar("T")
Default = TypeVar("Default")


class Layer(NamedTuple):
    source: str  # as shown to the user
    values: Mapping[str, Any]
    is_explicit: bool = False  # typed one by one, so a name that nothing reads is a mistake


class Origin(NamedTuple):
    value: Any
    source: str


class SavedSettings:
    """Earlier layers win. A null counts as absent, and hides the layers below it."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.layers = layers
        self.origins: dict[str, Origin] = {}  # of the settings that have been read
        self._asked: set[str] = set()

    @overload
    def get(self, kind: type[T], *names: str) -> T | None: ...
    @overload
    def get(self, kind: type[T], *names: str, default: Default) -> T | Default: ...
    def get(self, kind: type[T], *names: str, default: Any = None) -> Any:
        """The value under any of `names`, which are spellings of one setting."""
        self._asked.update(names)
        for source, values, _ in self.layers:
            present = [name for name in names if name in values]
            for name in present:
                if values[name] is not None:
                    self.origins[name] = Origin(values[name], source)
                    return _as_kind(kind, values[name], f"{name} in {source}")
            if present:
                break
        if default is not None:
            self.origins[names[0]] = Origin(default, "default")
        return default

    def require(self, kind: type[T], *names: str) -> T:
        value = self.get(kind, *names)
        if value is None:
            raise CheckpointError(
                f"the checkpoint does not say its {names[0]}; "
                f"give a --config file, or --set {names[0]}=VALUE"
            )
        return value

    def refuse(self, *names: str, harmless: Sequence[Any] = ()) -> None:
        """Fail if any of these settings, which megarun does not implement, is switched on."""
        for name in names:
            value = self.get(object, name)
            if value and value not in harmless:
                raise self.unsupported(name)
            self.origins.pop(name, None)

    def unsupported(self, name: str) -> CheckpointError:
        value, source = self.origins[name]
        return CheckpointError(f"{name}={reprlib.repr(value)} in {source} is not supported")

    def check_all_used(self) -> None:
        explicit = [name for layer in self.layers if layer.is_explicit for name in layer.values]
        if unused := [name for name in explicit if name not in self._asked]:
            raise OptionError(f"this model has no setting named {summarize(unused)}")


def _as_kind(kind: type, value: Any, what: str) -> Any:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if kind in (int, float):
        if is_number and abs(value) < 2**62 and (kind is float or value == int(value)):
            return kind(value)
    elif kind is bool and value in (0, 1):
        return bool(value)
    elif isinstance(value, kind):
        return value
    raise CheckpointError(f"{what} should be of type {kind.__name__}, not {reprlib.repr(value)}")
