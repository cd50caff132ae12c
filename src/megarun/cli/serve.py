"""`megarun serve`."""

import logging
import os
from pathlib import Path
from typing import Annotated

from typer import Option

from megarun.cli.flags import Model, ModelFlags, with_shared_flags
from megarun.errors import OptionError
from megarun.server.ports import check_can_listen
from megarun.server.settings import Login, ServerSettings
from megarun.util.fields import one_of

_LOG_LEVELS = ("debug", "info", "warning", "error", "critical")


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
        name=Path(model).absolute().name if name is None else name,
        max_queue=max_queue,
        max_connections=max_connections,
        request_memory=request_memory,
        stall_seconds=stall_seconds,
        unread_seconds=unread_seconds,
        shutdown_seconds=shutdown_seconds,
        split_reasoning=split_reasoning,
        access_log=access_log,
        allow_updates=allow_updates,
        follow=model if follow else None,
    )
    check_can_listen(settings)

    from megarun.loading import load_isolated
    from megarun.server.connections import raise_descriptor_limit
    from megarun.server.running import Server
    from megarun.server.updates import steps_to_follow

    if follow and not steps_to_follow(Path(model).expanduser()):
        raise OptionError(f"--follow needs a run's folder, and {model!r} holds no saves")
    raise_descriptor_limit()
    with load_isolated(model, **flags.keywords) as llm:
        # Kernels are compiled or loaded at first use, which no client should have to wait for.
        llm.generate([0], max_tokens=min(2, llm.max_length - 1), top_p=0.9, logprobs=1)
        Server(llm, settings).serve()
