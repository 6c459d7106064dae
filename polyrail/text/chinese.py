"""Chinese has no spaces, but some vocabularies were trained on words with spaces between them."""

import re
import unicodedata
import warnings
from functools import cache
from typing import Any

from polyrail.errors import RequestError

CHINESE = re.compile("[\u3000-\u303f\u3400-\u9fff\uf900-\ufaff\uff00-\uffef\U00020000-\U000323af]")
CLOSING, OPENING = ",.!?;:%)]", "(["


def split_words(text: str) -> list[str]:
    """Split text into words with jieba. Joining them gives `text` again."""
    return list(_segmenter().cut(text))


@cache
def _segmenter() -> Any:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Importing jieba raises deprecation warnings.
            import jieba
    except ImportError:
        raise RequestError(
            "This model's tokenizer splits Chinese into words with jieba, which is not installed. "
            "Run `pip install 'polyrail[chinese]'`, or give token ids."
        ) from None
    # jieba's initialize() prints, and trusts a cache file in the shared temporary folder.
    segmenter = jieba.Tokenizer()
    segmenter.FREQ, segmenter.total = segmenter.gen_pfdict(segmenter.get_dict_file())
    segmenter.initialized = True
    return segmenter


def without_accents(text: str) -> str:
    return "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))


class WordJoiner:
    """Removes the spaces that word splitting added next to Chinese characters and punctuation."""

    __slots__ = ("_last", "_spaced")

    def __init__(self, before: str) -> None:
        self._last, self._spaced = "", False
        self.push(before)

    def push(self, text: str) -> str:
        """A space is held back until the character after it is known."""
        joined = ""
        for character in text:
            if character == " ":
                self._spaced = True
                continue
            if self._spaced and _needs_space(self._last, character):
                joined += " "
            joined += character
            self._last, self._spaced = character, False
        return joined


def _needs_space(left: str, right: str) -> bool:
    return not (not left or left in OPENING or right in CLOSING or CHINESE.search(left + right))
