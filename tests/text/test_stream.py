import itertools
import sys

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models

from polyrail.text.spec import TokenizerSpec
from polyrail.text.stream import TextStream
from polyrail.text.tokenizer import Tokenizer
from polyrail.text.vocabularies.huggingface import HuggingFaceVocabulary
from tests.text.streaming import run

repeatable = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def ids_of(tokenizer, *texts):
    return [token for text in texts for token in tokenizer.encode(text).ids]


@pytest.mark.parametrize("between", [[], [2] * 20], ids=["adjacent", "after special tokens"])
def test_the_first_word_keeps_its_space(pieces, between):
    *prompt, blue = pieces.encode("The sky is blue").ids
    assert run(pieces, [blue], prompt=prompt + between).text == " blue"
    assert run(pieces, [*between, blue], prompt=prompt).text == " blue"


def test_a_word_that_opens_the_text_has_no_space(pieces):
    bos, *words = pieces.encode("The sky").ids
    assert run(pieces, words, prompt=[bos]).pieces == ["The", " sky", ""]


def test_characters_spread_over_tokens_come_out_whole_also_when_cut_short(pair):
    ours, reference = pair
    ids = ours.encode("鲸鱼 🐳").ids
    assert run(ours, ids).text == "鲸鱼 🐳"
    for length in range(len(ids) - 2, len(ids)):
        stream = run(ours, ids[:length])
        assert "\ufffd" not in "".join(stream.pieces[:-1])
        assert stream.text == reference.decode(ids[:length], skip_special_tokens=True)


def test_a_character_cut_short_does_not_spoil_those_before_it(pieces):
    assert pieces.decode(pieces.encode("鲸鱼").ids[:-1]) == "鲸\ufffd\ufffd"


def test_the_output_completes_a_character_that_the_prompt_began(pair):
    ours, _ = pair
    *prompt, last = ours.encode("The 🐳").ids
    assert run(ours, [last], prompt=prompt).text == "🐳"


def test_ids_beyond_the_vocabulary_give_no_text(pair):
    ours, reference = pair
    ids = [one for token in ours.encode("The 🐳").ids for one in (len(reference), token, 2**40)]
    assert run(ours, ids).text == ours.decode(ids) == "The 🐳"


@pytest.mark.parametrize(
    ("decoder", "words"),
    [
        (decoders.Metaspace(), ["▁The", "▁", "sky", "▁is"]),
        (decoders.WordPiece(), ["The", "##s", ".", "sky"]),
        (None, ["The", "sky", "is"]),
    ],
)
def test_other_decoders_read_as_in_their_library(decoder, words):
    backend = tokenizers.Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}))
    backend.decoder = decoder
    ours = Tokenizer(TokenizerSpec(HuggingFaceVocabulary(backend)))
    for ids in itertools.permutations(range(len(words))):
        output = run(ours, ids[1:], prompt=ids[:1]).text
        assert ours.decode(ids[:1]) + output == backend.decode(ids)


@pytest.mark.parametrize("tokens", [("a", "\n", "\n", "b"), ("a", "\n\n", "b")])
def test_stop_strings_match_on_text_not_on_tokens(gpt2, tokens):
    ids = ids_of(gpt2, *tokens)
    assert len(ids) == len(tokens)
    stream = run(gpt2, ids, ["\n\n"])
    assert (stream.text, stream.stopped) == ("a", True)


def test_what_may_start_a_stop_string_is_held_back_and_no_more(gpt2):
    stream = run(gpt2, ids_of(gpt2, "The", " sky", " is", " sky"), ["ky was"])
    assert stream.pieces == ["The", " s", "ky is", " s", "ky"]
    assert not stream.stopped


@pytest.mark.parametrize("stop", list(itertools.permutations(["ue", "blue", "l"])))
def test_the_earliest_match_wins(gpt2, stop):
    assert run(gpt2, ids_of(gpt2, "is", " blue"), stop).text == "is "


def test_a_stop_string_cannot_begin_in_the_prompt(gpt2):
    stream = run(gpt2, ids_of(gpt2, "\n", "b"), ["\n\n"], prompt=ids_of(gpt2, "a", "\n"))
    assert (stream.text, stream.stopped) == ("\nb", False)


def test_a_match_that_may_not_stop_is_ignored_for_good(gpt2):
    stream = TextStream(gpt2, [], ["sky", " sky was"])
    sky, blue = ids_of(gpt2, " sky", " blue")
    assert [stream.push(sky, may_stop=False), stream.push(blue)] == ["", " sky blue"]
    assert not stream.stopped


def test_a_match_may_begin_while_stopping_is_forbidden(gpt2):
    stream = TextStream(gpt2, [], ["sky is"])
    sky, is_ = ids_of(gpt2, " sky", " is")
    assert [stream.push(sky, may_stop=False), stream.push(is_), stream.finish()] == [" ", "", ""]
    assert stream.stopped


@repeatable
@given(text=st.text(" \n\nThe sky鲸🐳é\ufffd"), cut=st.integers(0, 30))
def test_prompt_and_output_read_as_all_ids_together(pair, text, cut):
    ours, reference = pair
    ids = ours.encode(text).ids
    prompt, output = ids[:cut], ids[cut:]
    shown = TextStream(ours, [], ())
    prompt_text = "".join(map(shown.push, prompt))
    whole = reference.decode(ids, skip_special_tokens=True)
    assert prompt_text + run(ours, output, prompt=prompt).text == whole


@pytest.mark.parametrize("name", ["gpt2", "smol"])
@repeatable
@given(ids=st.lists(st.integers(90, 260) | st.integers(0, 50_300)))
def test_streamed_equals_whole_for_any_ids(load_pair, name, ids):
    ours, reference = load_pair(name)
    assert run(ours, ids).text == reference.decode(ids, skip_special_tokens=True)


@repeatable
@given(
    text=st.text("ab鲸", min_size=8),
    stop=st.lists(st.text("ab鲸", min_size=2, max_size=4), min_size=1, max_size=3),
)
def test_streamed_equals_whole_up_to_the_first_stop(pair, text, stop):
    ours, _ = pair
    ids = ours.encode(text).ids
    expected = (text, False)
    for length in reversed(range(len(ids) + 1)):
        whole = ours.decode(ids[:length])
        if starts := [whole.index(one) for one in stop if one in whole]:
            expected = (whole[: min(starts)], True)
    stream = run(ours, ids, stop)
    assert (stream.text, stream.stopped) == expected


def count_calls(action):
    """A measure of work that a busy machine cannot disturb."""
    calls = itertools.count()
    sys.setprofile(lambda *_: next(calls))
    try:
        action()
    finally:
        sys.setprofile(None)
    return next(calls)


@pytest.mark.parametrize("piece", ["▁sky", "<0xF0>", "<0x80>", "</s>"])
def test_work_does_not_grow_with_the_prompt_or_the_output(load_pair, piece):
    ours, reference = load_pair("pieces")
    token, word = reference.convert_tokens_to_ids([piece, "▁The"])

    def work_after(length):
        prompt = [token] * length + [word]
        stream = TextStream(ours, prompt, [" sky sky is"])
        shown = [stream.push(token) for _ in range(length)]
        # Bad bytes do not pile up either: they are shown once they are known to be bad.
        assert shown[-1] == {"▁sky": " sky", "</s>": ""}.get(piece, "\ufffd")
        return count_calls(lambda: (TextStream(ours, prompt, ()), stream.push(token)))

    assert work_after(10) == work_after(5000)
