"""What the engine gives back."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from polyrail.core.options import EngineOptions

if TYPE_CHECKING:
    from polyrail.ops.registry import Binding

FinishReason = Literal["stop", "length"]
Task = Literal["generate", "embed", "rerank"]


@dataclass(frozen=True, kw_only=True)
class Output:
    """One continuation of a prompt."""

    text: str
    token_ids: list[int]
    """The generated tokens, with the one that ended them."""
    finish_reason: FinishReason
    token_logprobs: list[float] | None = None
    """From the model's own distribution, before any penalty, temperature or filter."""
    top_logprobs: list[dict[int, float]] | None = None
    """For each generated token, the best token ids at that position, best first."""
    score: float | None = None
    """What a beam was ranked by: its log-probability, under the penalties."""
    stop_string: str | None = None
    """The stop string that ended the output, if one did."""


@dataclass(frozen=True, kw_only=True)
class RequestOutput:
    prompt_token_ids: list[int]
    outputs: list[Output]
    prompt_logprobs: list[float | None] | None = None
    """The first is None: nothing predicts the first token."""
    prompt_top_logprobs: list[dict[int, float] | None] | None = None
    """With `logprobs` as well: for each prompt token, the best token ids at that position."""
    truncated: bool = False
    """Whether the prompt was cut to fit."""


@dataclass(frozen=True, kw_only=True)
class EmbeddingOutput:
    embedding: list[float]
    prompt_token_ids: list[int]
    truncated: bool = False


@dataclass(frozen=True, kw_only=True)
class RerankOutput:
    index: int
    """The document's place among those that were given."""
    score: float
    prompt_token_ids: list[int]
    """The query and the document, as the model read them."""
    truncated: bool = False


@dataclass(frozen=True, kw_only=True)
class Delta:
    """The next piece of a streamed output. An output's pieces join to its unstreamed text."""

    index: int
    """Which of the request's `n` outputs this continues."""
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None = None
    """Set on an output's last piece."""
    token_logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    score: float | None = None
    stop_string: str | None = None


@dataclass(frozen=True, kw_only=True)
class Stats:
    total_blocks: int
    free_blocks: int
    """Cached blocks that no request is using count as free."""
    preemptions: int
    prefix_hit_tokens: int
    drafted_tokens: int
    """Draft tokens that speculation has had the model verify."""
    accepted_tokens: int
    """Draft tokens that the model has accepted."""


@dataclass(frozen=True, kw_only=True)
class EngineInfo:
    """What an engine has loaded, and where."""

    options: EngineOptions
    device: str
    device_description: str
    dtype: str
    quantization: str | None
    """In words, such as `int4` or `awq (4 bits in groups of 128)`."""
    ops: tuple["Binding", ...]
    """For each op: the `provider` that serves it, and the `refusals` of better ones."""
    vocab_size: int
    context_length: int
    block_size: int
    weight_bytes: int
    """The size of the weights that a decoding step reads."""
    kv_bytes_per_token: int
    kv_cache_bytes: int
    """The size of the KV cache's tensors on the first rank, a draft model's included."""
    tasks: tuple[Task, ...] = ("generate",)
    """What the model can do."""
    reads_images: bool = False
    """Whether a conversation may have images."""
