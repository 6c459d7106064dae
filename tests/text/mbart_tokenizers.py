"""A tiny vocabulary in the files that mBART and mBART-50 publish."""

from tests.support import edit_json
from tests.text.legacy_tokenizers import write_pieces

VOCAB_SIZE = 128


def write_mbart_tokenizer(folder, class_name="MBart50Tokenizer", converted=False, **settings):
    """Returns transformers' tokenizer. With `converted`, only its `tokenizer.json` is kept."""
    import transformers

    pieces = folder / "sentencepiece.bpe.model"
    options = {"byte_fallback": False, "normalization_rule_name": "nmt_nfkc"}
    write_pieces(pieces, model_type="unigram", vocab_size=72, hard_vocab_limit=False, **options)
    edit_json(folder / "tokenizer_config.json", tokenizer_class=class_name, **settings)
    load = getattr(transformers, class_name).from_pretrained
    if converted:
        load(folder).backend_tokenizer.save(str(folder / "tokenizer.json"))
        pieces.unlink()
    return load(folder)
