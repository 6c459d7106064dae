"""Builds transformers' module for a config, from its own code and never a checkpoint's."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from polyrail.models.config import Config
from polyrail.models.general.refusal import UnsupportedError

# A config may name an implementation on the hub, which transformers would download and run.
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}


def read_config(config: Config) -> Any:
    """Returns transformers' object for the file that `config` was read from."""
    import transformers

    if str(config.values.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise UnsupportedError(
            f"transformers {transformers.__version__} does not have it, and Polyrail never runs a "
            "checkpoint's own code"
        )
    with _quietly():
        return transformers.AutoConfig.from_pretrained(config.source, trust_remote_code=False)


def empty_module(their_config: Any) -> Any:
    """The module that generates text for this config, on the meta device."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING as CAUSAL
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING as MULTIMODAL

    text = their_config.get_text_config(decoder=True)
    kind: Any = CAUSAL.get(type(their_config), None) or MULTIMODAL.get(type(their_config), None)
    if kind is None:
        raise UnsupportedError("transformers has no class that generates text with it")
    try:
        return _build(kind, text if kind.config_class is type(text) else their_config)
    except ImportError:  # A tower may need a package, such as timm, that the text does not.
        if text is their_config or type(text) not in CAUSAL:
            raise
        return _build(CAUSAL[type(text)], text)


def filled_module(empty: Any, tensors: dict[str, Tensor], dtype: torch.dtype) -> tuple[Any, Any]:
    """A module like `empty` that holds the tensors, and transformers' report of what did not fit.

    transformers renames and fuses them. It is given no folder, so it finds nothing there to run.
    """
    with _quietly():
        module, report = type(empty).from_pretrained(
            None,
            config=empty.config,
            state_dict=tensors,
            dtype=dtype,
            use_kernels=False,
            ignore_mismatched_sizes=True,  # They are in the report, which names them.
            output_loading_info=True,
            **EAGER,
        )
    return module.requires_grad_(False), report


def head_of(module: Any) -> nn.Linear:
    head = module.get_output_embeddings() or getattr(module, "lm_head", None)
    if type(head) is not nn.Linear:
        raise UnsupportedError("its output head is not one linear layer")
    return head


def _build(kind: Any, their_config: Any) -> Any:
    with _quietly(), torch.device("meta"):
        return kind._from_config(deepcopy(their_config), **EAGER)


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers' progress bar and tables would bury our own messages."""
    from transformers.utils import logging

    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()
