"""The KServe v2 protocol: how tensors travel, and how a model describes itself."""

import math
import struct
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from megarun import __version__
from megarun.errors import OptionError, refuse_unknown
from megarun.protocols.translation import MAX_PROMPTS, check_limit
from megarun.protocols.triton import INPUTS, OUTPUTS, WHOLE_VOCABULARY_OUTPUT, Arrays
from megarun.protocols.wire import Refusal, Wire, without_nulls

SERVER_METADATA = {
    "name": "megarun",
    "version": __version__,
    "extensions": ["binary_tensor_data", "model_configuration"],
}
_DTYPES: dict[str, np.dtype[Any]] = {
    "BYTES": np.dtype(object),
    "BOOL": np.dtype(bool),
    **{f"INT{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
}
_PYTHON_TYPES = {"O": (str, bytes), "b": (bool,), "i": (int,), "u": (int,), "f": (int, float)}
_LENGTH = struct.Struct("<I")


@dataclass(frozen=True)
class ServedModel:
    name: str
    version: str

    def check(self, name: str, version: str = "", status: int = 404) -> None:
        """An empty version stands for any."""
        if name != self.name or version not in ("", self.version):
            asked = f"{name!r} at version {version!r}" if version else repr(name)
            served = f"{self.name!r} at version {self.version}"
            raise Refusal(status, f"Request for unknown model: {asked}; this server has {served}")

    def metadata(self) -> dict[str, Any]:
        inputs, outputs = (
            [{"name": name, "datatype": kind, "shape": [-1, -1]} for name, kind in table.items()]
            for table in (INPUTS, OUTPUTS)
        )
        identity = {"name": self.name, "versions": [self.version], "platform": "python"}
        return identity | {"inputs": inputs, "outputs": outputs}

    def config(self) -> dict[str, Any]:
        inputs, outputs = (
            [
                {"name": name, "data_type": f"TYPE_{kind.replace('BYTES', 'STRING')}", "dims": [-1]}
                for name, kind in table.items()
            ]
            for table in (INPUTS, OUTPUTS)
        )
        return {
            "name": self.name,
            "backend": "python",
            "max_batch_size": MAX_PROMPTS,
            "input": [each | {"optional": each["name"] != "prompts"} for each in inputs],
            "output": outputs,
        }


class InputTensor(Wire):
    name: str
    datatype: str
    shape: list[Annotated[int, Field(ge=0, lt=2**31)]] = Field(min_length=1, max_length=2)
    data: list[Any] | None = None
    parameters: dict[str, Any] = Field(default={})

    def read(self, raw: bytes | None) -> NDArray[Any]:
        """From `raw` if that is given, and otherwise from `data`."""
        refuse_unknown("datatype", [self.datatype[:64]], _DTYPES)
        dtype, count = _DTYPES[self.datatype], math.prod(self.shape)
        check_limit(f"the number of values in {self.name}", count, MAX_PROMPTS)
        try:
            flat = self._from_data(dtype) if raw is None else _from_bytes(raw, dtype, count)
            return flat.reshape(self.shape)
        except (ValueError, ArithmeticError, struct.error):
            problem = f"does not hold {count} values of type {self.datatype}, as its shape says"
            raise OptionError(f"the input {self.name} {problem}") from None

    def _from_data(self, dtype: np.dtype[Any]) -> NDArray[Any]:
        values = list(islice(_flatten(self.data or []), MAX_PROMPTS + 1))
        if not all(type(value) in _PYTHON_TYPES[dtype.kind] for value in values):
            raise ValueError
        with np.errstate(over="raise"):
            return np.array(values, dtype)


class RequestedOutput(Wire):
    name: str
    parameters: dict[str, Any] = Field(default={})


class InferRequest(Wire):
    id: str | None = None
    inputs: list[InputTensor] = Field(max_length=len(INPUTS), fail_fast=True)
    outputs: list[RequestedOutput] = Field([], fail_fast=True)
    parameters: dict[str, Any] = Field(default={})

    def model_post_init(self, context: Any) -> None:
        names = [tensor.name[:64] for tensor in self.inputs]
        refuse_unknown("input", names, INPUTS)
        if len(set(names)) < len(names):
            raise OptionError(f"the input {max(names, key=names.count)} is given twice")
        known_outputs = [*OUTPUTS, WHOLE_VOCABULARY_OUTPUT]
        refuse_unknown("output", [output.name[:64] for output in self.outputs], known_outputs)
        # Each of these would change what is read or returned.
        _refuse_parameters(self.inputs, allowed=["binary_data_size"])
        _refuse_parameters(self.outputs, allowed=["binary_data"])
        for name in self.parameters.keys() & (INPUTS.keys() | {"max_tokens", "seed", "stop"}):
            raise OptionError(f"the parameter {name} has no effect; send options as input tensors")

    def read_inputs(self, binary: bytes) -> Arrays:
        """`binary` is what follows the JSON in an HTTP body."""
        arrays, start = {}, 0
        for tensor in self.inputs:
            if (size := tensor.parameters.get("binary_data_size")) is None:
                arrays[tensor.name] = tensor.read(None)
                continue
            if type(size) is not int or not 0 <= size <= len(binary) - start:
                raise OptionError(f"the binary_data_size of {tensor.name} does not fit the body")
            arrays[tensor.name] = tensor.read(binary[start : start + size])
            start += size
        if start < len(binary):
            raise OptionError(
                f"the body has {len(binary) - start} bytes that no input accounts for"
            )
        return arrays

    def select(self, produced: Arrays) -> Arrays:
        """The outputs that were both asked for and produced."""
        names = [output.name for output in self.outputs] or list(OUTPUTS)
        return {n: produced[n] for n in [*names, WHOLE_VOCABULARY_OUTPUT] if n in produced}

    def wants_binary(self, name: str) -> bool:
        default = self.parameters.get("binary_data_output", False)
        own = next((output.parameters for output in self.outputs if output.name == name), {})
        return bool(own.get("binary_data", default))


def read_plain_inputs(values: Any) -> Arrays:
    """The body of `/generate`: one row, with each input as a plain JSON value."""
    if not isinstance(values, dict) or not isinstance(values.get("parameters"), dict | None):
        raise OptionError("the request must be a JSON object of inputs")
    given = without_nulls(values.get("parameters") or {}) | without_nulls(values)
    arrays = {}
    for name in given.keys() - {"parameters", "id"}:
        refuse_unknown("input", [name[:64]], INPUTS)
        data = list(_flatten(given[name]))
        tensor = InputTensor(name=name, datatype=INPUTS[name], shape=[len(data)], data=data)
        arrays[name] = tensor.read(None)
    return arrays


def to_data(array: NDArray[Any]) -> list[Any] | NDArray[Any]:
    """Flat, for JSON."""
    return [item.decode() for item in array.flat] if array.dtype == object else array.reshape(-1)


def describe(name: str, array: NDArray[Any]) -> dict[str, Any]:
    return {"name": name, "datatype": OUTPUTS.get(name, "FP32"), "shape": list(array.shape)}


def to_bytes(array: NDArray[Any]) -> bytes:
    if array.dtype != object:
        return array.astype("<f4", copy=False).tobytes()
    return b"".join(_LENGTH.pack(len(item)) + item for item in array.flat)


def _flatten(value: Any) -> Iterator[Any]:
    if isinstance(value, list):
        for item in value:
            yield from _flatten(item)
    else:
        yield value


def _from_bytes(raw: bytes, dtype: np.dtype[Any], count: int) -> NDArray[Any]:
    if dtype.kind != "O":
        return np.frombuffer(raw, dtype)
    items, end = [], 0
    for _ in range(count):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(raw, end)[0]
        items.append(raw[start:end])
    if end != len(raw):
        raise ValueError
    return np.array(items, object)


def _refuse_parameters(
    tensors: Iterable[InputTensor | RequestedOutput], allowed: Collection[str]
) -> None:
    for tensor in tensors:
        for name, value in tensor.parameters.items():
            if value and name not in allowed:
                raise OptionError(f"the parameter {name[:64]!r} of {tensor.name} is not supported")
