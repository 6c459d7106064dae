"""Learns the markers around a thought, by comparing replies with one and without one."""

import re
from typing import NamedTuple

from polyrail.text.replies import samples
from polyrail.text.replies.format import Delimiters
from polyrail.text.replies.patterns import (
    common_prefix,
    first_atom,
    leading_space,
    trailing_space,
    visible_atoms,
    without_suffix,
)
from polyrail.text.replies.samples import ANSWER, FUNCTIONS, THINKING_OFF, THINKING_ON, THOUGHT

THINK_TAG = re.compile(r"</?([\w:|]*think[\w:]*)>|\[/?THINK\]")
REPLIES = {ANSWER: samples.reply(ANSWER), FUNCTIONS[0]: samples.reply("", samples.SIMPLE_CALLS[0])}
"""Each with the word at which its answer starts. Some templates keep a thought only for calls."""


class Thoughts(NamedTuple):
    markers: Delimiters
    field: str | None
    """The key of a message in which the template looks for a thought, if it has one."""
    header: str
    """The generation prompt, without any thought that it opens or closes."""


def learn_thoughts(render: samples.Render, source: str) -> Thoughts | None:
    for field in samples.THOUGHT_FIELDS:
        if field in source and (thoughts := _rendered_thoughts(render, field)):
            return thoughts
    # Many templates never write a thought, but name its tags in order to cut it out of a message.
    if tag := THINK_TAG.search(source):
        opening = tag[0].replace("/", "")
        closing = f"{opening[0]}/{opening[1:]}"
        header = without_suffix(without_suffix(render(None, {}) or "", closing), opening)
        return Thoughts(Delimiters(opening, closing), None, header)
    return None


def _rendered_thoughts(render: samples.Render, field: str) -> Thoughts | None:
    prompt, unthinking = (render(None, switch) or "" for switch in (THINKING_ON, THINKING_OFF))
    # GLM turns thinking off inside the question, so its two prompts have nothing in common.
    starts = [prompt, unthinking] if common_prefix(prompt, unthinking) else [prompt]
    before, closings = "", list[str]()
    for word, reply in REPLIES.items():
        text = render(samples.with_thought(reply, field, THOUGHT), THINKING_ON) or ""
        # A template that cannot read a list of parts may print it, and that is no format.
        if found := re.match(rf"(.*){THOUGHT}(?!['\"])(.+?){word}", text, re.DOTALL):
            before, between = found.groups()
            starts.append(plain := (render(reply, THINKING_ON) or text).partition(word)[0])
            closing = without_suffix(between, plain[len(common_prefix(before, *starts)) :])
            if closing.strip() and closing != between:
                closings.append(closing)
            else:  # With only a call to go by, nothing shows where its own markers begin.
                closings.append(between if closings or word == ANSWER else _first_tag(between))
    if not (closing := common_prefix(*closings)).strip():
        return None
    header = common_prefix(before, *starts)
    for opening in (before[len(header) :], without_suffix(prompt[len(header) :], closing)):
        if opening.strip():
            return Thoughts(Delimiters(opening, closing), field, header)
    if not header.strip():
        return None
    # Every reply has a thought, if only an empty one, so its marker is the header's last tag.
    opening = visible_atoms(header)[-1] + trailing_space(before)
    return Thoughts(Delimiters(opening, closing), field, without_suffix(header, opening))


def _first_tag(text: str) -> str:
    return leading_space(text) + first_atom(text)
