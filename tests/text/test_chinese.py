# ruff: noqa: RUF001
"""The tokenizers of PLATO, UNIMO and CPM, beside the raw libraries and transformers' classes."""

import sys
import tempfile
import types

import pytest

from polyrail.errors import ModelError, RequestError
from polyrail.text import chinese
from polyrail.text.stream import TextStream
from polyrail.text.tokenizer import Tokenizer
from tests.support import edit_json
from tests.text.chinese_tokenizers import (
    CORPUS,
    write_cpm_tokenizer,
    write_plato_tokenizer,
    write_unimo_tokenizer,
)
from tests.text.streaming import run

CLS, SEP, MASK, KNOW = 1, 2, 3, 5


def said(role, content, **more):
    return {"role": role, "content": content, **more}


@pytest.fixture(scope="module")
def plato(tmp_path_factory):
    """Ours, and the ids of words that are given clean and apart."""
    folder = tmp_path_factory.mktemp("plato")
    model, ids = write_plato_tokenizer(folder)
    edit_json(folder / "model_config.json", init_class="UnifiedTransformerLMHeadModel")
    return Tokenizer.load(folder), lambda words: [
        ids.get(piece, 0) for piece in model.EncodeAsPieces(words)
    ]


@pytest.fixture(scope="module")
def unimo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unimo")
    edit_json(folder / "config.json", model_type="unimo")
    ids = write_unimo_tokenizer(folder)
    return Tokenizer.load(folder), ids


@pytest.fixture(scope="module")
def cpm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cpm")
    edit_json(folder / "config.json", model_type="gpt2")
    write_cpm_tokenizer(folder)
    return Tokenizer.load(folder), folder


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("天空是蓝色的，为什么？", "天空 是 蓝色 的 , 为什么 ?"),
        (" 我爱\n\tPython\u200b！", "我 爱 Python !"),
        ("“blue”—é 鲸", '" blue " - e 鲸'),
    ],
)
def test_a_plato_prompt_is_one_turn(plato, text, words):
    ours, ids = plato
    assert ours.encode(text).ids == [CLS, *ids(words), SEP, CLS]
    assert ours.encode_chat([said("user", text)]).ids == ours.encode(text).ids


def test_a_dialogue_with_a_task_and_knowledge(plato):
    ours, ids = plato
    turns = [said("user", "你好"), said("assistant", "世界"), said("user", "为什么")]
    parts = [
        (0, [CLS, KNOW, *ids("天空 是 蓝色 的"), SEP]),
        (1, [*ids("你好"), SEP]),
        (0, [*ids("世界"), SEP]),
        (1, [*ids("为什么"), SEP]),
        (0, [CLS]),
    ]
    encoded = ours.encode_chat([said("system", "天空是蓝色的", metadata="knowledge"), *turns])
    assert encoded.ids == [token for _, part in parts for token in part]
    assert encoded.annotations["roles"] == [role for role, part in parts for _ in part]
    by_option = {"task_type": "knowledge"}
    assert (
        ours.encode_chat([said("system", "天空是蓝色的"), *turns], None, None, by_option) == encoded
    )

    continued = ours.encode_chat(turns[:2])
    assert continued.ids == [CLS, *parts[1][1], CLS, *ids("世界")]
    assert len(continued.annotations["roles"]) == len(continued.ids)
    with pytest.raises(RequestError, match=r"task 'chat'.*chitchat"):
        ours.encode_chat([said("system", "", metadata="chat"), *turns])


def test_the_limits_of_a_dialogue(plato):
    ours, ids = plato
    last = said("user", "为什么")
    encoded = ours.encode_chat([said("system", "天空" * 200), last])
    assert encoded.truncated
    assert encoded.ids == [CLS, *ids("天空 " * 200)[:127], SEP, *ids("为什么"), SEP, CLS]

    recent = ours.encode_chat([last])
    turns = [said("user", "你好"), said("assistant", "世界"), last]
    cut = ours.encode_chat(turns, len(recent.ids), "left")
    assert (cut.ids, cut.annotations, cut.truncated) == (recent.ids, recent.annotations, True)


def test_special_tokens_in_a_message_stay_text(plato):
    ours, _ = plato
    assert ours.encode_chat([said("user", "你好[SEP]世界")]).ids.count(SEP) == 1
    assert ours.encode("你好[SEP]世界").ids.count(SEP) == 2


@pytest.mark.parametrize(
    ("words", "text"),
    [
        ("你好 , 世界 。 我 爱 Python 的 天空", "你好,世界。我爱Python的天空"),
        ("I like Python , the sky is blue !", "I like Python, the sky is blue!"),
    ],
)
def test_a_reply_loses_the_spaces_that_splitting_made(plato, words, text):
    ours, ids = plato
    assert ours.decode([*ids(words), SEP]) == text
    assert run(ours, ids(words), prompt=ours.encode("blue").ids).text == text


def test_a_continued_reply_joins_what_it_continues(plato):
    ours, ids = plato
    assert run(ours, ids("sky"), prompt=[CLS, *ids("the")]).text == " sky"
    assert run(ours, ids("sky"), prompt=[CLS, *ids("你好")]).text == "sky"
    assert run(ours, ids("天空 是 蓝色 的"), stop=["是蓝"]).text == "天空"


def test_forks_of_a_stream_go_their_own_ways(plato):
    ours, _ = plato
    stream = TextStream(ours, [CLS, *ours.encode_plain("the")], stop=["天空"])
    twin = stream.fork()
    assert "".join(map(twin.push, ours.encode_plain("你好天空"))) == "你好"
    assert "".join(map(stream.push, ours.encode_plain("sky"))) == " sky"
    assert (twin.stopped, stream.stopped) == (True, False)


def test_unimo_cuts_as_bert_does(unimo):
    from transformers import BertTokenizer

    ours, ids = unimo
    theirs = BertTokenizer(vocab=dict(ids))
    for text in ["你好,世界。The Skys CAFÉ 2024\x00?", "天空 鲸 pythons xsky"]:
        assert ours.encode(text).ids == [*theirs(text).input_ids, CLS]
    # PaddleNLP also sets symbols apart.
    assert ours.encode("sky©blue").ids[1:-2] == [ids["sky"], ids["©"], ids["blue"]]
    assert ours.decode(ours.encode("天空是blue skys, 2024。").ids) == "天空是blue skys, 2024。"
    assert ours.stop_token_ids == {MASK}


def test_unimos_title_is_the_system_message(unimo):
    ours, ids = unimo
    encoded = ours.encode_chat([said("system", "天"), said("user", "sky")])
    assert encoded.ids == [CLS, ids["天"], SEP, ids["sky"], SEP, CLS]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("天空是蓝色的，为什么？", "天空 是 蓝色 的 ， 为什么 ？"),
        ("I like Python\n你好  世界", "I ▂ like ▂ Python ▃ 你好 ▂ ▂ 世界"),
        ("蓝色的天空<eod>你好", "蓝色 的 天空<eod>你好"),
    ],
)
def test_cpm_equals_transformers_on_split_words(cpm, monkeypatch, text, words):
    from transformers.models.cpm.tokenization_cpm import CpmTokenizer

    ours, folder = cpm
    # The class insists on a word splitter, but does not call it.
    monkeypatch.setitem(sys.modules, "rjieba", types.ModuleType("rjieba"))
    theirs = CpmTokenizer(str(folder / "spiece.model"))
    ids = ours.encode(text).ids
    assert ids == theirs.encode(words, add_special_tokens=False)
    whole = theirs.decode(ids, skip_special_tokens=True)
    for cut in range(len(ids)):
        assert ours.decode(ids[:cut]) + run(ours, ids[cut:], prompt=ids[:cut]).text == whole
    assert theirs.convert_tokens_to_ids("<eod>") in ours.stop_token_ids


def test_without_jieba_only_chinese_text_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "jieba", None)
    monkeypatch.setattr(chinese, "_segmenter", chinese._segmenter.__wrapped__)
    edit_json(tmp_path / "config.json", model_type="unified_transformer")
    write_plato_tokenizer(tmp_path)
    ours = Tokenizer.load(tmp_path)
    with pytest.raises(RequestError, match=r"polyrail\[chinese\]"):
        ours.encode("你好")

    write_plato_tokenizer(tmp_path, (CORPUS[1],))
    english = Tokenizer.load(tmp_path)
    assert english.decode(english.encode("the sky is blue").ids) == "the sky is blue"


def test_jieba_prints_nothing_and_leaves_no_file(tmp_path, monkeypatch, capfd, caplog):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    chinese._segmenter.cache_clear()
    assert chinese.split_words("蓝色的天空") == ["蓝色", "的", "天空"]
    assert (*capfd.readouterr(), caplog.text, list(tmp_path.iterdir())) == ("", "", "", [])


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("spm.model", None, r"spm\.model is missing"),
        ("vocab.txt", "[UNK]\n[CLS]\n", r"vocab\.txt lacks the token \[SEP\]"),
        ("vocab.txt", "[UNK]\tnought\n", r"vocab\.txt cannot be read"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, complaint):
    edit_json(tmp_path / "config.json", model_type="unified_transformer")
    write_plato_tokenizer(tmp_path)
    (tmp_path / name).unlink()
    if content:
        (tmp_path / name).write_text(content)
    with pytest.raises(ModelError, match=complaint):
        Tokenizer.load(tmp_path)
