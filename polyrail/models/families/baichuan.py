"""Baichuan and Baichuan2, which were published with their own code.

Their configs do not name the variant, so it is told from the sizes. A model of other sizes can
say `"position_embedding": "ALIBI"` or `"ROPE"`, and `"norm_head": true` or `false`.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from polyrail import ops
from polyrail.models.config import Config, ConfigSchema
from polyrail.models.families.llama import Llama
from polyrail.models.layers.blocks import alibi_slopes

WIDTH_OF_13B = 5120
VOCABULARY_OF_BAICHUAN2 = 125696
ROWS_AT_ONCE = 4096


class Baichuan(Llama):
    dialect = ConfigSchema(
        defaults={"max_position_embeddings": 4096},
        spellings={"max_position_embeddings": ("max_position_embeddings", "model_max_length")},
        fixed={"rope_scaling": None},
    )
    names = Llama.names.but(layers={"blocks.{}.attention.qkv": "layers.{}.self_attn.W_pack"})

    def __init__(self, config: Config) -> None:
        usual = "ALIBI" if config.size("hidden_size") == WIDTH_OF_13B else "ROPE"
        positions = str(config.values.get("position_embedding", usual)).upper()
        if positions not in ("ALIBI", "ROPE"):
            raise config.complaint("position_embedding", "ALIBI or ROPE")
        self.extrapolates = positions == "ALIBI"
        # A fine-tuned model may have added tokens.
        if config.flag("norm_head", config.size("vocab_size") >= VOCABULARY_OF_BAICHUAN2):
            config.require("tie_word_embeddings", False)
            self.names = self.names.but(converted={"head": unit_rows})
        super().__init__(config)

    def make_attention(self, config: Config, op: ops.Attention) -> nn.Module:
        if self.extrapolates:
            op = replace(op, rope=None, alibi_slopes=alibi_slopes(op.heads))
        return super().make_attention(config, op)


def unit_rows(weight: Tensor) -> Tensor:
    """Normalises the rows a few at a time, since a whole head in float32 would take gigabytes."""
    lengths = torch.cat([rows.float().norm(dim=1) for rows in weight.split(ROWS_AT_ONCE)])
    return torch.div(weight, lengths.clamp(min=1e-12)[:, None], out=torch.empty_like(weight))
