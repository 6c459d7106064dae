"""The base classes of every family, and the loop over a model's blocks."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from polyrail.errors import ModelError
from polyrail.models.batch import Batch
from polyrail.models.config import Config, ConfigSchema
from polyrail.models.layers.basic import (
    Add,
    Attention,
    Concat,
    Embedding,
    Linear,
    Norm,
    QuantizedEmbedding,
)
from polyrail.models.layers.blocks import CrossAttention
from polyrail.models.layers.recurrent import RecurrentLayer
from polyrail.models.prompt_inputs import PromptInputs
from polyrail.models.vision_tower import VisionTower
from polyrail.models.weight_names import Stored, WeightNames, as_tuple

TASK_HEADS = re.compile("Classification|QuestionAnswering|MultipleChoice|Reward")

Annotations = Mapping[str, Sequence[int]]
"""What a tokenizer knows of each token of a prompt beyond its id, such as its speaker."""
BlockState = tuple[Tensor, Tensor | None]
"""What a block takes and returns: `x`, and a residual that the next norm will add to it."""
BlockArguments = Sequence[tuple[Any, ...]]
"""For each block, the arguments that follow `x` and `residual`. The first is the batch."""


class BlockStack(nn.Module):
    """A list of blocks and the loop that runs them.

    A family overrides the three methods that say what comes before the blocks, what each block is
    given and what comes after them. A forward pass is captured and replayed, so these methods may
    only call layers and take views of tensors, and must never read a tensor's values.
    """

    # The names here are long so that they do not collide with those of a plugin's subclass.
    blocks: nn.ModuleList
    norm: Norm | None
    recomputes_blocks_in_backward = False
    """Whether training uses activation checkpointing, which saves only each block's inputs."""

    def input_to_first_block(self, embedded: Tensor, batch: Batch) -> BlockState:
        """Applies what lies between the token embedding and the blocks, such as positions."""
        return embedded, None

    def arguments_for_blocks(self, batch: Batch) -> BlockArguments:
        """Computes what the blocks share, such as RoPE's angles. Every pipeline stage calls it."""
        return [(batch,)] * len(self.blocks)

    def output_from_last_block(self, x: Tensor, residual: Tensor | None) -> Tensor:
        """Returns the final hidden states. A post-norm model has no final norm and no residual."""
        return x if self.norm is None else self.norm.of(x, residual)

    def forward_block_range(
        self, indices: range, state: BlockState, arguments: BlockArguments
    ) -> BlockState:
        blocks = list(self.blocks)
        for index in indices:
            if self.recomputes_blocks_in_backward:
                state = checkpoint(blocks[index], *state, *arguments[index], use_reentrant=False)
            else:
                state = blocks[index](*state, *arguments[index])
        return state


class Decoder(BlockStack):
    """A language model. `forward` returns each token's final hidden state, which `logits` takes."""

    dialect: ClassVar[ConfigSchema] = ConfigSchema()
    names: WeightNames
    context_length: int
    extrapolates = False
    """Whether positions are only relative, so that a user may ask for a longer context."""
    banned_tokens: tuple[int, ...] = ()
    """Tokens that are never generated, whatever the request."""
    pipeline_block_range: range | None = None
    """The blocks of this pipeline stage, or None for a whole model. The other blocks are None."""
    pipeline_output_add: Add
    pipeline_output_concat: Concat
    """Only a pipeline stage that has a successor has these two layers."""
    unfused_blocks: tuple[int, ...] = ()
    """The blocks whose query, key and value projections the loader has taken apart."""
    carried_width = 0
    """The width of `carried_inputs`, if the family has any."""
    first_stage_layers: tuple[str, ...] = ()
    """The layers that only `carried_inputs` uses, and that later pipeline stages drop."""

    def __init__(self, config: Config, width: int, head_bias: bool = False) -> None:
        super().__init__()
        config.require("is_causal", True)
        self.vocab_size = config.size("vocab_size")
        self.has_task_head = bool(TASK_HEADS.search(str(config.values.get("architectures"))))
        """Whether it was saved as a classifier, whose head would be wrong to pass over."""
        self.embedding: Embedding | QuantizedEmbedding | None = None
        """None if the embedding is tied to the head, or is on an earlier pipeline stage."""
        self.head = Linear(width, [self.vocab_size], head_bias)
        self.tower: VisionTower | None = None
        """Only an engine's model has it, and only on the pipeline stages that need it."""
        if not config.flag("tie_word_embeddings"):
            self.untie()

    def untie(self) -> None:
        """Gives the embedding a table of its own, instead of sharing the head's weight."""
        with self.head.weight.device:
            self.embedding = Embedding(*self.head.weight.shape)

    def resize_vocabulary(self, size: int) -> None:
        self.vocab_size, head = size, self.head
        with head.weight.device:
            self.head = Linear(head.op.in_features, [size], head.bias is not None)
        if self.embedding is not None:
            self.untie()

    def layout(self, ids: list[int], annotations: Annotations) -> PromptInputs:
        """Turns a prompt into the model's inputs, with any token features that the family needs."""
        return PromptInputs(ids)

    def embed(self, ids: Tensor) -> Tensor:
        return self.head.lookup(ids) if self.embedding is None else self.embedding.forward(ids)

    def carried_inputs(self, embedded: Tensor, batch: Batch) -> Tensor:
        """What all blocks need from the embedding, which only the first pipeline stage has."""
        raise NotImplementedError

    def make_mtp_head(self) -> "Decoder | None":
        """The multi-token prediction head that the checkpoint holds besides the model, if any."""
        return None

    def forward(self, batch: Batch) -> Tensor:
        """On a pipeline stage other than the last, returns the next stage's `batch.handed`."""
        indices = self.pipeline_block_range or range(len(self.blocks))
        if indices.start == 0:
            embedded = self.embed(batch.ids)
            if batch.images:
                embedded = embedded.index_copy(0, batch.images.rows, batch.images.features[0])
            state = self.input_to_first_block(embedded, batch)
            if self.carried_width:
                batch = replace(batch, carried=self.carried_inputs(embedded, batch))
        else:
            handed = batch.handed
            assert handed is not None
            if self.carried_width:
                batch = replace(batch, carried=handed[:, -self.carried_width :])
                handed = handed[:, : -self.carried_width]
            state = handed, None
        x, residual = self._forward_with_deepstack(indices, state, batch)
        if indices.stop == len(self.blocks):
            return self.output_from_last_block(x, residual)
        # The next block's norm would add the two, so only their sum has to be sent.
        x = x if residual is None else self.pipeline_output_add.forward(x, residual)
        return x if batch.carried is None else self.pipeline_output_concat.forward(x, batch.carried)

    def _forward_with_deepstack(
        self, indices: range, state: BlockState, batch: Batch
    ) -> BlockState:
        arguments, images = self.arguments_for_blocks(batch), batch.images
        if images is None:
            return self.forward_block_range(indices, state, arguments)
        for index in indices:
            x, residual = self.forward_block_range(range(index, index + 1), state, arguments)
            if index + 1 < len(images.features):
                x = x.index_add(0, images.rows, images.features[index + 1])
            state = x, residual
        return state

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head.forward(hidden)

    def cached_layers(self) -> list[list[Attention]]:
        """The layers that have a KV cache, as one list for each of this stage's blocks."""
        by_block = (
            [layer for layer in block.modules() if isinstance(layer, Attention)]
            for block in self.blocks.children()
        )
        return [layers for layers in by_block if layers]

    def recurrent_layers(self) -> list[RecurrentLayer[Any]]:
        """This stage's layers that keep a state for each sequence."""
        return [layer for layer in self.blocks.modules() if isinstance(layer, RecurrentLayer)]

    def idle_layers(self) -> list[nn.Module]:
        """The layers of which a decode step reads few weights or none, such as embedding tables."""
        tables = [
            layer for layer in self.modules() if isinstance(layer, Embedding | QuantizedEmbedding)
        ]
        return [*tables] if self.tower is None else [*tables, self.tower]


class Encoder(Decoder):
    """A model that reads a whole text at once and predicts no token. It has no KV cache.

    Its `head` only holds the embedding table.
    """

    classifier: nn.Module | None
    """A cross-encoder's head, which turns the first token's hidden state into a score."""

    def __init__(self, config: Config, width: int) -> None:
        super().__init__(config.changed(tie_word_embeddings=True, is_causal=True), width)
        self.head.quantizable = False  # Rounding a table that is only looked up would save no time.

    @staticmethod
    def is_cross_encoder(config: Config) -> bool:
        if "ForSequenceClassification" not in str(config.values.get("architectures")):
            return False
        if (count := len(config.section("id2label").values) or config.size("num_labels", 2)) > 1:
            raise ModelError(
                f"{config.source} describes a classifier with {count} labels. Polyrail runs only "
                "rerankers, which give one score."
            )
        return True

    def cached_layers(self) -> list[list[Attention]]:
        return []


class EncoderDecoderStack(BlockStack):
    """The encoder or the decoder of an encoder-decoder, without the embedding that they share."""

    def forward(self, embedded: Tensor, batch: Batch) -> Tensor:
        state = self.input_to_first_block(embedded, batch)
        arguments = self.arguments_for_blocks(batch)
        state = self.forward_block_range(range(len(self.blocks)), state, arguments)
        return self.output_from_last_block(*state)


class EncoderDecoder(Decoder):
    """A model whose prompt is the encoder's source, which may be as long as the context.

    `forward` runs the decoder's blocks, and those are what a pipeline divides among its stages.
    """

    def __init__(
        self,
        config: Config,
        width: int,
        encoder: EncoderDecoderStack,
        decoder: EncoderDecoderStack,
        head_bias: bool = False,
    ) -> None:
        super().__init__(config, width, head_bias)
        self.encoder: EncoderDecoderStack | None = encoder
        """Only the first pipeline stage has it."""
        self.decoder = decoder
        key = "decoder_start_token_id"
        self._start = [config.token(key)] if key in config.values else []

    @staticmethod
    def on_both_sides(names: Mapping[str, Stored]) -> dict[str, Stored]:
        """Repeats one stack's weight names under `encoder.` and under `decoder.`."""
        return {
            f"{side}.{ours}": tuple(f"{side}.{name}" for name in as_tuple(stored))
            for side in ("encoder", "decoder")
            for ours, stored in names.items()
        }

    @property
    def blocks(self) -> nn.ModuleList:  # type: ignore[override]
        return self.decoder.blocks

    def input_to_first_block(self, embedded: Tensor, batch: Batch) -> BlockState:
        return self.decoder.input_to_first_block(embedded, batch)

    def arguments_for_blocks(self, batch: Batch) -> BlockArguments:
        return self.decoder.arguments_for_blocks(batch)

    def output_from_last_block(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return self.decoder.output_from_last_block(x, residual)

    def layout(self, ids: list[int], annotations: Annotations) -> PromptInputs:
        """If the config names no start token for the decoder, the request has to give one."""
        return PromptInputs(self._start, source=ids)

    def idle_layers(self) -> list[nn.Module]:
        encoder = [] if self.encoder is None else [self.encoder]
        return [*super().idle_layers(), *encoder, *(cross.kv for cross in self._cross_attentions())]

    def encode(self, sources: Batch) -> Tensor:
        """Returns the encoder's output, and writes this stage's cross-attention KV to the cache.

        A later pipeline stage has no encoder, and is given its output in `sources.handed`.
        """
        encoded = sources.handed
        if self.encoder is not None:
            encoded = self.encoder(self.embed(sources.ids), sources)
        assert encoded is not None
        for cross in self._cross_attentions():
            cross.encode(encoded, sources)
        return encoded

    def _cross_attentions(self) -> list[CrossAttention]:
        return [layer for layer in self.blocks.modules() if isinstance(layer, CrossAttention)]
