"""Answers a line of one of OpenAI's batch files, with the server's own routes."""

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from polyrail import Engine, PolyrailError, Request, SamplingParams
from polyrail.cli.jobs.settings import non_defaults
from polyrail.cli.jobs.window import Work
from polyrail.rows import structured
from polyrail.server.answer import WholeAnswer, new_id
from polyrail.server.app import RUNNING
from polyrail.server.body_reader import parse_body
from polyrail.server.errors import ApiError, as_api_error
from polyrail.server.options import ServedModel, ServerOptions
from polyrail.server.response_store import ResponseStore
from polyrail.server.service import Service

logger = logging.getLogger(__name__)


class BatchService(Service):
    def __init__(self, engine: Engine, model: str, defaults: SamplingParams) -> None:
        """`defaults` has the command's flags, which a body's own fields override."""
        served = ServedModel(model, engine.info.options, ServerOptions())
        super().__init__(engine, served, ResponseStore(0))
        self.allowed_images = None
        self._defaults, self._has_warned = defaults, False
        self._stated: set[str] = set()
        """The fields that the body in hand sets, even if only to their defaults."""

    def prepare(self, prompts: list[Any], params: SamplingParams) -> list[Request]:
        stated = {name: getattr(params, name) for name in self._stated & vars(params).keys()}
        return super().prepare(prompts, replace(self._defaults, **stated | non_defaults(params)))

    def work(self, cells: Mapping[str, Any]) -> Work:
        url, method = cells.get("url"), cells.get("method") or "POST"
        if not isinstance(url, str) or url not in RUNNING or method != "POST":
            raise ApiError(404, f"A row must POST to one of {', '.join(RUNNING)}.", "url")
        task, kind, write = RUNNING[url]
        body = parse_body(json.dumps(structured(cells["body"]), default=str).encode(), kind)
        if vars(body).get("stream"):
            raise ApiError(400, "A batch job cannot stream. Remove stream.", "stream")
        if body.model not in (None, self.model) and not self._has_warned:
            logger.warning("Rows ask for the model %r, and get %s.", body.model, self.model)
            self._has_warned = True
        self.engine.check_task(task)
        self._stated = {name for name in body.model_fields_set if getattr(body, name) is not None}
        answer = write(self, body)
        return Work(answer.requests, lambda: _answered(answer))


def failure(error: PolyrailError) -> dict[str, Any]:
    """OpenAI keeps failures in a second file. Here each stays in its row's place."""
    problem = as_api_error(error)
    summary = {"code": problem.code, "message": str(problem)}
    return {"response": _response(problem.status, problem.body()), "error": summary}


def _answered(answer: WholeAnswer) -> dict[str, Any]:
    requests = enumerate(answer.requests)
    deltas = [(index, delta) for index, one in requests for delta in one.take_deltas()]
    return {"response": _response(200, json.loads(answer.whole(deltas))), "error": None}


def _response(status: int, body: object) -> dict[str, Any]:
    return {"status_code": status, "request_id": new_id("req_"), "body": body}
