"""Chooses the loader for a checkpoint's tokenizer, as transformers' `AutoTokenizer` does.

Some families publish their tokenizer as code, which is never run. Each of those has a loader in
this folder. Any other checkpoint is read as transformers reads it.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from polyrail.errors import ModelError
from polyrail.models.files import config_path
from polyrail.text.chat_template import with_templates
from polyrail.text.files import read_config, read_optional
from polyrail.text.loaders import baichuan, chatglm, cpm, qwen, standard
from polyrail.text.loaders.unified_transformer import load_plato, load_unimo
from polyrail.text.spec import TokenizerSpec
from polyrail.text.templates import (
    read_given_template,
    read_processor_template,
    read_stored_templates,
    read_template_files,
)


class Loader(NamedTuple):
    model_type: str
    classes: tuple[str, ...]
    """The `tokenizer_class` names, which still match after a conversion to another model type."""
    file: str
    load: Callable[[Path], TokenizerSpec]
    """Takes the path of `file`."""


LOADERS = (
    Loader(
        "baichuan", ("BaichuanTokenizer", "BaiChuanTokenizer"), "tokenizer.model", baichuan.load
    ),
    Loader("chatglm", ("ChatGLMTokenizer", "ChatGLM4Tokenizer"), "tokenizer.model", chatglm.load),
    Loader("cpm", ("CpmTokenizer", "CpmTokenizerFast"), "spiece.model", cpm.load),
    Loader("qwen", ("QWenTokenizer",), "qwen.tiktoken", qwen.load),
    Loader("unified_transformer", ("UnifiedTransformerTokenizer",), "vocab.txt", load_plato),
    Loader("unimo", ("UNIMOTokenizer",), "vocab.txt", load_unimo),
)


def load_spec(
    folder: Path, chat_template: str | None = None, parse_control_tokens: bool = False
) -> TokenizerSpec | None:
    """Returns None if the folder has no tokenizer files."""
    spec = _load_custom(folder) or standard.load(folder)
    if spec is None:
        return None
    if chat_template is not None:
        sources = {"default": read_given_template(chat_template)}
    else:
        sources = read_template_files(folder)
    if not sources and spec.reads_stored_template:
        sources = read_stored_templates(folder)
        if (for_images := read_processor_template(folder)) not in (None, sources.get("default")):
            sources["images" if sources else "default"] = str(for_images)
    return with_templates(spec, sources, parse_control_tokens) if sources else spec


def _load_custom(folder: Path) -> TokenizerSpec | None:
    config, settings = read_config(folder), read_optional(folder / "tokenizer_config.json")
    model_type = config.get("model_type")
    declared = settings.get("tokenizer_class") or config.get("tokenizer_class")
    for loader in LOADERS:
        if model_type == loader.model_type or declared in loader.classes:
            if (folder / loader.file).exists():
                return loader.load(folder / loader.file)
            if declared in loader.classes and not (folder / "tokenizer.json").exists():
                named_in = "tokenizer_config.json" if settings else config_path(folder).name
                raise ModelError(
                    f"{folder} has {named_in} but no {loader.file}. Download that too."
                )
    return None
