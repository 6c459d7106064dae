"""What the engine and the loader know of every family."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from torch import Tensor, nn

from polyrail.models.batch import Batch
from polyrail.models.config import Config, ConfigSchema
from polyrail.models.layers.basic import Attention, Embedding, Linear
from polyrail.models.layers.blocks import CrossAttention
from polyrail.models.prompt_inputs import PromptInputs
from polyrail.models.weight_names import Stored, WeightNames, several

Annotations = Mapping[str, Sequence[int]]
"""What a tokenizer knows of each token of a prompt beyond its id, such as its speaker."""


class Decoder(nn.Module):
    """`forward(batch)` gives the final hidden state of every token, and `logits` the rest.

    Both hold only layers and views and never read a value, so they can be captured.
    """

    dialect: ClassVar[ConfigSchema] = ConfigSchema()
    names: WeightNames
    blocks: nn.ModuleList
    context_length: int
    extrapolates = False
    """Whether positions are only relative, so that a user may ask for a longer context."""
    banned_tokens: tuple[int, ...] = ()
    """Never generated, whatever the request."""

    def __init__(self, config: Config, width: int, head_bias: bool = False) -> None:
        super().__init__()
        config.require("is_causal", True)
        self.vocab_size = config.size("vocab_size")
        self.embedding: Embedding | None = None
        self.head = Linear(width, [self.vocab_size], head_bias)
        if not config.flag("tie_word_embeddings"):
            self.untie()

    def untie(self) -> None:
        """Gives the embedding a table of its own, where it read the head's."""
        with self.head.weight.device:
            self.embedding = Embedding(*self.head.weight.shape)

    def layout(self, ids: list[int], annotations: Annotations) -> PromptInputs:
        return PromptInputs(ids)

    def embed(self, ids: Tensor) -> Tensor:
        return self.head.lookup(ids) if self.embedding is None else self.embedding.forward(ids)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head.forward(hidden)

    def cached_layers(self) -> list[list[Attention]]:
        """Each block's attention layers. They share one tensor, and differ in the blocks used."""
        return _attention_by_block(self)

    def idle_layers(self) -> list[nn.Module]:
        """Those whose weights a decoding step reads few or none of."""
        return [layer for layer in self.modules() if isinstance(layer, Embedding)]


class EncoderDecoder(Decoder):
    """A prompt is the encoder's source, and may be as long as the context.

    Each side is a module that takes embedded tokens and the batch. The decoder has `blocks`.
    """

    def __init__(
        self,
        config: Config,
        width: int,
        encoder: nn.Module,
        decoder: nn.Module,
        head_bias: bool = False,
    ) -> None:
        super().__init__(config, width, head_bias)
        self.encoder, self.decoder = encoder, decoder
        key = "decoder_start_token_id"
        self._start = [config.token(key)] if key in config.values else []

    @staticmethod
    def on_both_sides(names: Mapping[str, Stored]) -> dict[str, Stored]:
        return {
            f"{side}.{ours}": tuple(f"{side}.{name}" for name in several(stored))
            for side in ("encoder", "decoder")
            for ours, stored in names.items()
        }

    def layout(self, ids: list[int], annotations: Annotations) -> PromptInputs:
        """Where the config names no start token, the request must."""
        return PromptInputs(self._start, source=ids)

    def cached_layers(self) -> list[list[Attention]]:
        return _attention_by_block(self.decoder)

    def idle_layers(self) -> list[nn.Module]:
        crosses = (layer for layer in self.modules() if isinstance(layer, CrossAttention))
        return [*super().idle_layers(), self.encoder, *(cross.kv for cross in crosses)]

    def encode(self, sources: Batch) -> Tensor:
        """Gives the encoder's output, having put its cross-attention KV in the sources' slots."""
        encoded: Tensor = self.encoder(self.embed(sources.ids), sources)
        for cross in self.decoder.modules():
            if isinstance(cross, CrossAttention):
                cross.encode(encoded, sources)
        return encoded

    def forward(self, batch: Batch) -> Tensor:
        hidden: Tensor = self.decoder(self.embed(batch.ids), batch)
        return hidden


def _attention_by_block(stack: nn.Module) -> list[list[Attention]]:
    each = (
        [layer for layer in block.modules() if isinstance(layer, Attention)]
        for block in stack.get_submodule("blocks").children()
    )
    return list(filter(None, each))  # another stage's blocks have none
