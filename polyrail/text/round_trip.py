"""Checks a learnt reply format: what the template writes for a reply must be read back as it."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

from polyrail.text.detokenizer import Detokenizer, TokenCache
from polyrail.text.messages import Message
from polyrail.text.probed_template import ProbedTemplate
from polyrail.text.replies import samples
from polyrail.text.replies.format import Call
from polyrail.text.replies.reader import ReplyReader
from polyrail.text.replies.reply import ReplyBuilder
from polyrail.text.spec import TokenizerSpec

ARGUMENTS = {
    "count": -2.5,
    "flag": True,
    "number_as_text": "42",
    "options": {"sizes": [1, 2], "tag": "a"},
    "text": 'A "quote", <b>\nand a line.',
}
CALLS: tuple[Call, Call] = (samples.FUNCTIONS[0], ARGUMENTS), (samples.FUNCTIONS[1], {})
TOOLS = samples.tools_for(*CALLS)

Parsed = tuple[str, str, list[Call]]
"""A reply's thought, its text and its calls."""


def check_round_trip(spec: TokenizerSpec, template: ProbedTemplate) -> str | None:
    """Return what went wrong, if anything did. Each sample is also encoded and decoded."""
    reply_format = spec.reply_format
    markers = spec.markers_in(reply_format.patterns(thoughts=True, calls=True))
    cache = TokenCache(replace(spec, visible_tokens=markers, joins_words=False))
    for what, reply, expected in _samples(spec, template):
        variables = {**samples.THINKING_ON, **({"tools": TOOLS} if template.takes_tools else {})}
        written = template.learnt.model_part(template.render_reply(reply, variables) or "")
        ids = takewhile(lambda one: one not in spec.stop_ids, spec.vocabulary.encode(written))
        text = "".join(map(Detokenizer(cache).push, ids))
        if expected[0] and expected[0] not in written:
            continue  # The template writes a thought only beside calls.
        if _parse(spec, text, is_thinking=bool(expected[0])) != expected:
            return f"{what} that it wrote was not read back"
    return None


def _samples(
    spec: TokenizerSpec, template: ProbedTemplate
) -> Iterator[tuple[str, Message, Parsed]]:
    calls = CALLS[: 1 if spec.reply_format.calls[0].separator is None else 2]
    yield "a call", samples.reply("", *calls), ("", "", list(calls))
    if (thoughts := template.learnt.thoughts) and thoughts.field:
        reply = samples.with_thought(samples.reply(samples.ANSWER), thoughts.field, samples.THOUGHT)
        yield "a thought", reply, (samples.THOUGHT, samples.ANSWER, [])


def _parse(spec: TokenizerSpec, text: str, is_thinking: bool) -> Parsed:
    functions = {tool["function"]["name"]: tool["function"] for tool in TOOLS}
    reader = ReplyReader(spec.reply_format, functions, has_thought=True, is_thinking=is_thinking)
    reply = ReplyBuilder().add(reader.push(text, final=True))
    calls = [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]
    return reply.reasoning, reply.content.strip(), calls
