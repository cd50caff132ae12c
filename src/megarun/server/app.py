"""The FastAPI application."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI
from starlette.exceptions import HTTPException

from megarun import __version__
from megarun.server.bodies import JsonReply
from megarun.server.gate import Gate, error_reply
from megarun.server.routes import (
    anthropic,
    megatron,
    openai,
    operation,
    page,
    scoring,
    tokenizer,
    triton,
    weights,
)
from megarun.server.service import Service
from megarun.server.settings import Login


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Routes parse their own bodies, so the schemas that those refer to are gathered here."""
        document = super().openapi()
        shared = document.setdefault("components", {}).setdefault("schemas", {})
        for operations in document["paths"].values():
            for each in operations.values():
                for content in each.get("requestBody", {}).get("content", {}).values():
                    shared |= content["schema"].pop("$defs", {})
        return document


def build_app(service: Service, logins: Mapping[int, Login]) -> FastAPI:
    app = _App(
        title="megarun",
        version=__version__,
        # FastAPI's pages load their scripts from other hosts.
        docs_url=None,
        redoc_url=None,
        default_response_class=JsonReply,
        exception_handlers={HTTPException: error_reply},
    )
    app.state.service = service
    for module in (
        openai,
        anthropic,
        megatron,
        triton,
        tokenizer,
        scoring,
        operation,
        weights,
        page,
    ):
        app.include_router(module.router)
    app.add_middleware(Gate, service=service, logins=logins)
    return app
