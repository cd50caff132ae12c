"""The commonest flags of `vllm serve`, rewritten as megarun's. docs/from-vllm.md lists them."""

import logging
import re
from collections.abc import Callable, Mapping
from itertools import takewhile
from typing import Any

from typer.core import TyperCommand

from megarun.errors import OptionError

logger = logging.getLogger(__name__)

_RENAMED = {
    "--tensor-parallel-size": "--tp",
    "-tp": "--tp",
    "--pipeline-parallel-size": "--pp",
    "-pp": "--pp",
    "--data-parallel-size": "--dp",
    "-dp": "--dp",
    "--gpu-memory-utilization": "--memory-fraction",
    "--max-num-seqs": "--max-batch-size",
    "--max-num-batched-tokens": "--max-step-tokens",
    "--enable-prefix-caching": "--prefix-cache",
    "--no-enable-prefix-caching": "--no-prefix-cache",
    "--uvicorn-log-level": "--log-level",
    "--disable-uvicorn-access-log": "--no-access-log",
    "--enable-reasoning": "--split-reasoning",
}
# These ask for what megarun always does, or tune what it does not have. None changes an answer.
_NEEDLESS_SWITCHES = (
    *("--enable-auto-tool-choice", "--trust-remote-code", "--enforce-eager", "--enable-lora"),
    *("--enable-chunked-prefill", "--no-enable-chunked-prefill", "--enable-expert-parallel"),
    *("--disable-log-requests", "--no-enable-log-requests", "--disable-log-stats"),
    *("--enable-prompt-tokens-details", "--enable-request-id-headers", "--async-scheduling"),
    "--disable-custom-all-reduce",
)
_NEEDLESS_SETTINGS = (
    *("--tool-call-parser", "--max-loras", "--max-lora-rank", "--max-cpu-loras", "--swap-space"),
    *("--block-size", "--distributed-executor-backend", "--guided-decoding-backend"),
    *("--scheduling-policy", "--max-logprobs", "--chat-template-content-format"),
)
# Each with what the values that can be honoured become.
_BY_VALUE: Mapping[str, Mapping[str, list[str]]] = {
    "--dtype": {
        **{name: [f"--dtype={name}"] for name in ("auto", "bfloat16", "float16", "float32")},
        "half": ["--dtype=float16"],
        "float": ["--dtype=float32"],
    },
    "--kv-cache-dtype": {
        **{name: [f"--cache-dtype={name}"] for name in ("auto", "bfloat16", "float16", "fp8")},
        "fp8_e4m3": ["--cache-dtype=fp8"],
    },
    "--quantization": {"fp8": ["--fp8=rowwise"]},
    "--generation-config": {"auto": ["--model-defaults"], "vllm": []},
    "--load-format": {"auto": [], "safetensors": []},
    "--tokenizer-mode": {"auto": []},
    "--seed": {"0": []},
}
_ADVICE = {
    "--seed": "give each request its seed",
    "--quantization": "a quantised save needs no flag, and --quantize rounds another",
    "--hf-overrides": "use --set KEY=VALUE",
    "--rope-scaling": "use --set KEY=VALUE",
    "--speculative-config": "use --speculate",
    "--download-dir": "set HF_HUB_CACHE",
    "--ssl-keyfile": "put a proxy in front for TLS",
    "--ssl-certfile": "put a proxy in front for TLS",
}


def _length(text: str) -> list[str]:
    if text in ("-1", "auto"):
        return []
    if short := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", text):
        unit = {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}[short[2]]
        text = str(int(float(short[1]) * unit))
    return [f"--max-length={text}"]


_CONVERTED: Mapping[str, Callable[[str], list[str]]] = {
    "--model": lambda path: [path],
    "--served-model-name": lambda name: [f"--name={name}"],
    "--max-model-len": _length,
    "--reasoning-parser": lambda _: ["--split-reasoning"],
    "--lora-modules": lambda pair: [f"--adapter={pair}"],
}
_TAKES_A_VALUE = {*_NEEDLESS_SETTINGS, *_BY_VALUE, *_CONVERTED}


def from_vllm(arguments: list[str]) -> list[str]:
    """Any other word stays as it is."""
    rest, words, needless = list(arguments), [], []
    while rest and rest[0] != "--":
        word = rest.pop(0)
        flag, equals, value = word.partition("=")
        flag = flag.replace("_", "-")
        if flag in _TAKES_A_VALUE and not equals:
            if not rest:
                raise OptionError(f"{flag} needs a value")
            value = rest.pop(0)
        if flag in _RENAMED:
            words.append(_RENAMED[flag] + equals + value)
        elif flag in (*_NEEDLESS_SWITCHES, *_NEEDLESS_SETTINGS):
            needless.append(flag)
        elif flag in _CONVERTED:
            words += _CONVERTED[flag](value)
            if flag == "--lora-modules":
                pairs = list(takewhile(re.compile("[^-].*=").match, rest))
                rest[: len(pairs)] = [f"{flag}={pair}" for pair in pairs]
        elif value in _BY_VALUE.get(flag, ()):
            words += _BY_VALUE[flag][value]
        elif flag == "--dtype":  # megarun's own flag has the better message
            words.append(f"{flag}={value}")
        elif flag in _BY_VALUE or flag in _ADVICE:
            advice = _ADVICE.get(flag) or f"choose from {', '.join(_BY_VALUE[flag])}"
            raise OptionError(f"{f'{flag} {value}'.strip()} is not supported; {advice}")
        else:
            words.append(word)
    if needless:
        logger.info("These flags of vLLM's are not needed here: %s.", ", ".join(needless))
    return words + rest


class TakesVllmFlags(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, from_vllm(args))
