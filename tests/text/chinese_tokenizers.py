"""Tiny vocabularies in the files that PLATO, UNIMO and CPM publish. All ids are below 160."""

import io
from functools import cache

import sentencepiece

from tests.support import edit_json

CORPUS = [
    "你好 , 世界 。 天空 是 蓝色 的 ▂ ▃ 我 爱 祖国 为什么 ?",
    'I like Python , the sky is blue ! " cafe " - 2024',
]
WORD_PIECES = [
    *"你好世界天空是蓝色的。,?©",
    "the",
    "sky",
    "blue",
    "##s",
    "cafe",
    "20",
    "##24",
    "py",
    "##thon",
]


@cache
def _train(corpus, *symbols):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus),
        model_writer=model,
        model_type="bpe",
        vocab_size=3 + len(set("".join(corpus))) + len(symbols) + 30,
        character_coverage=1.0,
        control_symbols=list(symbols),
        minloglevel=2,
        num_threads=1,
    )
    return model.getvalue()


def _write_list(folder, tokens):
    """The lines are out of order, so that only the stated ids are right."""
    lines = sorted(f"{token}\t{id_}\n" for token, id_ in tokens.items())
    (folder / "vocab.txt").write_text("".join(lines), "utf-8")
    return tokens


def write_plato_tokenizer(folder, corpus=tuple(CORPUS)):
    """Returns the raw library's tokenizer, and the ids, which are not that library's."""
    (folder / "spm.model").write_bytes(_train(corpus))
    model = sentencepiece.SentencePieceProcessor(model_file=str(folder / "spm.model"))
    pieces = sorted(model.IdToPiece(id_) for id_ in range(3, model.vocab_size()))
    tokens = ["[UNK]", "[CLS]", "[SEP]", "[MASK]", "[CHAT]", "[KNOW]", *pieces]
    ids = {token: id_ for id_, token in enumerate(tokens)}
    return model, _write_list(folder, ids | {"[PAD]": 0, "<unk>": 0, "<s>": 1, "</s>": 2})


def write_unimo_tokenizer(folder):
    tokens = ["[PAD]", "[CLS]", "[SEP]", "[MASK]", "[UNK]", *WORD_PIECES]
    return _write_list(folder, {token: id_ for id_, token in enumerate(tokens)})


def write_cpm_tokenizer(folder):
    special = ("<cls>", "<sep>", "<pad>", "<mask>", "<eod>", "<eop>")
    (folder / "spiece.model").write_bytes(_train(tuple(CORPUS), *special))
    edit_json(folder / "tokenizer_config.json", tokenizer_class="CpmTokenizer")
