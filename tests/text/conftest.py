from functools import cache

import pytest
from transformers import AutoTokenizer

from polyrail.text.tokenizer import Tokenizer
from tests.text.tokenizers_for_tests import (
    GPT2,
    SMOL,
    download_tokenizer,
    write_sentencepiece_style,
)


@pytest.fixture(scope="session")
def load_pair(tmp_path_factory):
    """Gives our tokenizer and transformers' for "gpt2", "smol" or "pieces"."""
    pieces = tmp_path_factory.mktemp("pieces")
    write_sentencepiece_style(pieces)

    @cache
    def load(name):
        hub_name = {"gpt2": GPT2, "smol": SMOL}.get(name)
        folder = download_tokenizer(hub_name) if hub_name else pieces
        return Tokenizer.load(folder), AutoTokenizer.from_pretrained(folder)

    return load


@pytest.fixture(scope="session", params=["gpt2", "smol", "pieces"])
def pair(request, load_pair):
    return load_pair(request.param)


@pytest.fixture(scope="session", params=["smol", "pieces"])
def chat_pair(request, load_pair):
    return load_pair(request.param)


@pytest.fixture(scope="session")
def gpt2(load_pair):
    return load_pair("gpt2")[0]


@pytest.fixture(scope="session")
def pieces(load_pair):
    return load_pair("pieces")[0]


@pytest.fixture
def folder(tmp_path):
    """A SentencePiece-style tokenizer's files, for the test to edit."""
    write_sentencepiece_style(tmp_path)
    return tmp_path
