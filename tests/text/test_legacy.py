"""The families that publish their tokenizer as code, against ids built from the raw libraries."""

import codecs

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from polyrail import Engine, SamplingParams
from polyrail.errors import ModelError, RequestError
from polyrail.text.spec import Encoded
from polyrail.text.tokenizer import Tokenizer
from tests.support import edit_json, scripted
from tests.text.legacy_tokenizers import CHATGLM3_SPECIAL, VOCAB_SIZE, WRITERS
from tests.text.streaming import run
from tests.tiny import write_tiny

TEXT = "The sky is  blue, people!\n\n2024 你好世界 鲸鱼 🐳 sophist "
SYSTEM, QUESTION, ANSWER, AGAIN = "Be brief.", "你好", "\nThe sky is", "Why <|user|><|im_end|></s>"
CHAT = [
    {"role": role, "content": text}
    for role, text in zip(
        ["system", "user", "assistant", "user"], [SYSTEM, QUESTION, ANSWER, AGAIN], strict=True
    )
]
FILES = dict.fromkeys(WRITERS, "tokenizer.model") | {"qwen": "qwen.tiktoken"}
RANK_FILES = ["qwen", "glm4"]

every_family = pytest.mark.parametrize("family", WRITERS)


class Written:
    """One family's files, our tokenizer of them, and the raw library's."""

    def __init__(self, family, folder):
        folder.mkdir(exist_ok=True)
        self.raw = WRITERS[family](folder)
        self.ours = Tokenizer.load(folder)
        if family in RANK_FILES:
            self.plain, self.id = self.raw.encode_ordinary, self.raw.encode_single_token
        else:
            appended = {name: len(self.raw) + n for n, name in enumerate(CHATGLM3_SPECIAL)}
            self.plain = self.raw.encode
            self.id = lambda name: appended.get(name) or self.raw.piece_to_id(name)

    def ids(self, *parts):
        """A string is encoded by a call of its own. A list names special tokens."""
        encoded = (self.plain(one) if isinstance(one, str) else map(self.id, one) for one in parts)
        return [token for ids in encoded for token in ids]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return {family: Written(family, tmp_path_factory.mktemp(family)) for family in WRITERS}


PREFIXES = {
    "qwen": [],
    "chatglm2": ["[gMASK]", "sop"],
    "chatglm3": ["[gMASK]", "sop"],
    "glm4": ["[gMASK]", "<sop>"],
    "baichuan": [],
}
START, END, USER, ASSISTANT = ["<|im_start|>"], ["<|im_end|>"], ["<|user|>"], ["<|assistant|>"]
ASKS, REPLIES = ["<reserved_106>"], ["<reserved_107>"]
ROUND_1 = f"{SYSTEM}\n\n[Round 1]\n\n问：{QUESTION}\n\n答：{ANSWER}"  # noqa: RUF001
ROLE_LINES = (
    [["<|system|>"], "\n", SYSTEM, USER, "\n", QUESTION, ASSISTANT, "\n", ANSWER],
    [USER, "\n", AGAIN, ASSISTANT],
)
# Up to the end of the answer, and from there to the next answer.
LAYOUTS = {
    "qwen": (
        [
            *(START, "system", "\n", SYSTEM, END, "\n", START, "user", "\n", QUESTION, END, "\n"),
            *(START, "assistant", "\n", ANSWER),
        ],
        [END, "\n", START, "user", "\n", AGAIN, END, "\n", START, "assistant", "\n"],
    ),
    "chatglm3": ROLE_LINES,
    "glm4": ROLE_LINES,
    "baichuan": ([SYSTEM, ASKS, QUESTION, REPLIES, ANSWER], [ASKS, AGAIN, REPLIES]),
}


@every_family
def test_a_prompt_has_the_ids_of_the_raw_library(written, family):
    one = written[family]
    assert one.ours.encode(TEXT) == Encoded(one.ids(PREFIXES[family], TEXT))
    assert one.ours.decode(one.ours.encode(TEXT).ids) == TEXT
    assert one.ours.token_bytes(VOCAB_SIZE) is None


@pytest.mark.parametrize(
    ("family", "eos", "others"),
    [
        ("qwen", "<|endoftext|>", ["<|im_start|>", "<|im_end|>"]),
        ("chatglm2", "</s>", []),
        ("chatglm3", "</s>", ["<|user|>", "<|observation|>"]),
        ("glm4", "<|endoftext|>", ["<|user|>", "<|observation|>"]),
        ("baichuan", "</s>", []),
    ],
)
def test_stop_ids_are_found_in_a_plain_prompt_and_give_no_text(written, family, eos, others):
    one = written[family]
    assert one.ours.eos_token_id == one.id(eos)
    assert one.ours.stop_token_ids == set(one.ids([eos, *others]))
    for name in eos, *others:
        assert one.ours.encode(f"a{name}b").ids == one.ids(PREFIXES[family], "a", [name], "b")
        assert one.ours.decode([one.id(name)]) == ""


def test_only_qwen_composes_accents(written):
    assert written["qwen"].ours.encode("e\u0301").ids == written["qwen"].ids("é")
    assert written["glm4"].ours.encode("e\u0301").ids[2:] == written["glm4"].ids("e\u0301")


@pytest.mark.parametrize("family", LAYOUTS)
def test_chats_are_laid_out_as_published(written, family):
    one = written[family]
    opening, rest = LAYOUTS[family]
    assert one.ours.encode_chat(CHAT).ids == one.ids(PREFIXES[family], *opening, *rest)
    assert one.ours.encode_chat(CHAT[:3]).ids == one.ids(PREFIXES[family], *opening)


def test_chatglm2_numbers_its_rounds_in_one_text(written):
    one, prefix = written["chatglm2"], PREFIXES["chatglm2"]
    both = f"{ROUND_1}\n\n[Round 2]\n\n问：{AGAIN}\n\n答："  # noqa: RUF001
    assert one.ours.encode_chat(CHAT).ids == one.ids(prefix, both)
    assert one.ours.encode_chat(CHAT[:3]).ids == one.ids(prefix, ROUND_1)


def test_qwen_has_a_default_system_message(written):
    ours = written["qwen"].ours
    default = {"role": "system", "content": "You are a helpful assistant."}
    assert ours.encode_chat(CHAT[1:]) == ours.encode_chat([default, *CHAT[1:]])


def test_chatglm3_takes_metadata_and_tool_results(written):
    one = written["chatglm3"]
    call = {"role": "assistant", "metadata": "weather", "content": "sky"}
    ids = one.ours.encode_chat([call, {"role": "tool", "content": "blue"}]).ids
    assert ids[2:] == one.ids(
        ASSISTANT, "weather\n", "sky", ["<|observation|>"], "\n", "blue", ASSISTANT
    )


@every_family
@pytest.mark.parametrize(
    ("message", "options", "complaint"),
    [
        ({"role": "critic", "content": "No"}, {}, "no role 'critic'.*system, user"),
        ({"role": "assistant", "tool_calls": [{}]}, {}, "Each of tool_calls"),
        (CHAT[1], {"tools": [{}]}, "no tool calls"),
        ({"role": "user", "content": "\ud83d"}, {}, "lone surrogate"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(written, family, message, options, complaint):
    with pytest.raises(RequestError, match=complaint):
        written[family].ours.encode_chat([message], template_kwargs=options)


def test_whitespace_that_overflows_tiktoken_spoils_only_its_request(written):
    with pytest.raises(RequestError, match="whitespace"):
        written["qwen"].ours.encode(" " * 2_000_000)


@every_family
def test_a_chat_loses_its_oldest_exchanges_and_keeps_its_layout(written, family):
    ours = written[family].ours
    expected = ours.encode_chat([CHAT[0], CHAT[3]]).ids
    history = [CHAT[0], *CHAT[1:3] * 20, CHAT[3]]
    assert ours.encode_chat(history, len(expected), "left") == Encoded(expected, truncated=True)


@every_family
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_cut_keeps_the_prefix_and_whole_characters(written, family, side):
    one = written[family]
    prefix = one.ids(PREFIXES[family])
    for limit in range(7, 14):
        ids = one.ours.encode("鲸鱼🐳" * 4, limit, side).ids
        assert limit - 4 < len(ids) <= limit
        assert ids[: len(prefix)] == prefix
        assert "\ufffd" not in one.ours.decode(ids)


@every_family
def test_streamed_english_keeps_its_spaces_and_chinese_its_characters(written, family):
    one = written[family]
    ids, start = one.plain(TEXT), len(one.plain("The"))
    assert any("\ufffd" in one.raw.decode([token]) for token in ids)
    assert run(one.ours, ids[start:], prompt=ids[:start]).text == TEXT.removeprefix("The")


@every_family
@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(data=st.data())
def test_any_ids_stream_as_the_raw_library_decodes_them(written, family, data):
    one = written[family]
    first = one.plain("The")
    # From 3, to leave out what SentencePiece shows for an unknown piece.
    ids = first + data.draw(st.lists(st.integers(3, 280 if family in RANK_FILES else 399)))
    assert run(one.ours, ids).text == one.raw.decode(ids)


@pytest.mark.parametrize(
    ("family", "reply", "shown"),
    [
        ("chatglm3", ["\n", "The sky\n你好"], "The sky\n你好"),
        ("chatglm3", ["weather\n", "The sky"], "The sky"),
        ("chatglm3", ["get_the-sky\n", "The sky"], "The sky"),
        ("chatglm3", ["The sky\n你好"], "The sky\n你好"),
        ("chatglm3", ["sky"], "sky"),
        ("chatglm3", ["The sky 鲸鱼"], "The sky 鲸鱼"),
        ("chatglm3", ["\n"], ""),
        ("glm4", ["\n", "The sky\n你好"], "The sky\n你好"),
        ("glm4", ["\n\n", " sky"], "\n sky"),
        ("glm4", ["鲸鱼\nThe sky"], "鲸鱼\nThe sky"),
    ],
)
def test_a_reply_loses_its_header_and_nothing_else(written, family, reply, shown):
    one = written[family]
    assert run(one.ours, one.ids(*reply), prompt=one.ours.encode_chat(CHAT).ids).text == shown


@pytest.mark.parametrize("family", ["chatglm3", "glm4"])
def test_the_header_delays_no_text_and_matches_no_stop_string(written, family):
    one = written[family]
    prompt = one.ours.encode_chat(CHAT).ids
    assert run(one.ours, one.ids("\n", "The sky"), prompt=prompt).pieces[-1] == ""
    assert run(one.ours, one.ids("\n", "The\nsky"), ["\n"], prompt).text == "The"
    assert run(one.ours, one.ids("The sky is"), prompt=prompt).pieces[-1] == ""
    headless = run(one.ours, one.ids("The sky is"), [" sky"], prompt)
    assert (headless.text, headless.stopped) == ("The", True)


@pytest.mark.parametrize("family", ["chatglm3", "glm4"])
def test_a_continued_reply_and_a_plain_prompt_have_no_header(written, family):
    one = written[family]
    for prompt in one.ours.encode_chat(CHAT[:3]), one.ours.encode("The"):
        assert run(one.ours, one.ids("\nsky"), prompt=prompt.ids).text.endswith("\nsky")


def test_an_engine_shows_a_chatglm3_reply_up_to_the_next_turn(tmp_path):
    one = Written("chatglm3", write_tiny(tmp_path, tokenizer=False, vocab_size=VOCAB_SIZE))
    reply = one.ids("\n", TEXT, USER)
    params = SamplingParams(max_tokens=len(reply) + 1)
    with Engine(str(tmp_path), device="cpu") as engine, scripted([*reply, 5]):
        (output,) = engine.chat(CHAT, params)[0].outputs
        streamed = "".join(delta.text for delta in engine.stream(CHAT, params))
    assert (output.token_ids, output.finish_reason) == (reply, "stop")
    assert output.text == streamed == TEXT


@every_family
def test_a_template_file_overrules_the_format(tmp_path, family):
    (tmp_path / "chat_template.jinja").write_text("{{ messages[1].content + eos_token }}")
    one = Written(family, tmp_path)
    assert one.ours.encode_chat(CHAT).ids == [*one.plain(QUESTION), one.ours.eos_token_id]


def test_a_template_for_tools_leaves_other_chats_to_the_format(tmp_path, written):
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools[0] }}")
    one = Written("qwen", tmp_path)
    assert one.ours.encode_chat(CHAT, template_kwargs={"tools": ["sky"]}).ids == one.plain("sky")
    assert one.ours.encode_chat(CHAT) == written["qwen"].ours.encode_chat(CHAT)


def test_the_settings_of_later_chatglm3_revisions_change_nothing(tmp_path, written):
    one = written["chatglm3"]
    added = {one.id(text): {"content": text, "special": False} for text in CHATGLM3_SPECIAL}
    template = "[gMASK]sop<|user|>\n {{ messages[1].content }}<|assistant|>"
    edit_json(
        tmp_path / "tokenizer_config.json", added_tokens_decoder=added, chat_template=template
    )
    later = Written("chatglm3", tmp_path).ours
    assert later.encode_chat(CHAT) == one.ours.encode_chat(CHAT)
    assert later.encode(TEXT) == one.ours.encode(TEXT)
    assert later.decode(later.encode(TEXT).ids) == TEXT

    (tmp_path / "chat_template.jinja").write_text(template)
    expected = one.ids(PREFIXES["chatglm3"], USER, f"\n {QUESTION}", ASSISTANT)
    assert Tokenizer.load(tmp_path).encode_chat(CHAT).ids == expected


def test_a_fine_tune_may_add_tokens_and_store_a_template(tmp_path):
    added = {600: {"content": "<think>"}, 601: {"content": "<pad>", "special": True}}
    settings = {"added_tokens_decoder": added, "chat_template": "<think>sky<pad>"}
    edit_json(tmp_path / "tokenizer_config.json", **settings)
    one = Written("baichuan", tmp_path)
    ids = one.ours.encode_chat(CHAT).ids
    assert ids == [600, *one.plain("sky"), 601]
    assert one.ours.decode(ids) == "<think>sky"


def test_baichuans_role_ids_may_be_null_but_not_half_there(tmp_path):
    Written("baichuan", tmp_path)
    edit_json(tmp_path / "generation_config.json", assistant_token_id=None)
    with pytest.raises(ModelError, match="assistant_token_id must be integers"):
        Tokenizer.load(tmp_path)
    edit_json(tmp_path / "generation_config.json", user_token_id=None)
    assert not Tokenizer.load(tmp_path).has_chat_template


@pytest.mark.parametrize("family", ["qwen", "baichuan"])
def test_a_base_model_has_no_chat_format(tmp_path, family):
    assert Written(family, tmp_path).ours.has_chat_template
    edit_json(tmp_path / "generation_config.json", without=["user_token_id"], chat_format="raw")
    assert not Tokenizer.load(tmp_path).has_chat_template


@pytest.mark.parametrize(
    ("config", "code", "family"),
    [
        ({"seq_length": 32768}, None, "chatglm2"),
        ({"seq_length": 32768, "rope_ratio": 16}, None, "chatglm2"),
        ({"seq_length": 32768, "rope_ratio": 50}, None, "chatglm3"),
        ({"seq_length": 8192}, None, "chatglm3"),
        ({"seq_length": 32768, "_name_or_path": "THUDM/chatglm3-6b-base"}, None, "chatglm3"),
        ({"seq_length": 8192}, "raise SystemExit('[gMASK]')", "chatglm2"),
        ({"seq_length": 32768}, "raise SystemExit('<|user|>')", "chatglm3"),
    ],
)
def test_chatglm2_and_3_are_told_apart_without_settings(tmp_path, written, config, code, family):
    WRITERS[family](tmp_path)
    (tmp_path / "tokenizer_config.json").unlink()
    edit_json(tmp_path / "config.json", model_type="chatglm", **config)
    if code:
        (tmp_path / "tokenization_chatglm.py").write_text(code)
    assert Tokenizer.load(tmp_path).encode_chat(CHAT) == written[family].ours.encode_chat(CHAT)


def with_windows_habits(content):
    return codecs.BOM_UTF8 + content.replace(b"\n", b"\r\n")


def damaged(folder, family, damage):
    WRITERS[family](folder)
    path = folder / FILES[family]
    path.write_bytes(damage(path.read_bytes()))
    return folder


@pytest.mark.parametrize("family", RANK_FILES)
def test_a_rank_file_may_have_a_byte_order_mark_and_crlf(tmp_path, written, family):
    ours = Tokenizer.load(damaged(tmp_path, family, with_windows_habits))
    assert ours.encode_chat(CHAT) == written[family].ours.encode_chat(CHAT)


@every_family
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda _: b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
        (lambda _: b"", "empty"),
        (lambda content: content[:-2], "truncated"),
        (lambda content: content[:1000], "truncated"),
    ],
)
def test_a_broken_vocabulary_is_named(tmp_path, family, damage, cause):
    with pytest.raises(ModelError, match=f"{FILES[family]}.*{cause}"):
        Tokenizer.load(damaged(tmp_path, family, damage))


@pytest.mark.parametrize(
    ("family", "damage", "cause"),
    [
        ("baichuan", with_windows_habits, "damaged"),
        ("chatglm3", lambda content: content.replace(b"\n", b"\r\n"), "damaged"),
        ("qwen", lambda content: content.replace(b"AQ== 1\n", b"AA== 1\n"), "twice"),
        ("qwen", lambda content: content.replace(b"AQ== 1\n", b"AAAA 1\n"), "no token"),
    ],
)
def test_an_altered_vocabulary_is_refused(tmp_path, family, damage, cause):
    with pytest.raises(ModelError, match=f"{FILES[family]}.*{cause}"):
        Tokenizer.load(damaged(tmp_path, family, damage))


@pytest.mark.parametrize("family", RANK_FILES)
def test_a_rank_file_cut_between_lines_does_not_shift_the_special_ids(tmp_path, family):
    WRITERS[family](tmp_path)
    edit_json(tmp_path / "config.json", vocab_size=151936, padded_vocab_size=151552)
    with pytest.raises(ModelError, match=r"truncated.*of 151"):
        Tokenizer.load(tmp_path)


@every_family
def test_a_missing_vocabulary_is_named(tmp_path, family):
    WRITERS[family](tmp_path)
    (tmp_path / FILES[family]).unlink()
    with pytest.raises(ModelError, match=f"no {FILES[family]}"):
        Tokenizer.load(tmp_path)
