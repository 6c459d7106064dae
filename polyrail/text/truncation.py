"""Truncates a prompt to a number of tokens, and keeps its template and special tokens."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import Literal

from polyrail.errors import RequestError
from polyrail.text.adaptations import INSTRUCTION_ROLES
from polyrail.text.detokenizer import TokenCache
from polyrail.text.messages import Message
from polyrail.text.spec import Encoded

Side = Literal["left", "right"]


def truncate_ids(
    ids: list[int], num_special: int, limit: int, side: Side, cache: TokenCache
) -> list[int]:
    """Drops tokens from one side of a text, so that it fits with `num_special` tokens around it."""
    room = limit - num_special
    if room <= 0:
        raise _no_room("special tokens alone take", num_special, limit)
    cut, step = (len(ids) - room, 1) if side == "left" else (room, -1)
    # Never cut between two tokens that hold parts of one character.
    while 0 < cut < len(ids) and cache.starts_inside_character(ids[cut]):
        cut += step
    return ids[cut:] if side == "left" else ids[:cut]


def truncate_chat(
    messages: list[Message], encode: Callable[[list[Message]], Encoded], limit: int, side: Side
) -> Encoded:
    """Drops the oldest exchanges first. A message that is shortened loses text from `side`.

    An exchange is a user message with the replies to it. Only whole ones are dropped, because
    many templates insist that roles alternate.
    """
    turns = [at for at, message in enumerate(messages) if message["role"] not in INSTRUCTION_ROLES]
    instructions = set(range(len(messages))).difference(turns)
    starts = [0, *[at for at in turns if messages[at]["role"] == "user"][1:]]
    longest = max(len(message.get("content") or "") for message in messages)

    def since(start: int, shortened: set[int], length: int) -> Encoded:
        kept = [
            _shorten(message, length, side) if at in shortened else message
            for at, message in enumerate(messages)
            if at >= start or at in instructions
        ]
        return encode(kept)

    whole = _most_that_fits(len(starts) - 1, lambda count: since(starts[-count], set(), 0), limit)
    start = starts[-whole - 1]
    if whole:  # Fill the room that is left with a part of the previous exchange.
        shortened = set(range(start, starts[-whole])) - instructions
    else:
        shortened = set(range(len(messages)))
    # All messages get the same maximum length, so a long document is cut before a short question.
    if length := _most_that_fits(longest, partial(since, start, shortened), limit):
        return since(start, shortened, length)
    if whole:
        return since(starts[-whole], set(), 0)
    raise _no_room("chat template alone takes", len(since(start, shortened, 0).ids), limit)


def _most_that_fits(high: int, encode: Callable[[int], Encoded], limit: int) -> int:
    """Return the largest amount from 1 to `high` whose ids fit, or 0 if there is none."""
    amounts = range(high, 0, -1)
    return high - bisect_left(amounts, True, key=lambda amount: len(encode(amount).ids) <= limit)


def _shorten(message: Message, length: int, side: Side) -> Message:
    content = message.get("content") or ""
    if len(content) <= length:
        return message
    kept = content[len(content) - length :] if side == "left" else content[:length]
    return {**message, "content": kept}


def _no_room(what: str, needed: int, limit: int) -> RequestError:
    return RequestError(
        f"The prompt cannot be cut to {limit} tokens: its {what} {needed}. "
        "Lower max_tokens or raise max_model_len."
    )
