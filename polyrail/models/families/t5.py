import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from polyrail import ops
from polyrail.models.batch import Batch
from polyrail.models.config import Config, ConfigSchema
from polyrail.models.decoder import BlockArguments, EncoderDecoder, EncoderDecoderStack
from polyrail.models.layers.basic import HeadBias, Norm, Scale
from polyrail.models.layers.blocks import Block, CrossAttention, Mlp, SelfAttention
from polyrail.models.weight_names import Stored, WeightNames

FEED_FORWARDS = {
    "relu": ops.Activation(kind="relu"),
    "gelu": ops.Activation(kind="gelu"),
    "gated-gelu": ops.Activation(kind="gelu_tanh", gated=True),
    "gated-silu": ops.Activation(kind="silu", gated=True),
    "gated-relu": ops.Activation(kind="relu", gated=True),
}
STACK: dict[str, Stored] = {
    "bias": "block.0.layer.0.SelfAttention.relative_attention_bias",
    "blocks.{}.attention_norm": "block.{}.layer.0.layer_norm",
    "blocks.{}.attention.qkv": tuple(f"block.{{}}.layer.0.SelfAttention.{x}" for x in "qkv"),
    "blocks.{}.attention.out": "block.{}.layer.0.SelfAttention.o",
    "blocks.{}.cross_norm": "block.{}.layer.1.layer_norm",
    "blocks.{}.cross.q": "block.{}.layer.1.EncDecAttention.q",
    "blocks.{}.cross.kv": tuple(f"block.{{}}.layer.1.EncDecAttention.{x}" for x in "kv"),
    "blocks.{}.cross.out": "block.{}.layer.1.EncDecAttention.o",
    "norm": "final_layer_norm",
}


class Stack(EncoderDecoderStack):
    bucket_of: Tensor

    def __init__(self, config: Config, depth: int, decodes: bool, act: ops.Activation) -> None:
        super().__init__()
        width, heads = config.size("d_model"), config.size("num_heads")
        eps = config.number("layer_norm_epsilon", 1e-6)
        buckets = config.size("relative_attention_num_buckets", 32)
        reach = config.size("relative_attention_max_distance", 128)
        if not 4 <= buckets < 2 * reach:
            raise config.complaint("relative_attention_num_buckets", f"from 4 to {2 * reach - 1}")
        attention = ops.Attention(
            heads=heads,
            kv_heads=heads,
            head_dim=config.size("d_kv"),
            scale=1,
            causal=decodes,
            relative_reach=reach,
        )
        self.register_buffer("bucket_of", _buckets(buckets, reach, decodes), persistent=False)
        self.bias = HeadBias(buckets, attention)
        self.blocks = nn.ModuleList(
            Block(
                Norm("rms", width, eps),
                SelfAttention(width, attention, qkv_bias=False, out_bias=False),
                Norm("rms", width, eps),
                Mlp(width, config.size("d_ff"), act, bias=False),
                Norm("rms", width, eps) if decodes else None,
                CrossAttention(width, attention, bias=False) if decodes else None,
            )
            for _ in range(depth)
        )
        self.norm = Norm("rms", width, eps)

    def arguments_for_blocks(self, batch: Batch) -> BlockArguments:
        rows = replace(batch.rows, relative_bias=self.bias(self.bucket_of))
        return [(replace(batch, rows=rows),)] * len(self.blocks)


class T5(EncoderDecoder):
    dialect = ConfigSchema(
        defaults={"tie_word_embeddings": True}, fixed={"is_encoder_decoder": True}
    )
    names = WeightNames(
        layers={"embedding": "shared", "head": "lm_head", **EncoderDecoder.on_both_sides(STACK)},
        embedding_copies=("encoder.embed_tokens.weight", "decoder.embed_tokens.weight"),
        ignored=("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight",),
    )
    extrapolates = True

    def __init__(self, config: Config) -> None:
        act = FEED_FORWARDS.get(str(config.values.get("feed_forward_proj", "relu")))
        if act is None:
            raise config.complaint("feed_forward_proj", f"one of {', '.join(FEED_FORWARDS)}")
        width, depth = config.size("d_model"), config.size("num_layers")
        encoder = Stack(config, depth, False, act)
        decoder = Stack(config, config.size("num_decoder_layers", depth), True, act)
        super().__init__(config, width, encoder, decoder)
        self.context_length = config.size("n_positions", 512)
        # The first T5 scales the input of its tied head. Newer configs have a separate entry.
        scales = config.flag("scale_decoder_outputs", config.flag("tie_word_embeddings"))
        self.scale = Scale(width**-0.5 if scales else 1)
        for side, place in (("encoder", 1), ("decoder", 2)):
            ours, stored = f"{side}.blocks.{{}}.mlp", f"{side}.block.{{}}.layer.{place}"
            dense = f"{stored}.DenseReluDense"
            up = (f"{dense}.wi_0", f"{dense}.wi_1") if act.gated else f"{dense}.wi"
            mlp = {"_norm": f"{stored}.layer_norm", ".up": up, ".down": f"{dense}.wo"}
            self.names = self.names.but(layers={ours + end: name for end, name in mlp.items()})

    def logits(self, hidden: Tensor) -> Tensor:
        return super().logits(self.scale(hidden))


def _buckets(count: int, reach: int, causal: bool) -> Tensor:
    """The bucket of each distance from -reach to reach. Only near keys have one to themselves."""
    ahead = torch.arange(-reach, reach + 1, device="cpu")
    each_way = count if causal else count // 2
    distance, near = (-ahead).clamp(min=0) if causal else ahead.abs(), each_way // 2
    far = near + (torch.log(distance / near) / math.log(reach / near) * (each_way - near)).long()
    bucket = torch.where(distance < near, distance, far.clamp(max=each_way - 1))
    return (bucket if causal else bucket + each_way * (ahead > 0)).int()
