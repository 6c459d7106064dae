"""Joins two texts into the one input of a cross-encoder."""

from polyrail.errors import RequestError
from polyrail.text.spec import Encoded
from polyrail.text.tokenizer import Tokenizer
from polyrail.text.truncation import Side


def encode_pair(
    tokenizer: Tokenizer, first: list[int], second: list[int], limit: int, truncate: Side | None
) -> Encoded:
    """With `truncate`, the longer text is shortened first, as transformers does it."""
    if tokenizer.spec.pair_layout is None:
        raise RequestError("The model's tokenizer does not say how to join two texts.")
    layout = tokenizer.spec.pair_layout()
    room = max(0, limit - (len(layout.ids) - 2))
    truncated = truncate is not None and len(first) + len(second) > room
    if truncated:
        shorter = min(len(first), len(second), room // 2)
        sizes = (room - shorter, shorter) if len(first) > len(second) else (shorter, room - shorter)
        first, second = (
            ids[len(ids) - size :] if truncate == "left" else ids[:size]
            for ids, size in zip((first, second), sizes, strict=True)
        )
    texts, ids, token_types = iter((first, second)), list[int](), list[int]()
    for token, token_type in zip(*layout, strict=True):
        piece = next(texts) if token is None else [token]
        ids += piece
        token_types += [token_type] * len(piece)
    return Encoded(ids, truncated, {"token_types": token_types})
