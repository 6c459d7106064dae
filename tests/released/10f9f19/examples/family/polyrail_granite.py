"""IBM's Granite: Llama with multipliers on the embedding, attention, branches and logits."""

from dataclasses import replace

from torch import Tensor, nn

from polyrail import ops
from polyrail.models.parts import Batch, Block, Config, Decoder, Llama, Scale, hookimpl


class DampedBlock(Block):
    def __init__(self, block: Block, factor: float) -> None:
        super().__init__(block.attention_norm, block.attention, block.mlp_norm, block.mlp)
        self.damp = Scale(factor)

    def forward(
        self, x: Tensor, residual: Tensor | None, batch: Batch, angles: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        x, stream = self.attention_norm(x, residual)
        x, stream = self.mlp_norm(self.damp(self.attention(x, batch, angles)), stream)
        return self.damp(self.mlp(x)), stream


class Granite(Llama):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.embedding_scale = Scale(config.positive("embedding_multiplier", 1))
        self.logit_scale = Scale(1 / config.positive("logits_scaling", 1))

    def make_block(self, config: Config, index: int) -> Block:
        factor = config.positive("residual_multiplier", 1)
        return DampedBlock(super().make_block(config, index), factor)

    def make_attention(self, config: Config, op: ops.Attention) -> nn.Module:
        scale = config.positive("attention_multiplier", 1)
        return super().make_attention(config, replace(op, scale=scale))

    def embed(self, ids: Tensor) -> Tensor:
        return self.embedding_scale.forward(super().embed(ids))

    def logits(self, hidden: Tensor) -> Tensor:
        return self.logit_scale.forward(super().logits(hidden))


@hookimpl
def polyrail_families() -> dict[str, type[Decoder]]:
    return {"granite": Granite}
