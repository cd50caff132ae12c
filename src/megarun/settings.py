"""The settings of a loaded model: where it runs, and how much it takes on at once."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from megarun.errors import OptionError
from megarun.fields import CheckedFields, checked, flag, integer, invalid, number, one_of


def _device(name: str, value: Any) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", str(value)):
        raise invalid(name, value, "auto, cpu, cuda or cuda:N")
    return str(value)


FP8_RECIPES = ("rowwise", "tensorwise", "delayed", "mxfp8")


def _fp8(name: str, value: Any) -> str | None:
    if isinstance(value, bool):
        return FP8_RECIPES[0] if value else None
    return str(one_of(*FP8_RECIPES)(name, value))


def _proposer(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not value:
        raise invalid(name, value, "auto, off, ngram, mtp or a draft model's path")
    return os.fspath(value)


def _adapters(name: str, value: Any) -> dict[str, str] | None:
    if not isinstance(value, Mapping) or not all(
        isinstance(key, str) and key and isinstance(path, str | os.PathLike)
        for key, path in value.items()
    ):
        raise invalid(name, value, "a mapping from names to paths")
    return {key: os.fspath(path) for key, path in value.items()} or None


@dataclass(frozen=True, init=False, repr=False)
class Settings(CheckedFields):
    """The keyword arguments of `load` that shape the engine."""

    device: str = checked("auto", _device, "cpu, cuda or cuda:N; auto takes a GPU if there is one.")
    dtype: str = checked(
        "auto",
        one_of("auto", "bfloat16", "float16", "float32"),
        "The type of the weights, and on a GPU of the arithmetic; auto keeps the saved type.",
    )
    fp8: str | None = checked(
        None,
        _fp8,
        "Multiply in 8-bit floats: rowwise (if no recipe is named), tensorwise, delayed or mxfp8.",
    )
    quantize: str | None = checked(
        None, one_of("int8", "int4"), "Round the weights as they load: int8 or int4."
    )
    cache_dtype: str = checked(
        "auto",
        one_of("auto", "bfloat16", "float16", "fp8"),
        "The type of the KV cache: bfloat16, float16 or fp8.",
    )
    arithmetic: str = checked(
        "auto",
        one_of("auto", "bfloat16", "int8"),
        "On a CPU, round each matmul's input: to bfloat16, or with quantize to int8.",
    )
    kernels: str = checked(
        "auto", one_of("auto", "tuned", "plain"), "On a GPU: tuned, or plain for PyTorch's own."
    )
    dependent_launch: bool = checked(
        True, flag, "From Hopper on, launch each kernel while the one before is finishing."
    )
    graphs: bool = checked(True, flag, "Record small steps, and replay them without Python.")
    self_check: bool = checked(
        True, flag, "On a GPU, check the kernels and run every size of step while loading."
    )
    speculate: str = checked(
        "auto", _proposer, "Speculative decoding: off, ngram, mtp or a draft model's path."
    )
    adapters: Mapping[str, str] | None = checked(
        None, _adapters, "LoRA adapters that requests may name."
    )
    tp: int = checked(1, integer(1), "Tensor parallelism: split each layer over this many ranks.")
    pp: int = checked(1, integer(1), "Pipeline parallelism: run the layers in this many stages.")
    ep: int = checked(1, integer(1), "Expert parallelism: spread experts over this many ranks.")
    cp: int = checked(
        1, integer(1), "Context parallelism: split each sequence's cache over this many ranks."
    )
    dp: int = checked(1, integer(1), "Data parallelism: run this many replicas.")
    rank_timeout: float = checked(
        30.0, number(2, 1e6), "Seconds of silence after which a rank counts as frozen."
    )
    max_length: int | None = checked(
        None, integer(1), "Most tokens in a prompt and its answer. Default: the model's context."
    )
    max_batch_size: int = checked(256, integer(1), "Most sequences in one step.")
    max_step_tokens: int | None = checked(
        None, integer(1), "Most tokens in one step. Default: 512 on a CPU, 8192 on a GPU."
    )
    cache_tokens: int | None = checked(
        None, integer(1), "Size of the KV cache. Default: from memory_fraction."
    )
    memory_fraction: float | None = checked(
        None,
        number(0.001, 1),
        "Share of the free memory that the cache may use. Default: 0.5 on a CPU, 0.9 on a GPU.",
    )
    prefix_cache: bool = checked(True, flag, "Reuse the cache of prompts that start alike.")

    def __init__(self, /, **settings: Any) -> None:
        super().__init__(**settings)
        if self.fp8 and self.quantize:
            raise OptionError("fp8 and quantize both round the weights; choose one")
        if self.arithmetic == "int8" and not self.quantize:
            raise OptionError("arithmetic='int8' needs quantize='int8' or quantize='int4'")
