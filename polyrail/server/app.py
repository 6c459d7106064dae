"""The routes."""

import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

import polyrail
from polyrail.core.outputs import Task
from polyrail.errors import PolyrailError
from polyrail.server import page, tokens
from polyrail.server.adapters import (
    LoadAdapterBody,
    UnloadAdapterBody,
    load_adapter,
    unload_adapter,
)
from polyrail.server.answer import WholeAnswer
from polyrail.server.anthropic.answer import MessagesAnswer, count_tokens
from polyrail.server.anthropic.request import MessagesBody
from polyrail.server.bodies import (
    Body,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
)
from polyrail.server.chat import ChatCompletion
from polyrail.server.completions import Completion
from polyrail.server.errors import ErrorBody, handle
from polyrail.server.generation_response import GenerationResponse
from polyrail.server.guard import Guard
from polyrail.server.json_writing import Json, json_response
from polyrail.server.pooling import Embeddings, EmbeddingsBody, RerankBody, Reranking
from polyrail.server.request_log import ID_HEADERS, LogRequests
from polyrail.server.responses.answer import ResponsesAnswer, count_input_tokens
from polyrail.server.responses.request import ResponsesBody
from polyrail.server.service import Service
from polyrail.server.state import ServerState

RUNNING: dict[str, tuple[Task, type[Body], Callable[[Service, Any], WholeAnswer]]] = {
    "/v1/chat/completions": ("generate", ChatBody, ChatCompletion),
    "/v1/completions": ("generate", CompletionBody, Completion),
    "/v1/responses": ("generate", ResponsesBody, ResponsesAnswer),
    "/v1/messages": ("generate", MessagesBody, MessagesAnswer),
    "/v1/embeddings": ("embed", EmbeddingsBody, Embeddings),
    "/v1/rerank": ("rerank", RerankBody, Reranking),
}
TOKENIZING: dict[str, tuple[type[Body], Callable[[Service, Any], Json]]] = {
    "/v1/responses/input_tokens": (ResponsesBody, count_input_tokens),
    "/v1/messages/count_tokens": (MessagesBody, count_tokens),
    "/tokenize": (TokenizeBody, tokens.tokenize),
    "/detokenize": (DetokenizeBody, tokens.detokenize),
}
MANAGING: dict[str, tuple[type[Body], Callable[[ServerState, Any], Awaitable[Json]]]] = {
    "/v1/load_lora_adapter": (LoadAdapterBody, load_adapter),
    "/v1/unload_lora_adapter": (UnloadAdapterBody, unload_adapter),
}
SCHEMAS = "#/components/schemas/{model}"


def create_app(state: ServerState) -> ASGIApp:
    routes = FastAPI(
        title="Polyrail",
        version=polyrail.__version__,
        openapi_url=None,  # This also turns off FastAPI's pages, which load another site's scripts.
        responses={"4XX": {"model": ErrorBody}, "503": {"model": ErrorBody}},
    )
    for kind in (PolyrailError, HTTPException, Exception):
        routes.add_exception_handler(kind, handle)
    _add_posts(routes, state)
    _add_lookups(routes, state)
    _add_operation(routes, state)

    options = state.options
    app: ASGIApp = routes if options.api_key is None else Guard(routes, options.api_key)
    if options.allowed_origins:  # It is outside the guard, because a preflight carries no key.
        app = CORSMiddleware(
            app,
            allow_origins=options.allowed_origins,
            allow_methods=("GET", "POST", "DELETE"),
            allow_headers=("*",),
            expose_headers=("retry-after", *map(bytes.decode, ID_HEADERS)),
        )
    return LogRequests(app, state.metrics)


def _add_posts(routes: FastAPI, state: ServerState) -> None:
    """These read their own bodies, since FastAPI would parse even a large one on the event loop."""

    async def run_model(http: Request) -> Response:
        task, kind, answer = RUNNING[http.scope["route"].path]
        body = await state.bodies.read(http, kind)
        service = state.find(body.model, task)
        service.engine.check_task(task)
        begin = partial(state.run_in_thread, partial(answer, service, body), body)
        return GenerationResponse(state, service.engine, begin, body.num_outputs)

    async def tokenize(http: Request) -> Response:
        kind, work = TOKENIZING[http.scope["route"].path]
        body = await state.bodies.read(http, kind)
        service = state.find(body.model)
        with state.queue_slots(1):
            return await state.run_in_thread(lambda: json_response(work(service, body)), body)

    async def manage(http: Request) -> Response:
        kind, work = MANAGING[http.scope["route"].path]
        body = await state.bodies.read(http, kind)
        with state.queue_slots(1):
            return json_response(await work(state, body))

    bodies = {path: kind for path, (_, kind, _) in RUNNING.items()}
    bodies |= {path: kind for path, (kind, _) in TOKENIZING.items()}
    bodies |= {path: kind for path, (kind, _) in MANAGING.items()}
    for path, kind in bodies.items():
        content = {"application/json": {"schema": {"$ref": SCHEMAS.format(model=kind.__name__)}}}
        documented = {"requestBody": {"required": True, "content": content}}
        route = run_model if path in RUNNING else manage if path in MANAGING else tokenize
        routes.post(path, name=path.removeprefix("/v1")[1:], openapi_extra=documented)(route)

    @routes.get("/openapi.json", include_in_schema=False)
    def describe_api() -> Response:
        kinds = dict.fromkeys(bodies.values())
        _, found = models_json_schema([(one, "validation") for one in kinds], ref_template=SCHEMAS)
        document = routes.openapi()
        document["components"]["schemas"] |= found["$defs"]
        return json_response(document)


def _add_lookups(routes: FastAPI, state: ServerState) -> None:
    started = int(time.time())

    def card(name: str, service: Service) -> Json:
        for_openai = {"object": "model", "created": started, "owned_by": "polyrail"}
        created_at = datetime.fromtimestamp(started, UTC).isoformat()
        for_anthropic = {"type": "model", "display_name": name, "created_at": created_at}
        return {
            "id": name,
            **for_openai,
            **for_anthropic,
            "max_model_len": service.engine.max_length,
            "tasks": service.engine.info.tasks,
            "reads_images": service.engine.info.reads_images,
            "parent": service.adapter and service.names[0],
        }

    @routes.get("/v1/models")
    async def list_models() -> Response:
        cards = [card(name, service) for name, service in state.by_name().items()]
        return json_response({"object": "list", "data": cards, "has_more": False})

    @routes.get("/v1/models/{model:path}")
    async def describe_model(model: str) -> Response:
        return json_response(card(model, state.find(model)))

    @routes.get("/v1/responses/{response_id}")
    async def get_response(response_id: str) -> Response:
        return Response(state.responses.get(response_id).response, media_type="application/json")

    @routes.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str) -> Response:
        state.responses.delete(response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})


def _add_operation(routes: FastAPI, state: ServerState) -> None:
    @routes.get("/health")
    async def health() -> Response:
        for service in state.services:
            service.engine.check_health()
        return json_response({"status": "ok"})

    @routes.get("/version")
    async def version() -> Response:
        return json_response({"version": routes.version})

    @routes.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        return Response(generate_latest(state.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def page_file(http: Request) -> Response:
        return page.response(http.scope["route"].path)

    for path in page.FILES:
        routes.api_route(path, methods=["GET", "HEAD"], include_in_schema=False)(page_file)
