from types import SimpleNamespace

import pytest

from polyrail.errors import OptionError
from polyrail.quantize.windows import Document, split_into_windows
from polyrail.text.tokenizer import Tokenizer
from tests.tiny import TURN

TEXT = "".join(chr(33 + n % 89) for n in range(1000))


def test_windows_are_full_and_the_held_out_ones_are_apart(tiny, caplog):
    def documents():
        yield from (Document("", TEXT[at : at + 7]) for at in range(0, 126, 7))
        raise AssertionError("More was read than is needed.")

    calibration, held_out = split_into_windows(
        documents(), Tokenizer.load(tiny), count=2, length=20
    )
    cut = [list(TEXT[at : at + 20].encode()) for at in range(0, 120, 20)]
    assert (held_out, calibration) == (cut[:4], cut[4:])
    assert not caplog.text


def test_every_window_opens_as_a_document_does():
    tokenizer = SimpleNamespace(encode=lambda text: SimpleNamespace(ids=[1, *text.encode()]))
    calibration, held_out = split_into_windows([Document("", TEXT)], tokenizer, count=2, length=20)
    windows = held_out + calibration
    assert {window[0] for window in windows} == {1}
    assert bytes(token for window in windows for token in window[1:]).decode() == TEXT[: 6 * 19]


def test_a_conversation_goes_through_the_chat_template(tiny):
    turns = [{"role": "user", "content": TEXT}]
    _, held_out = split_into_windows(
        [Document("", turns)], Tokenizer.load(tiny), count=1, length=20
    )
    assert held_out[0][:6] == [TURN, *b"user\n"]


def test_a_short_text_is_used_with_a_warning_and_a_shorter_one_refused(tiny, caplog):
    tokenizer = Tokenizer.load(tiny)
    calibration, held_out = split_into_windows(
        [Document("", TEXT)], tokenizer, count=32, length=300
    )
    assert [len(window) for window in held_out + calibration] == [300, 300, 300, 100]
    assert "only 3 of 32" in caplog.text
    with pytest.raises(OptionError, match="too short"):
        split_into_windows([Document("", TEXT)], tokenizer, count=32, length=990)
