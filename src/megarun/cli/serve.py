"""`megarun serve`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from megarun.cli.flags import Model, ModelFlags, with_shared_flags
from megarun.server.ports import check_can_listen
from megarun.server.settings import Login, ServerSettings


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
    shutdown_seconds: Annotated[
        float, Option(help="How long running requests may go on after SIGTERM.")
    ] = ServerSettings.shutdown_seconds,
    flags: ModelFlags,
) -> None:
    """Serve OpenAI, NeMo, Megatron-LM and Triton clients, and a web page."""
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
        shutdown_seconds=shutdown_seconds,
    )
    check_can_listen(settings)

    from megarun.loading import load_isolated
    from megarun.server.running import Server

    with load_isolated(model, **flags.keywords) as llm:
        # Kernels are compiled or loaded at first use, which no client should have to wait for.
        llm.generate([0], max_tokens=min(2, llm.max_length - 1), top_p=0.9, logprobs=1)
        Server(llm, settings).serve()
