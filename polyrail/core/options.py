"""The engine's options: keyword arguments of `Engine`, and flags of every command."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any, Literal, Self, TypedDict

from polyrail.checks import Checks, is_integer, make_numbers_plain
from polyrail.errors import OptionError

DTYPES = ("float32", "bfloat16", "float16")
DTYPE_SPELLINGS = {"fp32": "float32", "float": "float32", "bf16": "bfloat16"}
DTYPE_SPELLINGS |= {"fp16": "float16", "half": "float16"}
MODEL_FORMATS = ("awq", "gptq", "compressed-tensors", "fp8", "modelopt", "mxfp4", "gguf")
UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
MAX_THREADS = 4096
DEFAULT_LORA_BYTES, LONGEST_ADAPTER_NAME = 2**30, 200
A_WEEK = 7 * 24 * 3600

check = Checks(OptionError)


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    device: str = "auto"
    """Where to run: auto, or a name that `polyrail devices` lists."""
    dtype: str = "auto"
    """For weights and the KV cache: float32, bfloat16 or float16. auto keeps the checkpoint's."""
    quantization: str | None = None
    """Quantise the weights as they load: int8 or int4."""
    model_format: str = "auto"
    """Refuse a checkpoint that is not in this format, such as awq, gptq, fp8 or gguf."""
    model_impl: Literal["auto", "native", "transformers"] = "auto"
    """native insists on a family of Polyrail's own, and transformers on the general backend."""
    lora: str | Mapping[str, str] | None = None
    """A LoRA adapter in PEFT's format, a hub name or a folder, to merge into the weights. Adapters
    that are given names stay apart, and each request chooses one."""
    lora_memory: int | str | None = None
    """The budget of the named adapters: bytes, 512MiB, 4GB. By default, 1GiB."""
    chat_template: str | None = None
    """A Jinja chat template, or the path of one, to use in place of the checkpoint's."""
    parse_control_tokens: bool = False
    """Let a user's, system's or tool's text spell control tokens, and so forge a turn."""
    max_images: int = 16
    """The most images in a conversation. With 0, the vision tower is not loaded."""
    max_image_pixels: int = 64_000_000
    """The most pixels in an image's file, before the model's own resizing."""
    image_processor_kwargs: Mapping[str, Any] | str | None = None
    """Changes to the settings of transformers' image processor, such as its size."""
    ops: Literal["auto", "reference"] = "auto"
    """Set it to reference to run plain torch in place of the device's kernels."""
    threads: int | None = None
    """CPU threads for each rank. By default, the ranks share the cores that are available."""
    tp: int = 1
    """Tensor parallelism: the number of ranks that every layer is sharded over."""
    pp: int = 1
    """Pipeline parallelism: the number of stages that the layers are divided among."""
    dp: int = 1
    """Data parallelism: the number of replicas, of tp x pp ranks each, that share requests."""
    device_ids: Sequence[int] = ()
    """The cards to use, among the visible ones: one for each rank on this host."""
    rank_timeout: float = 300
    """With several ranks: the seconds that a step may take before the engine stops as hung."""
    max_model_len: int | None = None
    """The most tokens in a prompt and its output. By default, the model's context."""
    kv_cache_dtype: str = "auto"
    """int8 fits nearly twice the tokens, a little less exactly. auto uses the weights' dtype."""
    kv_cache_memory: int | str | None = None
    """The KV cache's budget: bytes, 512MiB, 4GB. By default, a share of the free memory."""
    memory_utilization: float | None = None
    """The share of the device's memory for the weights and the KV cache, which fills the rest."""
    num_blocks: int | None = None
    """The KV cache's size in blocks, in place of a budget in bytes."""
    block_size: int | None = None
    """Tokens in a KV cache block. By default, what suits the device."""
    max_batch_size: int = 256
    """The most sequences that run at once."""
    max_batch_tokens: int | None = None
    """The most tokens in a step, so a longer prompt is chunked. By default, the device chooses."""
    prefix_caching: bool = True
    """Reuse the KV of prompts that start alike."""
    graphs: bool = True
    """Capture steps as graphs and replay them. Off, the same kernels run eagerly."""
    check_kernels: bool = True
    """On an accelerator, check each kernel against its reference when it first meets the card."""
    tune_kernels: bool = True
    """Time each kernel's candidates on first use, and keep the fastest."""
    warm_up: bool = True
    """On an accelerator, compile, tune and capture at start. Off, the first requests are slower."""
    speculate: str | None = None
    """Speculative decoding: ngram drafts from the text so far, and mtp with the MTP head."""
    draft_model: str | None = None
    """Speculative decoding with this smaller model, which needs the same vocabulary."""
    hub: Literal["huggingface", "modelscope"] = "huggingface"
    """The hub to download from, if the model is not a local folder."""
    revision: str | None = None
    """The model's branch, tag or commit on the hub. Any hub name may also be NAME@REVISION."""
    random_weights: bool = False
    """Use random weights, to measure speed. Only the model's config is needed."""

    @classmethod
    def named(cls, options: dict[str, Any]) -> Self:
        """As the constructor, but a misspelt name is an `OptionError`. None means the default."""
        known = [field.name for field in fields(cls)]
        for name in options:
            check.choice("engine option", name, known)
        return cls(**{name: value for name, value in options.items() if value is not None})

    def __post_init__(self) -> None:
        make_numbers_plain(self)
        for name in ("threads", "num_blocks", "block_size", "max_batch_size", "max_batch_tokens"):
            check.integer(name, getattr(self, name), low=1)
        check.number("threads", self.threads, 1, MAX_THREADS)
        check.integer("max_model_len", self.max_model_len, low=2)
        check.choice("ops", self.ops, ("auto", "reference"))
        check.choice("model_impl", self.model_impl, ("auto", "native", "transformers"))
        check.choice("model_format", self.model_format, ("auto", *MODEL_FORMATS))
        if self.quantization in MODEL_FORMATS:  # Other engines name a checkpoint's format this way.
            if self.model_format not in ("auto", self.quantization):
                raise OptionError(
                    f"quantization is {self.quantization}, but model_format is "
                    f"{self.model_format}. Give only one of them."
                )
            object.__setattr__(self, "model_format", self.quantization)
            object.__setattr__(self, "quantization", None)
        check.choice("quantization", self.quantization, ("int8", "int4"))
        self._check_source("draft_model")
        self._check_adapters()
        self._check_images()
        self._check_source("chat_template", "Jinja or the path of a file")
        check.number("memory_utilization", self.memory_utilization, 0.001, 1)
        if self.merged_lora and self.random_weights:
            raise OptionError("Give lora or random_weights, not both.")
        check.choice("speculate", self.speculate, ("ngram", "mtp"))
        if self.speculate and self.draft_model:
            raise OptionError("Give speculate or draft_model, not both.")
        self._check_ranks()
        check.choice("hub", self.hub, ("huggingface", "modelscope"))
        if not isinstance(self.revision, str | None):
            raise OptionError(f"revision must be a string, not {self.revision!r:.60}.")
        switches = "graphs", "check_kernels", "tune_kernels", "warm_up"
        for name in ("prefix_caching", *switches, "random_weights", "parse_control_tokens"):
            check.flag(name, getattr(self, name))
        dtype = str(self.dtype).removeprefix("torch.")
        object.__setattr__(self, "dtype", DTYPE_SPELLINGS.get(dtype, dtype))
        check.choice("dtype", self.dtype, ("auto", *DTYPES))
        kv_dtype = str(self.kv_cache_dtype).removeprefix("torch.")
        if kv_dtype.startswith(("fp8", "float8")):
            raise OptionError(
                f"There is no {kv_dtype} KV cache. Use kv_cache_dtype int8, of the same size."
            )
        check.choice("kv_cache_dtype", kv_dtype, ("auto", "int8"))
        object.__setattr__(self, "kv_cache_dtype", kv_dtype)
        if self.kv_cache_bytes is not None and self.num_blocks is not None:
            raise OptionError("Give kv_cache_memory or num_blocks, not both.")

    def _check_source(self, name: str, wanted: str = "a hub name or a folder") -> None:
        if (source := getattr(self, name)) is None:
            return
        if not source or not isinstance(source, str | os.PathLike):
            raise OptionError(f"{name} must be {wanted}, not {source!r:.60}.")
        object.__setattr__(self, name, os.fspath(source))

    def _check_adapters(self) -> None:
        if isinstance(self.lora, Mapping):
            for name, path in self.lora.items():
                check_adapter_name(name, path)
            paths = {name: os.fspath(path) for name, path in self.lora.items()}
            object.__setattr__(self, "lora", paths)
        else:
            self._check_source("lora")
        _bytes_in("lora_memory", self.lora_memory)

    def _check_images(self) -> None:
        check.integer("max_images", self.max_images, low=0)
        check.integer("max_image_pixels", self.max_image_pixels, low=1)
        if (given := self.image_processor_kwargs) is not None:
            example = '{"max_pixels": 1000000}'
            settings = json_object("image_processor_kwargs", given, example)
            object.__setattr__(self, "image_processor_kwargs", dict(settings))

    def _check_ranks(self) -> None:
        for name in ("tp", "pp", "dp"):
            check.integer(name, getattr(self, name), low=1)
        check.number("rank_timeout", self.rank_timeout, 1, A_WEEK)
        ids = self.device_ids
        listed = isinstance(ids, Sequence) and all(is_integer(one) and one >= 0 for one in ids)
        if not listed or len(set(ids)) < len(ids):
            raise OptionError(
                f"device_ids must be a list of different cards such as [0, 2], not {ids!r:.60}."
            )
        object.__setattr__(self, "device_ids", tuple(map(int, ids)))

    @property
    def ranks(self) -> int:
        return self.tp * self.pp * self.dp

    @property
    def kv_cache_bytes(self) -> int | None:
        return _bytes_in("kv_cache_memory", self.kv_cache_memory)

    @property
    def lora_bytes(self) -> int:
        return _bytes_in("lora_memory", self.lora_memory) or DEFAULT_LORA_BYTES

    @property
    def merged_lora(self) -> str | None:
        return self.lora if isinstance(self.lora, str) else None

    @property
    def named_loras(self) -> Mapping[str, str]:
        return self.lora if isinstance(self.lora, Mapping) else {}


def json_object(name: str, given: object, example: str) -> Mapping[str, Any]:
    """Reads an option that is a mapping in Python, and JSON on the command line."""
    with suppress(ValueError):
        given = json.loads(given) if isinstance(given, str) else given
    if not isinstance(given, Mapping):
        raise OptionError(f"{name} must be JSON such as {example}, not {given!r:.60}.")
    return given


def check_adapter_name(name: object, path: object) -> None:
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= LONGEST_ADAPTER_NAME):
        raise OptionError(
            f"An adapter's name must be 1 to {LONGEST_ADAPTER_NAME} printable characters, "
            f"not {name!r:.60}."
        )
    if not path or not isinstance(path, str | os.PathLike):
        raise OptionError(f"The adapter {name!r} needs a hub name or a folder, not {path!r:.60}.")


def _bytes_in(name: str, given: int | str | None) -> int | None:
    if given is None:
        return None
    if is_integer(given) and int(given) > 0:
        return int(given)
    size = re.fullmatch(r"(\d+\.?\d*) ?([kmgt]i?|)b?", str(given).lower())
    if size is None or float(size[1]) == 0:
        raise OptionError(
            f"{name} must be a number of bytes, or a size such as 512MiB or 4GB, not {given!r}."
        )
    return int(float(size[1]) * UNITS[size[2]])


class EngineKeywords(TypedDict, total=False):
    """The fields of `EngineOptions` as keyword arguments, for editors and type checkers."""

    device: str | None
    dtype: Any
    quantization: str | None
    model_format: str | None
    model_impl: str | None
    lora: str | os.PathLike[str] | Mapping[str, str | os.PathLike[str]] | None
    lora_memory: int | str | None
    chat_template: str | os.PathLike[str] | None
    parse_control_tokens: bool | None
    max_images: int | None
    max_image_pixels: int | None
    image_processor_kwargs: Mapping[str, Any] | str | None
    ops: str | None
    threads: int | None
    tp: int | None
    pp: int | None
    dp: int | None
    device_ids: Sequence[int] | None
    rank_timeout: float | None
    max_model_len: int | None
    kv_cache_dtype: Any
    kv_cache_memory: int | str | None
    memory_utilization: float | None
    num_blocks: int | None
    block_size: int | None
    max_batch_size: int | None
    max_batch_tokens: int | None
    prefix_caching: bool | None
    graphs: bool | None
    check_kernels: bool | None
    tune_kernels: bool | None
    warm_up: bool | None
    speculate: str | None
    draft_model: str | os.PathLike[str] | None
    hub: str | None
    revision: str | None
    random_weights: bool | None
