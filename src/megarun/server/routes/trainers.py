"""vLLM's and SGLang's control routes, as RL trainers call them. Each is a call or two of `LLM`."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from fastapi import APIRouter, Depends, Request
from pydantic import Field

from megarun.distributed.layout import Layout
from megarun.engine.runner.devices import chosen_dtype
from megarun.errors import OptionError, refuse_unknown
from megarun.protocols.replies import Json
from megarun.protocols.translation import check_limit
from megarun.protocols.wire import Refusal, Wire
from megarun.server.routes.admin import take_weights
from megarun.server.routes.shared import Body, documented, parse, service_of
from megarun.server.service import Service
from megarun.server.updates import confine

_MAX_ADAPTERS = 64


async def _check_allowed(request: Request) -> None:
    if service_of(request).settings.allow_updates is None:
        raise Refusal(403, "this server takes no control calls; start it with --allow-updates DIR")


router = APIRouter(tags=["RL trainers"], dependencies=[Depends(_check_allowed)])


async def _body(kind: type[Body], request: Request) -> Body:
    """An empty one stands for every default."""
    if not request.state.body:
        return kind.parse({})
    return await service_of(request).work(partial(parse, kind, request))


def _query(request: Request, name: str, *values: str) -> str:
    """One of `values`, of which the first is the default."""
    value = request.query_params.get(name, values[0]).lower()
    refuse_unknown(name, [value[:64]], values)
    return value


async def _at_once(request: Request, change: Callable[[], None]) -> None:
    await service_of(request).engine.run_between_steps(change)


async def _pause(service: Service, mode: str) -> None:
    def change() -> None:
        service.llm.pause()
        if mode == "abort":
            service.llm.abort_all()

    engine = service.engine
    await (engine.run_between_calls if mode == "wait" else engine.run_between_steps)(change)


async def _wake(service: Service, tags: list[str]) -> None:
    """A trainer wakes the weights alone so as to replace them, and an update does that anyway."""
    if tags != ["weights"]:
        await service.engine.run_between_steps(service.llm.wake)


@router.get("/server_info")
@router.get("/get_server_info")
async def server_info(request: Request) -> Json:
    """SGLang's fields are at the top, and vLLM's under `vllm_config`."""
    service = service_of(request)
    llm, settings = service.llm, service.llm.settings
    dtype = chosen_dtype(settings) or await service.work(lambda: llm.checkpoint.dtype)
    num_replicas = llm.frontend.limits.num_replicas
    vllm_config = {
        "model_config": {
            "model": service.model.name,
            "dtype": str(dtype),
            "max_model_len": llm.max_length,
            "quantization": settings.quantize or settings.fp8,
            "logprobs_mode": service.settings.logprobs_mode,
            "return_sampling_mask": False,
        },
        "parallel_config": {
            "tensor_parallel_size": settings.tp,
            "pipeline_parallel_size": settings.pp,
            # Trainers read this to learn whether one call reaches every replica, and here it does.
            "data_parallel_size": 1,
        },
        "lora_config": {
            "max_loras": _MAX_ADAPTERS,
            "max_lora_rank": max(512, llm.checkpoint.config.hidden_size),
        },
        "weight_transfer_config": None,
    }
    return {
        "served_model_name": service.model.name,
        "context_length": llm.max_length,
        "weight_version": llm.version,
        "tp_size": settings.tp,
        "pp_size": settings.pp,
        "ep_size": settings.ep,
        "dp_size": num_replicas,
        "num_gpus": _world_size(service),
        "enable_memory_saver": False,
        "enable_return_routed_experts": llm.frontend.limits.has_experts,
        "vllm_config": vllm_config,
    }


def _world_size(service: Service) -> int:
    llm = service.llm
    return Layout.of(llm.settings).replica_size * llm.frontend.limits.num_replicas


# vLLM's, and those that prime-rl and SkyRL add to it


@router.get("/get_world_size")
async def world_size(request: Request) -> Json:
    return {"world_size": _world_size(service_of(request))}


@router.post("/pause")
async def pause(request: Request) -> Json:
    """`mode` is what becomes of running requests: abort, wait or keep."""
    mode = _query(request, "mode", "abort", "wait", "keep")
    waits = _query(request, "wait_for_inflight_requests", "false", "true") == "true"
    clears_cache = _query(request, "clear_cache", "true", "false") == "true"
    await _pause(service_of(request), "wait" if waits else mode)
    if clears_cache:
        await reset_prefix_cache(request)
    return {"status": "paused"}


@router.post("/resume")
@router.post("/continue_generation")
async def resume(request: Request) -> Json:
    await _at_once(request, service_of(request).llm.resume)
    return {"status": "resumed"}


@router.get("/is_paused")
async def is_paused(request: Request) -> Json:
    return {"is_paused": service_of(request).llm.driver.is_paused}


@router.post("/reset_prefix_cache")
@router.get("/flush_cache")
@router.post("/flush_cache")
async def reset_prefix_cache(request: Request) -> Json:
    await _at_once(request, service_of(request).llm.driver.forget_prefixes)
    return {"success": True}


@router.post("/sleep")
@router.post("/release_memory_occupation")
async def sleep(request: Request) -> Json:
    """Sets aside the weights and the cache, at either of vLLM's levels."""
    _query(request, "level", "1", "2")
    service = service_of(request)
    await service.engine.run_between_calls(partial(service.llm.sleep, weights=True))
    return {"success": True}


@router.post("/wake_up")
async def wake_up(request: Request) -> Json:
    await _wake(service_of(request), request.query_params.getlist("tags"))
    return {"success": True}


@router.get("/is_sleeping")
async def is_sleeping(request: Request) -> Json:
    return {"is_sleeping": service_of(request).llm.driver.is_asleep}


class WeightDirRequest(Wire):
    weight_dir: str | None = Field(None, min_length=1, max_length=4096)
    update_info: dict[str, Any] | None = Field(None, description="Refused.")


@router.post("/update_weights", openapi_extra=documented(WeightDirRequest))
async def update_weights(request: Request) -> Json:
    body = await _body(WeightDirRequest, request)
    if body.weight_dir is None or body.update_info is not None:
        raise OptionError("weights come from a folder, named by weight_dir, and not over NCCL")
    version = await take_weights(service_of(request), body.weight_dir, None)
    return {"status": "ok", "weights_version": version}


class UnloadAdapterRequest(Wire):
    lora_name: str = Field(min_length=1, max_length=200)


class LoadAdapterRequest(UnloadAdapterRequest):
    lora_path: str = Field(min_length=1, max_length=4096, description="Under --allow-updates.")
    load_inplace: bool = Field(False, description="Replace an adapter of the same name.")


@router.post("/v1/load_lora_adapter", openapi_extra=documented(LoadAdapterRequest))
@router.post("/load_lora_adapter", openapi_extra=documented(LoadAdapterRequest))
@router.post("/skyrl/v1/load_lora_adapter", openapi_extra=documented(LoadAdapterRequest))
async def load_adapter(request: Request) -> Json:
    service, body = service_of(request), await _body(LoadAdapterRequest, request)
    # prime-rl's and SkyRL's own routes always replace.
    may_replace = body.load_inplace or not request.scope["path"].startswith("/v1")
    path = await asyncio.to_thread(confine, body.lora_path, service.settings.allow_updates)

    def change() -> None:
        name, loaded = body.lora_name, service.served.adapters
        if name == service.model.name or (name in loaded and not may_replace):
            raise OptionError(f"the name {name!r} is in use; load_inplace replaces an adapter")
        check_limit("the number of adapters", len({name, *loaded}), _MAX_ADAPTERS)
        # Other trainers' adapters keep some of their files above the path, which is not confined.
        if not (path / "adapter_config.json").is_file():
            raise OptionError("lora_path must be a PEFT folder, with an adapter_config.json")
        service.llm.load_adapter(name, path)

    await _at_once(request, change)
    return {"status": "ok"}


@router.post("/v1/unload_lora_adapter", openapi_extra=documented(UnloadAdapterRequest))
async def unload_adapter(request: Request) -> Json:
    service, body = service_of(request), await _body(UnloadAdapterRequest, request)

    def change() -> None:
        if body.lora_name not in service.served.adapters:
            raise Refusal(404, f"no adapter named {body.lora_name!r} is loaded")
        service.served.unloaded.add(body.lora_name)
        service.llm.unload_adapter(body.lora_name)

    await _at_once(request, change)
    return {"status": "ok"}


# SGLang's


class PauseRequest(Wire):
    mode: Literal["abort", "retract", "in_place"] = "abort"


@router.post("/pause_generation", openapi_extra=documented(PauseRequest))
async def pause_generation(request: Request) -> Json:
    body = await _body(PauseRequest, request)
    await _pause(service_of(request), "abort" if body.mode == "abort" else "keep")
    return {"status": "ok"}


class AbortRequest(Wire):
    rid: str = ""
    abort_all: bool = False


@router.post("/abort_request", openapi_extra=documented(AbortRequest))
async def abort_request(request: Request) -> Json:
    service, body = service_of(request), await _body(AbortRequest, request)
    if body.abort_all:
        await _at_once(request, service.llm.abort_all)
    elif task := service.tasks_by_rid.get(body.rid):
        await _at_once(request, partial(service.llm.driver.abort, [task]))
    return {"success": True}


class DiskUpdateRequest(Wire):
    model_path: str = Field(min_length=1, max_length=4096, description="Under --allow-updates.")
    weight_version: str | None = Field(None, min_length=1, max_length=256)
    abort_all_requests: bool = False
    load_format: str | None = Field(None, description="No effect: the files say what they are.")
    flush_cache: bool = Field(True, description="No effect: the old cache is never used.")


@router.post("/update_weights_from_disk", openapi_extra=documented(DiskUpdateRequest))
async def update_weights_from_disk(request: Request) -> Json:
    service, body = service_of(request), await _body(DiskUpdateRequest, request)
    if body.abort_all_requests:
        # A path that is refused must not cost the running requests.
        await asyncio.to_thread(confine, body.model_path, service.settings.allow_updates)
        await _at_once(request, service.llm.abort_all)
    version = await take_weights(service, body.model_path, body.weight_version)
    return {"success": True, "message": f"Now serving {version}.", "weight_version": version}


class WakeRequest(Wire):
    tags: list[str] = Field([], fail_fast=True)


@router.post("/resume_memory_occupation", openapi_extra=documented(WakeRequest))
async def resume_memory_occupation(request: Request) -> Json:
    await _wake(service_of(request), (await _body(WakeRequest, request)).tags)
    return {"success": True}


@router.get("/get_weight_version")
@router.get("/get_model_info")
@router.get("/model_info")
async def model_info(request: Request) -> Json:
    service = service_of(request)
    version = service.llm.version
    return {"model_path": service.model.name, "is_generation": True, "weight_version": version}


@router.get("/v1/loads")
async def loads(request: Request) -> Json:
    service = service_of(request)
    num_running = min(service.engine.stats.num_running, service.num_sequences)
    num_waiting = service.num_sequences - num_running
    return {"loads": [{"num_running_reqs": num_running, "num_waiting_reqs": num_waiting}]}
