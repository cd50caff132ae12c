"""Serve Triton's clients, in place of NeMo's deploy_inframework_triton.py and DeployPyTriton."""

import logging
from argparse import ArgumentParser
from dataclasses import replace

import torch

from megarun.cli.terminal import run_program
from megarun.compat.nemo2 import (
    MAX_SEQUENCE_LENGTH,
    CommonInferenceParams,
    InferenceRequest,
    MegatronLLMDeploy,
    MegatronLLMDeployableNemo2,
    dict_to_str,
    load_for_serving,
)
from megarun.compat.shared import Hardware, api_login, new_parser
from megarun.distributed.layout import Layout
from megarun.errors import OptionError
from megarun.server.app import Server
from megarun.server.connections import check_can_listen
from megarun.server.settings import ServerSettings

__all__ = [
    "CommonInferenceParams",
    "DeployPyTriton",
    "InferenceRequest",
    "MegatronLLMDeploy",
    "MegatronLLMDeployableNemo2",
    "dict_to_str",
]

logger = logging.getLogger("megarun.compat.triton_deploy")  # also when it is __main__

_ADDRESS, _HTTP_PORT, _GRPC_PORT = "127.0.0.1", 8000, 8001


class DeployPyTriton:
    """`deploy()`, then `serve()`, which blocks, or `run()`, which does not; then `stop()`."""

    def __init__(
        self,
        triton_model_name: str,
        triton_model_version: int = 1,
        checkpoint_path: str | None = None,
        model: MegatronLLMDeployableNemo2 | None = None,
        max_batch_size: int = 128,
        http_port: int = _HTTP_PORT,
        grpc_port: int = _GRPC_PORT,
        address: str = _ADDRESS,
        allow_grpc: bool = True,
        allow_http: bool = True,
        streaming: bool = False,
    ) -> None:
        if streaming:
            raise OptionError("streaming is not part of this model's Triton interface")
        if not (allow_http or allow_grpc):
            raise OptionError("allow_http and allow_grpc are both off")
        if model is None and checkpoint_path is None:
            raise OptionError("give either model or checkpoint_path")
        # The server calls the engine itself, and would pass over any other code.
        infer = getattr(type(model), "triton_infer_fn", None)
        if model is not None and infer is not MegatronLLMDeployableNemo2.triton_infer_fn:
            raise OptionError("model must have the triton_infer_fn of MegatronLLMDeployableNemo2")
        self.model = model
        self.checkpoint_path = checkpoint_path
        self.server: Server | None = None
        self._settings = ServerSettings(
            host=address,
            port=http_port if allow_http else None,
            grpc_port=grpc_port if allow_grpc else None,
            login=api_login(),
            name=triton_model_name,
            version=triton_model_version,
        )

    def deploy(self) -> None:
        settings = _with_free_ports(self._settings)
        self.model = self.model or MegatronLLMDeployableNemo2(self.checkpoint_path)
        if self.model.random_seed is not None:
            logger.warning("The model's random_seed is not for clients, which send their own.")
        self.server = Server(self.model.llm, settings)

    def serve(self) -> None:
        self._deployed().serve()

    def run(self) -> None:
        self._deployed().start()

    def stop(self) -> None:
        self._deployed().stop()

    def _deployed(self) -> Server:
        if self.server is None:
            raise OptionError("call deploy() first")
        return self.server


def _with_free_ports(settings: ServerSettings) -> ServerSettings:
    """gRPC is on by default, and its absence should not stop those who only want HTTP."""
    if settings.port is None or settings.grpc_port != _GRPC_PORT:
        check_can_listen(settings)
        return settings
    http_only = replace(settings, grpc_port=None)
    check_can_listen(http_only)
    try:
        check_can_listen(settings)
    except OptionError as error:
        logger.warning("Warning: serving HTTP alone: %s", error)
        return http_only
    return settings


def build_parser() -> ArgumentParser:
    parser = new_parser("triton_deploy", __doc__)
    add = parser.add_argument
    add("-nc", "--nemo_checkpoint", required=True, help="any checkpoint that megarun opens")
    add("-tmn", "--triton_model_name", required=True, help="what clients call the model")
    add("-tmv", "--triton_model_version", type=int, default=1)
    add("-trp", "--triton_port", type=int, default=_HTTP_PORT, help="(default: %(default)s)")
    add("-tha", "--triton_http_address", default=_ADDRESS, help="(default: %(default)s)")
    add("--grpc_port", type=int, default=_GRPC_PORT, help="(default: %(default)s)")
    add("-ng", "--num_gpus", type=int, default=1, help="on each node; spare ones hold replicas")
    add("-nn", "--num_nodes", type=int, default=1, help="more than 1 needs torchrun or Slurm")
    add("-tps", "--tensor_parallelism_size", type=int, default=1)
    add("-pps", "--pipeline_parallelism_size", type=int, default=1)
    add("-cps", "--context_parallel_size", type=int, default=1)
    add("-emps", "--expert_model_parallel_size", type=int, default=1)
    add("-mbs", "--max_batch_size", type=int, default=8, help="rows that run together")
    add("-dm", "--debug_mode", action="store_true", help="log more")
    add("-fd", "--enable_flash_decode", action="store_true", help="no effect")
    add("-lc", "--legacy_ckpt", action="store_true", help="no effect: old saves load as they are")
    return parser


def _run_script() -> None:
    args = build_parser().parse_args()
    if args.debug_mode:
        logging.getLogger("megarun").setLevel(logging.DEBUG)
    settings = ServerSettings(
        host=args.triton_http_address,
        port=args.triton_port,
        grpc_port=args.grpc_port,
        login=api_login(),
        name=args.triton_model_name,
        version=args.triton_model_version,
    )
    settings = _with_free_ports(settings)
    layout = Layout(
        tp=args.tensor_parallelism_size,
        pp=args.pipeline_parallelism_size,
        ep=args.expert_model_parallel_size,
        cp=args.context_parallel_size,
    )
    with load_for_serving(
        Hardware(layout=layout, num_devices=args.num_gpus * args.num_nodes, dtype=torch.bfloat16),
        args.nemo_checkpoint,
        MAX_SEQUENCE_LENGTH,
        max_batch_size=args.max_batch_size,
        is_isolated=True,
    ) as llm:
        Server(llm, settings).serve()


def main() -> None:
    run_program(_run_script)


if __name__ == "__main__":
    main()
