"""Cutting a prompt down to a number of tokens, while its template and special tokens stay."""

from collections.abc import Callable
from itertools import pairwise
from typing import Literal

import tokenizers

from polyrail.core.text.messages import Message
from polyrail.errors import RequestError

Side = Literal["left", "right"]

INSTRUCTION_ROLES = ("system", "developer")


def cut_text(encoding: tokenizers.Encoding, limit: int, side: Side) -> list[int]:
    """Drops tokens from one side of the text, inside the special tokens put around it."""
    ids: list[int] = encoding.ids
    spans = encoding.offsets
    text = [place for place, added in enumerate(encoding.special_tokens_mask) if not added]
    count = len(ids) - limit
    if count >= len(text):
        raise _no_room("special tokens alone take", len(ids) - len(text), limit)
    if side == "right":
        text.reverse()
    # Tokens that share a character go together.
    for pair in pairwise(text[count - 1 :]):
        if spans[min(pair)][1] <= spans[max(pair)][0]:
            break
        count += 1
    first, last = sorted((text[0], text[count - 1]))
    return ids[:first] + ids[last + 1 :]


def cut_chat(
    messages: list[Message], encode: Callable[[list[Message]], list[int]], limit: int, side: Side
) -> list[int]:
    """Gives up the oldest exchanges first. A message that stays in part loses text from `side`.

    An exchange is a user message with the replies to it. Only whole ones are dropped, because
    many templates insist that roles alternate.
    """
    turns = [at for at, message in enumerate(messages) if message["role"] not in INSTRUCTION_ROLES]
    instructions = set(range(len(messages))).difference(turns)
    starts = [0, *[at for at in turns if messages[at]["role"] == "user"][1:]]
    longest = max(len(message.get("content") or "") for message in messages)

    def since(start: int, shortened: set[int], length: int) -> list[int]:
        return encode(
            [
                _shorten(message, length, side) if at in shortened else message
                for at, message in enumerate(messages)
                if at >= start or at in instructions
            ]
        )

    whole, ids = _most(len(starts) - 1, lambda count: since(starts[-count], set(), 0), limit)
    start = starts[-whole - 1]
    if whole:  # Fill the room that is left with a part of the exchange before.
        shortened = set(range(start, starts[-whole])) - instructions
    else:
        shortened = set(range(len(messages)))
    # One length for all, so that a long document is cut before the short question beside it.
    _, fuller = _most(longest, lambda length: since(start, shortened, length), limit)
    if not (fuller or ids):
        raise _no_room("chat template alone takes", len(since(start, shortened, 0)), limit)
    return fuller or ids


def _most(high: int, encode: Callable[[int], list[int]], limit: int) -> tuple[int, list[int]]:
    """Bisects for the largest amount from 1 to `high` whose ids fit. Gives (0, []) if none do."""
    best: tuple[int, list[int]] = (0, [])
    while best[0] < high:
        middle = (best[0] + high + 1) // 2
        if len(ids := encode(middle)) <= limit:
            best = (middle, ids)
        else:
            high = middle - 1
    return best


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
