"""Schemas as libraries write them are accepted, and a document that breaks one is an error."""

import collections
import datetime
import decimal
import enum
import fractions
import ipaddress
import json
import pathlib
import re
import typing
import uuid
import zoneinfo

import jsonschema
import pydantic
import pytest

from polyrail import Chat, Engine, RequestError, SamplingParams
from polyrail.core.sampling.structured_output.schema_rewrites import with_closed_objects
from polyrail.core.sampling.structured_output.validation import violation
from tests.support import scripted
from tests.tiny import EOS, write_tiny
from tests.tools import QUESTION

Colour = enum.Enum("Colour", {"red": "red", "blue": "blue"})
Point = typing.NamedTuple("Point", [("x", int), ("y", int)])  # noqa: UP014
ID = uuid.UUID("a8098c1a-f86e-41da-bd1a-00112444be1e")
STANDARD_TYPES = [
    (bool | None, None),
    (float, -1.5),
    (complex, 1 + 2j),
    (bytes, b"a"),
    (decimal.Decimal, "1.50"),
    (typing.Annotated[decimal.Decimal, pydantic.Field(max_digits=4, decimal_places=2)], "1.5"),
    (fractions.Fraction, "1/3"),
    (datetime.datetime, "2026-01-02T03:04:05Z"),
    (datetime.date, "2026-01-02"),
    (datetime.time, "03:04:05Z"),
    (datetime.timedelta, "P1DT2H"),
    (zoneinfo.ZoneInfo, "UTC"),
    (uuid.UUID, ID),
    (pydantic.UUID4, ID),
    (pathlib.Path, "/a/b"),
    (re.Pattern, "a+"),
    (ipaddress.IPv4Address, "192.0.2.1"),
    (ipaddress.IPv6Address, "2001:db8::1"),
    (ipaddress.IPv4Network, "192.0.2.0/24"),
    (ipaddress.IPv6Interface, "2001:db8::1/64"),
    (Colour, "red"),
    (Point, (1, 2)),
    (tuple[int, str], (1, "a")),
    (tuple[()], ()),
    (set[str], {"a", "b"}),
    (frozenset[int], {1}),
    (collections.deque[int], [1]),
    (collections.Counter[str], {"a": 2}),
    (collections.OrderedDict[str, list[int]], {"a": [1]}),
    (dict[typing.Literal["a", "b"], int], {"b": 1}),
    (dict[Colour, int], {"red": 1}),
    (dict[uuid.UUID, int], {ID: 1}),
    (dict[int, str], {1: "a"}),
    (typing.Any, [{"a": None}]),
]
EMAIL = r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z]+\.[a-z]{2,}$"
"""It has the two look-aheads that zod's has."""
UNENFORCEABLE = [
    ({"type": "array", "uniqueItems": True}, [1, 2], [1, 1]),
    ({"oneOf": [{"type": "integer"}, {"minimum": 5}]}, 1, 7),
    ({"not": {"const": "a"}}, "b", "a"),
    ({"if": {"type": "string"}, "then": {"maxLength": 1}}, "a", "ab"),
    ({"dependentRequired": {"a": ["b"]}}, {"b": 1}, {"a": 1}),
    (
        {"$schema": "http://json-schema.org/draft-04/schema#", "dependencies": {"a": ["b"]}},
        {},
        {"a": 1},
    ),
    ({"dependencies": {"a": ["b"]}}, {}, {"a": 1}),
    ({"type": "number", "minimum": -3.4e38, "maximum": 3.4e38}, 1.5, 1e39),
    ({"contains": {"const": 1}}, [2, 1], [2]),
    ({"propertyNames": {"maxLength": 1}}, {"a": 1}, {"ab": 1}),
    ({"type": "string", "pattern": EMAIL}, "a.b@c.de", "a..b@c.de"),
    ({"type": "string", "pattern": r"^([ab])\1$"}, "aa", "ab"),
    ({"uniqueItems": True, "x-guidance": {"lenient": False}}, [], [1, 1]),
]


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with Engine(write_tiny(tmp_path_factory.mktemp("roomy"), max_position_embeddings=2048)) as one:
        yield one


def allows(request, text):
    matcher, ids = request.choices[0].matcher, [*text.encode(), EOS]
    return not any(matcher.banned(ids[:place])[token] for place, token in enumerate(ids))


def said(engine, prompt, text, **fields):
    with scripted([*text.encode(), EOS]):
        request = engine.prepare(prompt, SamplingParams(**fields))
        list(engine.run([request]))
    return request.result().outputs[0].text


@pytest.mark.parametrize(("kind", "value"), STANDARD_TYPES, ids=lambda one: str(one)[:30])
def test_what_pydantic_writes_for_a_standard_type_is_accepted(engine, kind, value):
    model = pydantic.create_model("Model", field=(kind, ...))
    text = model(field=value).model_dump_json()
    for mode in ("validation", "serialization"):
        schema = model.model_json_schema(mode=mode)
        assert allows(engine.prepare("a", SamplingParams(json_schema=schema)), text)
        assert said(engine, "a", text, json_schema=schema) == text


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (dict[typing.Literal["a"], int], '{"b":1}'),
        (dict[Colour, int], '{"green":1}'),
        (
            typing.Annotated[dict, pydantic.WithJsonSchema({"properties": {"a": {"not": {}}}})],
            '{"a":1}',
        ),
        (pydantic.UUID1, f'"{ID}"'),
    ],
)
def test_names_and_versions_are_enforced_while_sampling(engine, kind, text):
    schema = pydantic.TypeAdapter(kind).json_schema()
    assert not allows(engine.prepare("a", SamplingParams(json_schema=schema)), text)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"), UNENFORCEABLE, ids=lambda one: str(one)[:20]
)
def test_a_document_that_breaks_an_unenforceable_keyword_is_an_error(
    engine, schema, valid, invalid
):
    assert json.loads(said(engine, "a", json.dumps(valid), json_schema=schema)) == valid
    with pytest.raises(RequestError, match="does not fit its JSON schema: it breaks"):
        said(engine, "a", json.dumps(invalid), json_schema=schema)


def test_an_unfinished_document_is_not_judged_but_a_finished_call_is(engine):
    schema = {"type": "object", "properties": {"a": {"uniqueItems": True}}}
    assert said(engine, "a", '{"a": [1, 1]}', json_schema=schema, max_tokens=4) == '{"a"'
    tools = [{"function": {"name": "f", "parameters": schema, "strict": True}}]
    text = '<tool_call>{"arguments": {"a": [1, 1]}, "name": "f"}</tool_call> and so on'
    with pytest.raises(RequestError, match=r"call to f .* breaks uniqueItems at \$\.a"):
        said(engine, Chat([QUESTION], tools=tools), text, max_tokens=len(text) - 3)


def test_a_forced_call_has_no_unlisted_key_at_any_depth(engine):
    inner = {"type": "object", "properties": {"a": {"type": "integer"}}}
    listed = {"o": inner, "list": {"items": {"$ref": "#/$defs/inner"}}, "free": {"type": "object"}}
    tools = [
        {"function": {"name": "f", "parameters": {"properties": listed, "$defs": {"inner": inner}}}}
    ]
    request = engine.prepare(Chat([QUESTION], tools=tools, tool_choice="required"))
    for arguments, is_allowed in [
        ({"o": {"a": 1}, "list": [{"a": 1}], "free": {"z": 2}}, True),
        ({"o": {"a": 1, "z": 2}}, False),
        ({"list": [{"z": 2}]}, False),
        ({"z": 2}, False),
    ]:
        text = f'<tool_call>\n{{"name": "f", "arguments": {json.dumps(arguments)}}}\n</tool_call>'
        assert allows(request, text) == is_allowed


def test_an_object_that_is_described_in_parts_stays_satisfiable():
    first, second = ({"properties": {key: {}}, "required": [key]} for key in "ab")
    for schema in (
        {"allOf": [first, second]},
        {"allOf": [{"$ref": "#/$defs/a"}, second], "$defs": {"a": first}},
        first | {"anyOf": [second]},
    ):
        jsonschema.validate({"a": 1, "b": 2}, with_closed_objects(schema))


def test_validation_gives_up_on_a_schema_that_would_stall_the_engine():
    links = {str(at): {"oneOf": [{"$ref": f"#/$defs/{at + 1}"}] * 2} for at in range(40)}
    doubling = {"$defs": links | {"40": {}}, "$ref": "#/$defs/0"}
    assert "cannot be validated" in violation(doubling, "1")
    assert "cannot be validated" in violation({"pattern": "^(a|aa)+$"}, json.dumps("a" * 60 + "!"))
