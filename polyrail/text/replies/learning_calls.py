"""Learns how a model writes tool calls, from what its template makes of sample calls."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from polyrail.text.replies import samples
from polyrail.text.replies.format import QUOTES, CallSyntax, Delimiters, KeywordSyntax
from polyrail.text.replies.patterns import (
    ID,
    INDEX,
    KEY,
    NAME,
    common_prefix,
    common_suffix,
    without_suffix,
)
from polyrail.text.replies.samples import ANSWER, FUNCTIONS, IDS, KEYS, STRING, VALUES

RenderAnswer = Callable[[samples.Message], str]
"""Returns what the model itself would write for a reply, or nothing if the template refuses."""

JSON_ARGUMENTS = rf"""\{{\s*["']{KEYS[0]}["']\s*:\s*["']{STRING}["']\s*\}}"""
SLOT_FOR = {"|".join(FUNCTIONS): NAME, "|".join(IDS): ID, r"\b[012]\b": INDEX}
WRITTEN_VALUES = {
    "string": STRING,
    "number": "73519",
    "boolean": '[Tt]rue(?!")',  # and not an attribute such as string="true"
    "null": '(?:null|None)(?!")',
    "array": r"\[\s*73519\s*\]",
    "object": r"\{[^{}]*73519\s*\}",
}
AWKWARD_STRING = f"{STRING}\n<&>{STRING}"


def learn_calls(render: RenderAnswer, ending: str) -> tuple[CallSyntax, str] | None:
    """`ending` follows a reply of text. The part of it that follows calls too is also returned."""

    def written(*calls: Any, text: str = "") -> str:
        reply = samples.reply(text, *calls)
        # Some templates write an empty text before the calls, unless there is no content at all.
        each = (
            render(reply | {"content": content}) for content in dict.fromkeys([text, text or None])
        )
        rendered = min(filter(None, each), key=len, default="")
        for sample, slot in SLOT_FOR.items():
            rendered = re.sub(sample, slot, rendered)
        return rendered

    one = written(samples.SIMPLE_CALLS[0])
    keywords, arguments = None, JSON_ARGUMENTS
    if not re.search(arguments, one):
        if (keywords := _learn_keywords(lambda given: written((FUNCTIONS[0], given)))) is None:
            return None
        arguments = re.escape(keywords.write(samples.SIMPLE_CALLS[0][1]))
    start, *after = re.split(arguments, one)
    if len(after) != 1 or NAME not in start:
        return None

    opening, head, separator, tail, end = "", start, None, None, after[0]
    if len(two := re.split(arguments, written(*samples.SIMPLE_CALLS))) == 3:
        _, between, end = two
        tail = common_prefix(between, end)
        head = common_suffix(start, between[len(tail) :])
        opening, separator = start.removesuffix(head), between[len(tail) :].removesuffix(head)
    end_of_turn = common_suffix(end[len(tail or "") :], ending)
    end = end.removesuffix(end_of_turn)
    tail = end if tail is None else tail

    beside_text = written(samples.SIMPLE_CALLS[0], text=ANSWER).partition(ANSWER)[2]
    lead, has_call, _ = beside_text.partition(head)
    syntax = CallSyntax(
        head=head,
        tail=tail,
        opening=opening,
        after_text=lead if has_call else opening,
        separator=separator,
        closing=end[len(tail) :],
        keywords=keywords,
    )
    return syntax, end_of_turn


def _learn_keywords(written: Callable[[Mapping[str, Any]], str]) -> KeywordSyntax | None:
    def around(value: object, pattern: str) -> tuple[str, ...] | None:
        """For two arguments: the text before, inside, between, and after them."""
        arguments = rf"(.*?){KEYS[0]}(.*?)(?:{pattern})(.*?){KEYS[1]}.*?(?:{pattern})(.*)"
        found = re.fullmatch(arguments, written(dict.fromkeys(KEYS, value)), re.DOTALL)
        return found and tuple(re.sub("|".join(KEYS), KEY, part) for part in found.groups())

    if (parts := around(STRING, STRING)) is None:
        return None
    before, opening, between, after = parts
    string = Delimiters(opening, common_prefix(between, after))
    first, following = (
        before[len(common_prefix(before, written({}))) :],
        between[len(string.closing) :],
    )

    def delimiters(value: object, pattern: str) -> Delimiters | None:
        parts = around(value, pattern)
        return Delimiters(parts[1], without_suffix(parts[2], following)) if parts else None

    number = delimiters(VALUES["number"], WRITTEN_VALUES["number"])
    if number is None or not string.closing.strip():
        return None
    values = {kind: delimiters(VALUES[kind], WRITTEN_VALUES[kind]) or number for kind in VALUES}
    others = [delimiters(AWKWARD_STRING, f"{STRING}.{{1,20}}?{STRING}") or string]
    if quote := string.quote:
        others += [Delimiters(*(one.replace(quote, other) for one in string)) for other in QUOTES]
    return KeywordSyntax(first, following, values, tuple(one for one in others if one != string))
