"""The routes."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from polyrail.errors import PolyrailError
from polyrail.server import tokens
from polyrail.server.answer import Answer, Json
from polyrail.server.bodies import (
    Body,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    GenerationBody,
    TokenizeBody,
)
from polyrail.server.chat import ChatCompletion
from polyrail.server.completions import Completion
from polyrail.server.errors import ErrorBody, handle, json_response
from polyrail.server.generation_response import GenerationResponse
from polyrail.server.guard import OPEN_PATH, Guard
from polyrail.server.metrics import CountResponses
from polyrail.server.service import Service


def create_app(service: Service) -> FastAPI:
    app = FastAPI(
        title="Polyrail",
        docs_url=None,  # its page loads scripts from another site
        redoc_url=None,
        responses={"4XX": {"model": ErrorBody}, "503": {"model": ErrorBody}},
    )
    for kind in (PolyrailError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, handle)
    app.add_middleware(Guard, service.options)
    app.add_middleware(CountResponses, service.metrics)
    card = {
        "id": service.model,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "polyrail",
        "max_model_len": service.engine.max_length,
    }

    async def convert(work: Callable[[Service, Any], Json], body: Body, http: Request) -> Response:
        service.check_model(body.model)
        with service.queue_slots(1):
            size = len(await http.body())
            return await service.run_in_thread(
                lambda: json_response(work(service, body)), body, size
            )

    async def generate(
        answer: Callable[[Service, Any], Answer], body: GenerationBody, http: Request, prompts: int
    ) -> Response:
        service.check_model(body.model)
        begin = partial(
            service.run_in_thread, partial(answer, service, body), body, len(await http.body())
        )
        return GenerationResponse(service, begin, prompts * (body.n or 1))

    @app.post("/v1/chat/completions")
    async def chat(body: ChatBody, http: Request) -> Response:
        return await generate(ChatCompletion, body, http, prompts=1)

    @app.post("/v1/completions")
    async def complete(body: CompletionBody, http: Request) -> Response:
        return await generate(Completion, body, http, len(body.prompts))

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{model:path}")
    async def describe_model(model: str) -> Response:
        service.check_model(model)
        return json_response(card)

    @app.post("/tokenize")
    async def tokenize(body: TokenizeBody, http: Request) -> Response:
        return await convert(tokens.tokenize, body, http)

    @app.post("/detokenize")
    async def detokenize(body: DetokenizeBody, http: Request) -> Response:
        return await convert(tokens.detokenize, body, http)

    @app.get(OPEN_PATH)
    async def health() -> Response:
        service.engine.check_health()
        return json_response({"status": "ok"})

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app
