"""Tiny embedders and rerankers, in the layout that sentence-transformers saves."""

import json
import string

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.tiny import tiny_model, write_tiny

CONTEXT = 96
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": CONTEXT,
}
SPECIAL = {
    "bert": ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"],
    "roberta": ["<s>", "<pad>", "</s>", "<unk>", "<mask>"],
}
TEXTS = ["a", "the sky is blue", "whales sing far below the waves at night", "", "two more"]


def write_modules(folder, pooling, *after, prompts=None, **encoding):
    """`pooling` is the pooling module's config, and `after` names the modules that follow it."""
    kinds = ["Transformer", "Pooling", *after]
    modules = [
        {"path": f"{at}_{kind}" if at else "", "type": f"sentence_transformers.models.{kind}"}
        for at, kind in enumerate(kinds)
    ]
    (folder / "1_Pooling").mkdir(exist_ok=True)
    for name, content in {
        "modules.json": [{"idx": at, "name": str(at), **one} for at, one in enumerate(modules)],
        "1_Pooling/config.json": {"word_embedding_dimension": 64, **pooling},
        "sentence_bert_config.json": encoding,
        "config_sentence_transformers.json": prompts or {},
    }.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def write_encoder(folder, family="bert", labels=0, **config):
    """With `labels`, it is a cross-encoder. Returns transformers' model."""
    from transformers import AutoModel, AutoModelForSequenceClassification

    kind = AutoModelForSequenceClassification if labels else AutoModel
    config |= {"num_labels": labels or 2, "type_vocab_size": 2 if family == "bert" else 1}
    model = tiny_model(family, kind, **SIZES | config)
    model.save_pretrained(folder)
    _write_tokenizer(folder, is_bert=family == "bert")
    return model


def write_decoder(folder, pooling="lasttoken", family="qwen3", **config):
    write_tiny(folder, family, **config)
    return write_modules(folder, {"pooling_mode": pooling}, "Normalize")


def hidden_states(model, ids, **inputs):
    return model.base_model(torch.tensor([ids]), **inputs).last_hidden_state[0]


def _write_tokenizer(folder, is_bert):
    """Each letter is a token."""
    letters = [*string.ascii_letters, ":", *(f"##{one}" for one in string.ascii_letters)]
    special = SPECIAL["bert" if is_bert else "roberta"]
    vocabulary = {token: id_ for id_, token in enumerate([*special, *letters])}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token=special[1 if is_bert else 3]))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.add_special_tokens(special)
    if is_bert:
        tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    else:
        tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": special[not is_bert]}
    settings["sep_token"] = special[3 if is_bert else 2]
    settings["model_input_names"] = ["input_ids", "attention_mask", *["token_type_ids"] * is_bert]
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
