"""Turns exceptions into the error bodies and HTTP statuses that OpenAI's clients expect."""

import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from polyrail.errors import PolyrailError, RequestError

TYPES = {401: "authentication_error", 429: "rate_limit_error"}


def as_json(content: object) -> bytes:
    # The output is ASCII, because UTF-8 cannot encode a lone surrogate, and some clients
    # treat U+2028 as the end of a line.
    return json.dumps(content, separators=(",", ":")).encode()


def json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(as_json(content), status, headers, "application/json")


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
        self.status, self.param, self.code, self.headers = status, param, code, headers

    def body(self) -> dict[str, Any]:
        usual = "invalid_request_error" if self.status < 500 else "server_error"
        kind = TYPES.get(self.status, usual)
        code = self.code or HTTPStatus(self.status).name.lower()
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": code}}

    def response(self) -> Response:
        return json_response(self.body(), self.status, self.headers)


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case RequestError() if "prompt is too long" in str(error):
            return ApiError(400, str(error), code="context_length_exceeded")
        case RequestError():
            return ApiError(400, str(error))
        case PolyrailError():
            return ApiError(503, str(error))
        case RequestValidationError():
            return _invalid(error.errors()[0])
        case HTTPException():
            return ApiError(error.status_code, f"{error.detail}.", headers=error.headers)
    return ApiError(500, "The server failed on this request. Its log says why.")


async def handle(request: Request, error: Exception) -> Response:
    return as_api_error(error).response()


def _invalid(problem: Mapping[str, Any]) -> ApiError:
    if problem["type"] == "json_invalid":
        place, cause = problem["loc"][-1], problem["ctx"]["error"]
        return ApiError(400, f"The body is not JSON: {cause} (character {place}).")
    steps = [f"[{step}]" if isinstance(step, int) else f".{step}" for step in problem["loc"][1:]]
    if not (param := "".join(steps).removeprefix(".")):
        return ApiError(400, "Send a JSON object, with Content-Type: application/json.")
    return ApiError(400, f"{param}: {problem['msg']}.", param)
