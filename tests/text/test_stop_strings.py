"""Stop strings give what a naive search gives, for work that does not grow with their length."""

import itertools
import random
import sys
import traceback

import pytest

from polyrail import Tokenizer
from polyrail.text.spec import TokenizerSpec
from polyrail.text.stop_strings import StopState, initial_state
from polyrail.text.stream import TextStream


class Listed:
    """A vocabulary that gives each text an id when it is first asked for one."""

    byte_level = True

    def __init__(self):
        self.texts = []

    def encode(self, text):
        self.texts.append(text)
        return [len(self.texts) - 1]

    def token_bytes(self, token, starts_text):
        return self.texts[token].encode()


@pytest.fixture
def tokenizer():
    initial_state.cache_clear()
    return Tokenizer(TokenizerSpec(Listed()))


def push(stream, tokenizer, text, may_stop=True):
    return stream.push(tokenizer.encode_plain(text)[0], may_stop)


def naive(steps, stop):
    """All the text that may have been returned after these steps, and whether it has stopped."""
    text = ""
    for new, may_stop in steps:
        known, text = len(text), text + new
        starts = [
            start
            for one, start in itertools.product(stop, range(len(text)))
            if text.startswith(one, start) and start + len(one) > known
        ]
        if starts and may_stop:
            return text[: min(starts)], True
    for start in range(len(text)):
        if any(one.startswith(text[start:]) and one != text[start:] for one in stop):
            return text[:start], False
    return text, False


@pytest.mark.parametrize("alphabet", ["a", "ab", "aaab", "ab鲸"])
def test_every_step_of_every_fork_agrees_with_a_naive_search(tokenizer, alphabet):
    draw = random.Random(alphabet)

    def word(shortest, longest):
        return "".join(draw.choices(alphabet, k=draw.randint(shortest, longest)))

    endings = set()
    for _ in range(300):
        stop = [word(1, 9) for _ in range(draw.randint(1, 5))]
        chance_of_stopping = draw.choice([0, 0.2, 1])
        beams = [(TextStream(tokenizer, [], stop), [], "")]
        for _ in range(20):
            parent, steps, text = draw.choice(beams[-3:])
            stream, step = parent.fork(), (word(0, 4), draw.random() < chance_of_stopping)
            steps, text = [*steps, step], text + push(stream, tokenizer, *step)
            assert (text, stream.stopped) == naive(steps, stop), (stop, steps)
            beams.append((stream, steps, text))
        for stream, steps, text in beams:
            whole = text if stream.stopped else "".join(new for new, _ in steps)
            assert text + stream.finish() == whole
            assert stream.finish() == ""
            endings.add(stream.stopped)
    assert endings == {True, False}


def count_lines(action):
    """The lines of Polyrail that `action` runs, which a busy machine cannot change."""
    count, previous = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal count
        # The garbage collector may run other packages' callbacks at any time.
        count += event == "line" and frame.f_globals.get("__name__", "").startswith("polyrail.")
        return trace

    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(previous)
    return count


@pytest.mark.parametrize("unit", ["a", "ab", "abaab"])
@pytest.mark.parametrize("continues", [True, False], ids=["continued", "broken off"])
def test_a_tokens_work_does_not_grow_with_the_partial_match(tokenizer, unit, continues):
    def work(repeats):
        stop = [unit * repeats + chr(0x100 + index) for index in range(32)]
        stream = TextStream(tokenizer, [], stop)
        assert push(stream, tokenizer, unit * repeats) == ""
        # Each beam pays for a mismatch again, so a cost that is only amortised would not do.
        return count_lines(lambda: push(stream.fork(), tokenizer, unit if continues else "x"))

    assert work(1000) == work(10)


def test_a_tokens_work_does_not_grow_with_the_number_of_stop_strings(tokenizer):
    def work(count):
        stream = TextStream(tokenizer, [], [chr(0x100 + index) * 1000 for index in range(count)])
        return count_lines(lambda: push(stream, tokenizer, "plain text"))

    assert work(500) == work(1)


def test_starting_does_not_grow_with_the_length_of_the_stop_strings(tokenizer):
    def work(length):
        return count_lines(lambda: TextStream(tokenizer, [], ["a" * length, "b" * length]))

    assert work(100_000) == work(1)


def test_each_state_is_built_once_for_all_outputs(tokenizer, monkeypatch):
    built, build = [], StopState.__init__
    monkeypatch.setattr(StopState, "__init__", lambda *given: built.append(build(*given)))
    for _ in range(8):
        push(TextStream(tokenizer, [], ["a" * 100 + "b", "c" * 100]), tokenizer, "a" * 300)
    assert len(built) == 1 + 100


def test_matching_is_linear_when_every_stop_string_is_partly_matched(tokenizer):
    def work_per_character(length):
        text = "".join(random.Random(length).choices("ab", k=length))
        stream = TextStream(tokenizer, [], [text[start:] + "!" for start in range(8)])
        return count_lines(lambda: push(stream, tokenizer, text)) / length

    assert work_per_character(2000) < 1.1 * work_per_character(200)


def test_one_character_can_extend_more_matches_than_python_can_recurse(tokenizer):
    text = "".join(chr(0x100 + index) for index in range(150))
    stream = TextStream(tokenizer, [], [text[start:] + "!" for start in range(len(text))])
    depth, limit = len(list(traceback.walk_stack(None))), sys.getrecursionlimit()
    sys.setrecursionlimit(depth + 100)
    try:
        assert push(stream, tokenizer, "The " + text + "!") == "The "
    finally:
        sys.setrecursionlimit(limit)
    assert stream.stopped
