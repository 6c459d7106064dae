"""mBART's language codes, beside transformers' tokenizers."""

import pytest

from polyrail.errors import ModelError, RequestError
from polyrail.text.tokenizer import Tokenizer
from tests.support import edit_json
from tests.text.mbart_tokenizers import write_mbart_tokenizer
from tests.text.streaming import run

TEXTS = [
    "The sky is blue.",
    "  Why  is\tthe \uff53\uff45a\nblue? ",
    "天空是蓝色的 🐳",
    "sky de_DE sea</s>",
    "",
]


@pytest.fixture(scope="module", params=["MBartTokenizer", "MBart50Tokenizer"])
def class_name(request):
    return request.param


@pytest.fixture(scope="module", params=[False, True], ids=["sentencepiece", "tokenizer.json"])
def both(request, class_name, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mbart")
    theirs = write_mbart_tokenizer(folder, class_name, request.param, src_lang="ro_RO")
    return Tokenizer.load(folder), theirs


@pytest.mark.parametrize("language", [None, "zh_CN", "en_XX"])
def test_ids_equal_transformers(both, language):
    ours, theirs = both
    theirs.src_lang = language or "ro_RO"
    for text in TEXTS:
        assert ours.encode(text, language=language).ids == theirs(text).input_ids
    cut = theirs(TEXTS[0], max_length=4, truncation=True).input_ids
    assert ours.encode(TEXTS[0], 4, "right", language).ids == cut


def test_every_code_has_its_id_and_no_text(both):
    ours, theirs = both
    assert {
        code: ours.spec.language(code).token for code in theirs.lang_code_to_id
    } == theirs.lang_code_to_id
    reply = [ours.spec.language("de_DE").token, *ours.encode(TEXTS[0]).ids]
    assert run(ours, reply, prompt=[ours.eos_token_id]).text == TEXTS[0]


def test_the_file_and_its_settings_need_name_no_language(tmp_path):
    write_mbart_tokenizer(tmp_path, "MBartTokenizer", converted=True, src_lang="ro_RO")
    (tmp_path / "tokenizer_config.json").unlink()
    edit_json(tmp_path / "config.json", model_type="mbart")
    ours = Tokenizer.load(tmp_path)
    assert ours.encode("sky").ids[-2:] == [ours.eos_token_id, ours.spec.language("en_XX").token]

    edit_json(tmp_path / "tokenizer_config.json", src_lang="en_US")
    with pytest.raises(ModelError, match=r"'en_US'.*src_lang.*en_XX"):
        Tokenizer.load(tmp_path)


@pytest.mark.parametrize(("code", "hint"), [("de", "de_DE"), ("EN-us", "en_XX"), ("", "fr_XX")])
def test_an_unknown_code_gets_a_suggestion(both, code, hint):
    ours, _ = both
    with pytest.raises(RequestError, match=f"no language '{code}'.*{hint}"):
        ours.spec.language(code)
    with pytest.raises(RequestError, match=hint):
        ours.encode("sky", language=code)


def test_other_models_have_no_languages(pieces):
    with pytest.raises(RequestError, match="no language codes"):
        pieces.spec.language("de_DE")
    with pytest.raises(RequestError, match="no language codes"):
        pieces.encode("sky", language="de_DE")
