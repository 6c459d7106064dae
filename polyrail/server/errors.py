"""Turns exceptions into the error bodies and HTTP statuses that each protocol's clients expect."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus

from fastapi import Request, Response
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from polyrail.errors import PolyrailError, RequestError
from polyrail.server.json_writing import Json, json_response
from polyrail.server.request_log import record_of

TYPES = {401: "authentication_error", 429: "rate_limit_error"}
ANTHROPIC_TYPES = TYPES | {404: "not_found_error", 413: "request_too_large"}
ANTHROPIC_PATH = "/v1/messages"


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class ErrorBody(BaseModel):
    error: Problem


class ApiError(PolyrailError):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.headers = status, param, headers
        self.code = code or HTTPStatus(status).name.lower()

    def body(self) -> Json:
        usual = "invalid_request_error" if self.status < 500 else "server_error"
        kind, code = TYPES.get(self.status, usual), self.code
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": code}}

    def anthropic_body(self) -> Json:
        usual = "invalid_request_error" if self.status < 500 else "api_error"
        problem = {"type": ANTHROPIC_TYPES.get(self.status, usual), "message": str(self)}
        return {"type": "error", "error": problem}

    def response(self, path: str) -> Response:
        body = self.anthropic_body() if path.startswith(ANTHROPIC_PATH) else self.body()
        return json_response(body, self.status, self.headers)


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case RequestError() if re.search("(prompt|text) is too long", str(error)):
            return ApiError(400, str(error), code="context_length_exceeded")
        case RequestError():
            return ApiError(400, str(error))
        case PolyrailError():
            return ApiError(503, str(error))
        case HTTPException():
            return ApiError(error.status_code, f"{error.detail}.", headers=error.headers)
    return ApiError(500, "The server failed on this request. Its log says why.")


async def handle(request: Request, error: Exception) -> Response:
    failure = as_api_error(error)
    record_of(request.scope).error = failure.code
    return failure.response(request.scope["path"])


@contextmanager
def errors_about(param: str) -> Iterator[None]:
    """Turn a RequestError into a 400 response whose `param` names the field."""
    try:
        yield
    except RequestError as error:
        raise ApiError(400, str(error), param) from None
