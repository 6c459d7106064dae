import subprocess
import sys
from importlib.metadata import version

import pytest

import polyrail
from polyrail import ModelError, RequestError, Tokenizer
from polyrail.server import replies
from polyrail.text.chat import TOOL_FORMATS
from polyrail.text.replies.written import WRITTEN_FORMATS as FORMATS


def test_every_exported_name_exists_and_can_be_completed():
    assert {"EngineOptions", "ReplyParser", "Tokenizer"} < set(polyrail.__all__)
    assert all(hasattr(polyrail, name) and name in dir(polyrail) for name in polyrail.__all__)
    assert polyrail.__version__ == version("polyrail")
    assert polyrail.ReplyParser is replies.ReplyParser


@pytest.mark.parametrize(
    ("statement", "slow"),
    [
        ("import polyrail", {"torch", "jinja2", "tokenizers", "importlib.metadata"}),
        ("from polyrail import EngineOptions, ReplyParser, Tokenizer, __version__", {"torch"}),
    ],
)
def test_imports_leave_slow_modules_alone(statement, slow):
    script = f"import sys; known = set(sys.modules); {statement}; print(*set(sys.modules) - known)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "polyrail" in imported
    assert not slow.intersection(imported)


def test_chat_accepts_exactly_the_formats_that_exist():
    assert tuple(FORMATS) == TOOL_FORMATS


def test_a_tokenizer_loads_from_a_path_given_as_a_string(folder):
    tokenizer = Tokenizer.load(str(folder))
    bos, *words = tokenizer.encode("The sky").ids
    assert [tokenizer.token_bytes(token) for token in (bos, *words)] == [None, b" The", b" sky"]


def test_a_missing_folder_is_an_error(tmp_path):
    with pytest.raises(ModelError, match="is not a folder"):
        Tokenizer.load(tmp_path / "absent")


def test_an_unknown_side_to_truncate_is_refused(pieces):
    with pytest.raises(RequestError, match="Unknown truncate 'middle'"):
        pieces.encode("The sky", 2, "middle")
    with pytest.raises(RequestError, match="Unknown truncate 'middle'"):
        pieces.encode_chat([{"role": "user", "content": "The sky"}], 2, "middle")
