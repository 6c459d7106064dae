"""Puts the tokenizer and the chat template that were saved beside an adapter over its model's."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from polyrail.models.files import CONFIGS, list_folder, read_json
from polyrail.models.loading.hub.files import (
    TEMPLATE_FILES,
    TOKENIZER_FILES,
    VOCABULARIES,
    matching,
)

TEMPLATES = (*TEMPLATE_FILES, "additional_chat_templates")


@contextmanager
def with_adapters_tokenizer(model: Path, adapter: Path | None) -> Iterator[Path]:
    """Gives a folder to load the tokenizer from."""
    own = list_folder(adapter) if adapter else []
    has_vocabulary, has_template = (bool(matching(own, x)) for x in (VOCABULARIES, TEMPLATE_FILES))
    if adapter is None or not (has_vocabulary or has_template):
        yield model
        return
    if has_vocabulary and "tokenizer_config.json" in own:
        has_template |= bool(read_json(adapter / "tokenizer_config.json").get("chat_template"))
    sources = {
        CONFIGS: model,
        TOKENIZER_FILES: adapter if has_vocabulary else model,
        TEMPLATES: adapter if has_template else model,
    }
    with TemporaryDirectory(prefix=f"polyrail-{adapter.name}-") as folder:
        for patterns, source in sources.items():
            for name in matching(list_folder(source), patterns):
                Path(folder, name).symlink_to(source.absolute() / name)
        yield Path(folder)
