"""The chat templates that llama.cpp's source collects, each as its publisher wrote it."""

import logging
import os
import re
from functools import cache
from pathlib import Path
from tempfile import mkdtemp

import pytest
from transformers import AutoTokenizer

from polyrail import Chat, RequestError
from tests.replies import checks
from tests.replies.checks import QUESTION, TOOLS, calls_in_a_turn, read_back, replying

SOURCES = {path.stem: path.read_text() for path in Path(os.environ["TEMPLATES"]).glob("*.jinja")}
WRITE_CALLS = sorted(name for name, source in SOURCES.items() if "tool_calls" in source)


class Warnings(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self.messages = []

    def emit(self, record):
        self.messages.append(record.getMessage())


@cache
def load(name):
    """Returns the tokenizer, its folder, and whether loading it gave a warning."""
    logging.getLogger("polyrail").addHandler(warnings := Warnings())
    folder = Path(mkdtemp(dir=os.environ["TEMPLATES"]))
    tokenizer = checks.tokenizer_for(folder, SOURCES[name])
    logging.getLogger("polyrail").removeHandler(warnings)
    return tokenizer, folder, bool(warnings.messages)


def can_chat(name):
    """The others are for speech, or need variables of their own."""
    try:
        return QUESTION["content"] in (ours := load(name)[0]).decode(
            ours.encode_chat([QUESTION]).ids
        )
    except RequestError:
        return False


def is_read_back(name):
    tokenizer = load(name)[0]
    calls = calls_in_a_turn(tokenizer)
    return can_chat(name) and read_back(tokenizer, replying(calls)) == ("", "", calls)


CHAT = sorted(filter(can_chat, SOURCES))
LEARNT = [name for name in WRITE_CALLS if not load(name)[2]]


def test_nine_in_ten_have_their_own_calls_read_back_and_the_rest_warn():
    failed = [name for name in WRITE_CALLS if not is_read_back(name)]
    print(f"\n{len(WRITE_CALLS) - len(failed)} of {len(WRITE_CALLS)} are read back. Not: {failed}")
    print(f"{len(CHAT)} of {len(SOURCES)} can hold a chat. Not: {sorted({*SOURCES} - {*CHAT})}")
    assert len(WRITE_CALLS) > 40
    assert len(failed) <= 0.1 * len(WRITE_CALLS)
    assert [name for name in failed if name in LEARNT] == []


@pytest.mark.parametrize("name", LEARNT)
def test_text_and_thoughts_are_read_back(name):
    tokenizer = load(name)[0]
    reply = replying(text="It is dry.", reasoning="No clouds.")
    thinking = {"reasoning_effort": "high"}
    written = checks.written_by_template(
        tokenizer, Chat([QUESTION], tools=TOOLS, **thinking), reply
    )[1]
    if "No clouds." in tokenizer.decode(written):
        assert read_back(tokenizer, reply, **thinking) == ("No clouds.", "It is dry.", [])
    else:
        unthinking = {"reasoning_effort": "none"}
        assert read_back(tokenizer, replying(text="It is dry."), **unthinking) == (
            "",
            "It is dry.",
            [],
        )


@pytest.mark.parametrize("name", LEARNT)
def test_random_forced_calls_are_valid(name):
    checks.assert_forced_calls_are_valid(load(name)[0])


# Command R+ indents its arguments, and constrained JSON is always one line.
@pytest.mark.parametrize("name", [name for name in LEARNT if "command-r-plus" not in name])
def test_its_own_calls_fit_the_grammars(name):
    checks.assert_its_own_calls_fit_the_grammars(load(name)[0])


@pytest.mark.parametrize("name", CHAT)
def test_every_history_reaches_the_model(name):
    for what, messages in checks.histories().items():
        try:
            checks.assert_nothing_is_lost(load(name)[0], messages)
        except (AssertionError, RequestError) as error:
            pytest.fail(f"{what}: {error}")


@pytest.mark.parametrize("name", CHAT)
def test_text_stays_text(name):
    checks.assert_text_stays_text(load(name)[0])


@pytest.mark.parametrize("name", CHAT)
def test_what_transformers_renders_whole_has_its_ids(name):
    ours, folder, _ = load(name)
    theirs, compared = AutoTokenizer.from_pretrained(folder), 0
    ask, function = {"role": "user", "content": "w1 < [2]"}, {"name": "get", "arguments": {"w3": 1}}
    call = {"id": "abcdefghi", "type": "function", "function": function}
    result = {"role": "tool", "tool_call_id": call["id"], "name": "get", "content": "w4"}
    turns = [{"role": "system", "content": "w2"}, ask, {"role": "assistant", "content": "w5"}, ask]
    loop = [ask, {"role": "assistant", "content": "", "tool_calls": [call]}, result]
    tools = [{"type": "function", "function": TOOLS[1]["function"] | {"description": "w6"}}]
    for messages, offered in (([ask], None), (turns, None), ([ask], tools), (loop, tools)):
        try:
            options = {"tools": offered, "add_generation_prompt": True, "return_dict": False}
            ids = theirs.apply_chat_template(messages, **options)
        except Exception:  # The template refuses it, which is where Polyrail adapts it.
            continue
        if all(word in theirs.decode(ids) for word in re.findall(r"w\d", f"{messages}{offered}")):
            assert ours.encode_chat(Chat(messages, tools=offered)).ids == ids
            compared += 1
    assert compared
