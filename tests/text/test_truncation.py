import pytest
import tokenizers
from tokenizers import processors

from polyrail.errors import RequestError
from polyrail.text.spec import Encoded
from polyrail.text.tokenizer import Tokenizer

LONG = "Why " + "the sea and the sky " * 40 + "is blue"

either_side = pytest.mark.parametrize("side", ["left", "right"])


def chat(*contents):
    """A system message, then the user and the assistant in turn."""
    roles = ["system", *["user", "assistant"] * len(contents)]
    return [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]


@either_side
def test_text_is_cut_as_in_transformers(pair, side, monkeypatch):
    ours, reference = pair
    monkeypatch.setattr(reference, "truncation_side", side)
    expected = reference.encode(LONG, truncation=True, max_length=9)
    assert ours.encode(LONG, 9, side) == Encoded(expected, truncated=True)


def test_nothing_is_cut_unasked_or_without_need(pieces):
    for encode, prompt in (pieces.encode, LONG), (pieces.encode_chat, chat("and", LONG)):
        whole = encode(prompt)
        assert not whole.truncated
        assert encode(prompt, limit=5) == whole
        assert encode(prompt, truncate="left") == whole
        assert encode(prompt, len(whole.ids), "left") == whole


@pytest.mark.parametrize(("side", "kept"), [("left", "is blue"), ("right", "Why the")])
def test_special_tokens_on_both_ends_stay(folder, side, kept):
    stored = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    stored.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    stored.save(str(folder / "tokenizer.json"))
    ours = Tokenizer.load(folder)
    assert ours.encode(LONG, 4, side).ids == ours.encode(kept).ids
    with pytest.raises(RequestError, match="special tokens alone take 2"):
        ours.encode(LONG, 2, side)


@either_side
def test_a_cut_never_splits_a_character(pair, side):
    ours, _ = pair
    for limit in range(5, 12):
        ids = ours.encode("鲸鱼🐳" * 4, limit, side).ids
        assert limit - 4 < len(ids) <= limit
        assert "\ufffd" not in ours.decode(ids)


@pytest.mark.parametrize(("side", "kept"), [("left", LONG[-48:]), ("right", LONG[:47])])
def test_only_the_long_message_of_a_chat_is_cut(chat_pair, side, kept):
    ours, _ = chat_pair
    for conversation in (lambda text: chat("blue", text)), (lambda text: chat(text, "Why blue")):
        expected = ours.encode_chat(conversation(kept)).ids
        cut = ours.encode_chat(conversation(LONG), len(expected), side)
        assert cut.truncated
        assert len(cut.ids) == len(expected)
        before, after = ours.decode(ours.encode_chat(conversation("@")).ids).split("@")
        text = ours.decode(cut.ids)
        assert text.startswith(before)
        assert text.endswith(after)
        content = text[len(before) : -len(after)]
        assert LONG.endswith(content) if side == "left" else LONG.startswith(content)


@either_side
def test_the_oldest_exchanges_go_first_and_the_system_message_stays(chat_pair, side):
    ours, _ = chat_pair
    recent = ["Why the sea", "The sea is blue", "and the sky"]
    expected = ours.encode_chat(chat("blue", *recent)).ids
    history = chat("blue", *["the", "and"] * 50, *recent)
    assert ours.encode_chat(history, len(expected) + 1, side) == Encoded(expected, truncated=True)


def test_room_left_by_recent_exchanges_goes_to_the_one_before(pieces):
    ids = pieces.encode_chat(chat("blue", LONG, "The sea", "Why"), 80, "left").ids
    assert 76 <= len(ids) <= 80
    assert pieces.decode(ids).endswith("is blueassistant: The seauser: Whyassistant:")


@either_side
@pytest.mark.parametrize("turns", [3, 4], ids=["new turn", "continued"])
def test_every_limit_is_met_down_to_one_character_a_message(pieces, side, turns):
    conversation = chat("The sky", *["the sea 鲸鱼"] * turns)
    bare = pieces.encode_chat(chat(*[""] * (turns - 1))).ids
    system, turn = ("y", "鱼") if side == "left" else ("T", "t")
    least = pieces.encode_chat(chat(system, *[turn] * (turns - 2))).ids
    for limit in range(len(least), len(pieces.encode_chat(conversation).ids)):
        ids = pieces.encode_chat(conversation, limit, side).ids
        assert len(least) <= len(ids) <= limit
        assert ids != bare
    with pytest.raises(RequestError, match=f"template alone takes {len(bare)}"):
        pieces.encode_chat(conversation, len(least) - 1, side)
