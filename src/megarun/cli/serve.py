"""`megarun serve`, which also takes the commonest flags of `vllm serve`."""

import logging
import os
import re
from collections.abc import Callable, Mapping
from itertools import takewhile
from typing import Annotated, Any

from typer import Option

from megarun.cli.flags import Model, ModelFlags, with_shared_flags
from megarun.cli.help import ShortHelp
from megarun.errors import OptionError
from megarun.fields import one_of
from megarun.server.connections import check_can_listen
from megarun.server.settings import Login, ServerSettings
from megarun.urls import as_path

_LOG_LEVELS = ("debug", "info", "warning", "error", "critical")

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


@with_shared_flags
def serve(
    model: Model,
    *,
    host: Annotated[str, Option(help="The address to listen on.")] = ServerSettings.host,
    port: Annotated[int, Option(help="The HTTP port; 0 is any free one.")] = 8000,
    grpc_port: Annotated[int | None, Option(help="Also serve Triton's gRPC, here.")] = None,
    name: Annotated[
        str | None, Option(help="What clients call the model. Default: the end of its path.")
    ] = None,
    api_key: Annotated[
        str | None, Option(help="Require this key. Default: $MEGARUN_API_KEY.")
    ] = None,
    username: Annotated[str | None, Option(help="Require this login, with --password.")] = None,
    password: Annotated[
        str | None, Option(help="That login's password. Default: $MEGARUN_PASSWORD.")
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        Option(help="Another name of this server, such as a proxy's. May be repeated."),
    ] = None,
    max_queue: Annotated[
        int, Option(help="Most sequences running or waiting; more get status 429.")
    ] = ServerSettings.max_queue,
    max_connections: Annotated[
        int, Option(help="Most open connections; the longest idle one makes room.")
    ] = ServerSettings.max_connections,
    request_memory: Annotated[
        int, Option(help="MiB that all requests may hold, in bodies, tokens and replies.")
    ] = ServerSettings.request_memory,
    stall_seconds: Annotated[
        float, Option(help="How long a request may take to begin, or may pause in its body.")
    ] = ServerSettings.stall_seconds,
    unread_seconds: Annotated[
        float, Option(help="How long a client may go without reading its reply.")
    ] = ServerSettings.unread_seconds,
    split_reasoning: Annotated[
        bool, Option(help="Give a chat's reasoning apart from its content.")
    ] = True,
    logprobs_mode: Annotated[
        str, Option(help="With processed_logprobs, new tokens' log-probs are as they were sampled.")
    ] = ServerSettings.logprobs_mode,
    allow_updates: Annotated[
        str | None, Option(metavar="DIR", help="Let POST /v1/weights load from under this folder.")
    ] = None,
    follow: Annotated[
        bool, Option("--follow", help="Take each new whole save of the run.")
    ] = False,
    log_level: Annotated[
        str, Option(help=f"One of {', '.join(_LOG_LEVELS)}. The access log is at info.")
    ] = "info",
    access_log: Annotated[bool, Option(help="Log a line for each request.")] = True,
    shutdown_seconds: Annotated[
        float, Option(help="How long running requests may go on after SIGTERM.")
    ] = ServerSettings.shutdown_seconds,
    flags: ModelFlags,
) -> None:
    """Serve OpenAI, Anthropic, NeMo, Megatron-LM and Triton clients, and a web page.

    The commonest flags of `vllm serve` work too.
    """
    level = one_of(*_LOG_LEVELS)("log_level", log_level.lower())
    logging.getLogger("megarun").setLevel(level.upper())
    # Not through typer, which takes an empty variable for an absent one.
    login = Login(
        os.environ.get("MEGARUN_API_KEY") if api_key is None else api_key,
        username,
        os.environ.get("MEGARUN_PASSWORD") if password is None and username else password,
    )
    settings = ServerSettings(
        host=host,
        port=port,
        grpc_port=grpc_port,
        login=login,
        allowed_hosts=allow_host or (),
        name=_default_name(model) if name is None else name,
        max_queue=max_queue,
        max_connections=max_connections,
        request_memory=request_memory,
        stall_seconds=stall_seconds,
        unread_seconds=unread_seconds,
        shutdown_seconds=shutdown_seconds,
        split_reasoning=split_reasoning,
        logprobs_mode=logprobs_mode,
        access_log=access_log,
        allow_updates=allow_updates,
        follow=model if follow else None,
    )
    check_can_listen(settings)

    from megarun.loader import load_isolated
    from megarun.server.app import Server
    from megarun.server.connections import raise_descriptor_limit
    from megarun.server.updates import steps_to_follow

    if follow and not steps_to_follow(as_path(model).expanduser()):
        raise OptionError(f"--follow needs a run's folder, and {model!r} holds no saves")
    raise_descriptor_limit()
    with load_isolated(model, **flags.keywords) as llm:
        # Kernels are compiled or loaded at first use, which no client should have to wait for.
        llm.generate([0], max_tokens=min(2, llm.max_length - 1), top_p=0.9, logprobs=1)
        Server(llm, settings).serve()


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


class TakesVllmFlags(ShortHelp):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, from_vllm(args))


def _default_name(model: str) -> str:
    from megarun.checkpoint.types import run_name

    return run_name(as_path(model))
