"""The shape of a chat reply: the schema that a request asks for, and the parser's classes."""

from typing import Any

from polyrail.core.sampling.structured_output.schema_rewrites import with_closed_objects
from polyrail.core.schemas import plain_schema
from polyrail.errors import RequestError
from polyrail.text.replies.reply import Reply, ToolCall
from polyrail.text.reply_parser import ReplyParser

__all__ = ["Reply", "ReplyParser", "ToolCall", "schema_of"]


def schema_of(response_format: object) -> dict[str, Any] | None:
    """Convert OpenAI's `response_format` to the `json_schema` of `SamplingParams`."""
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": dict(schema), "strict": True}}:
            return with_closed_objects(plain_schema(schema, "json_schema"))
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
        case {"type": "json_object" | "json_schema", "schema": dict(schema)}:  # as in llama.cpp
            return schema
        case {"type": "json_object", **rest} | {
            "type": "json_schema",
            "json_schema": {"name": _, **rest},
        } if rest.get("schema") is None:
            return {"type": "object"}
    raise RequestError(
        'response_format must be {"type": "text"}, {"type": "json_object"} or '
        '{"type": "json_schema", "json_schema": {"name": "answer", "schema": {...}}}.'
    )
