"""The shape of a chat reply: the schema that a request asks for, and the parser's classes."""

from typing import Any

from polyrail.errors import RequestError
from polyrail.text.reply_parser import Reply, ReplyParser, ToolCall

__all__ = ["Reply", "ReplyParser", "ToolCall", "schema_of"]


def schema_of(response_format: object) -> dict[str, Any] | None:
    """Convert OpenAI's `response_format` to the `json_schema` of `SamplingParams`."""
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise RequestError(
        'response_format must be {"type": "text"}, {"type": "json_object"} or '
        '{"type": "json_schema", "json_schema": {"name": "answer", "schema": {...}}}.'
    )
