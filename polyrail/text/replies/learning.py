"""Learns a model's reply format from its chat template, so that no model needs its own parser."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from polyrail.text.replies import samples
from polyrail.text.replies.format import THINK_TAGS, ReplyFormat
from polyrail.text.replies.learning_calls import learn_calls
from polyrail.text.replies.learning_thoughts import Thoughts, learn_thoughts
from polyrail.text.replies.patterns import atoms, common_prefix, ends_with, without_prefix
from polyrail.text.replies.samples import ANSWER, STRING
from polyrail.text.replies.written import BEYOND_THE_TEMPLATE


class Learnt(NamedTuple):
    format: ReplyFormat
    """It has no calls if the template showed none."""
    thoughts: Thoughts | None
    header: str
    """The generation prompt, without any thought that it opens or closes."""

    def model_part(self, turn: str) -> str:
        """Take the header off an assistant's turn. The model writes the rest."""
        shared = len(common_prefix(self.header, turn))
        # Command R puts an instruction before the header, but only in the generation prompt.
        unshared = atoms(self.header[shared:])
        rest, ends = turn[shared:], ("".join(unshared[at:]) for at in range(len(unshared)))
        return rest.removeprefix(next(filter(rest.startswith, ends), ""))


def learn_reply_format(render: samples.Render, source: str, stops: Collection[str]) -> Learnt:
    """`stops` has the text of the tokens that end a reply."""
    thoughts = learn_thoughts(render, source)
    opening, closing = markers = thoughts.markers if thoughts else THINK_TAGS
    header = thoughts.header if thoughts else render(None, {}) or ""
    blank = ReplyFormat(calls=(), thought=markers, header_closes_thought=ends_with(header, closing))
    learnt = Learnt(blank, thoughts, header)
    stop = re.compile("|".join([*map(re.escape, stops), r"\Z"]))

    def answer(reply: samples.Message) -> str:
        """The reply from after its empty thought, if it has one, up to its stop token."""
        text = learnt.model_part(render(reply, {}) or "")
        text = without_prefix(without_prefix(text, opening), closing)
        end = stop.search(text, max(0, text.rfind(STRING), text.rfind(ANSWER)))
        return text[: end.start()] if end else text

    text_opening, has_answer, ending = answer(samples.reply(ANSWER)).partition(ANSWER)
    reply_format = replace(learnt.format, text_opening=text_opening if has_answer else "")
    endings = [ending]
    if calls := learn_calls(answer, ending):
        syntax, ending_after_calls = calls
        unwritten = [one for marker, one in BEYOND_THE_TEMPLATE.items() if marker in source]
        reply_format = replace(
            reply_format,
            calls=(syntax, *(other for one in unwritten for other in one.calls if other != syntax)),
            ignored=tuple(marker for one in unwritten for marker in one.ignored),
        )
        endings.append(ending_after_calls)
    endings = [one for one in dict.fromkeys(endings) if one.strip()]
    return learnt._replace(format=replace(reply_format, endings=tuple(endings)))
