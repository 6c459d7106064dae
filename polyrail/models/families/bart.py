from dataclasses import replace

from torch import Tensor, nn

from polyrail import ops
from polyrail.models.batch import Batch
from polyrail.models.config import Config, ConfigSchema
from polyrail.models.decoder import BlockState, EncoderDecoder, EncoderDecoderStack
from polyrail.models.layers.basic import Embedding, Norm, Scale
from polyrail.models.layers.blocks import (
    Block,
    CrossAttention,
    Mlp,
    PostNormBlock,
    SelfAttention,
    plain_attention,
)
from polyrail.models.weight_names import Stored, WeightNames

EPS = 1e-5

STACK: dict[str, Stored] = {
    "positions": "embed_positions",
    "embedding_norm": "layernorm_embedding",
    "blocks.{}.attention_norm": "layers.{}.self_attn_layer_norm",
    "blocks.{}.attention.qkv": tuple(f"layers.{{}}.self_attn.{x}_proj" for x in "qkv"),
    "blocks.{}.attention.out": "layers.{}.self_attn.out_proj",
    "blocks.{}.cross_norm": "layers.{}.encoder_attn_layer_norm",
    "blocks.{}.cross.q": "layers.{}.encoder_attn.q_proj",
    "blocks.{}.cross.kv": tuple(f"layers.{{}}.encoder_attn.{x}_proj" for x in "kv"),
    "blocks.{}.cross.out": "layers.{}.encoder_attn.out_proj",
    "blocks.{}.mlp_norm": "layers.{}.final_layer_norm",
    "blocks.{}.mlp.up": "layers.{}.fc1",
    "blocks.{}.mlp.down": "layers.{}.fc2",
    "norm": "layer_norm",
}


class Stack(EncoderDecoderStack):
    def __init__(self, config: Config, side: str, pre_norm: bool) -> None:
        super().__init__()
        width, decodes = config.size("d_model"), side == "decoder"
        heads = config.divisor(f"{side}_attention_heads", width)
        attention = replace(plain_attention(width, heads), causal=decodes)
        activation = ops.Activation(kind=config.activation("activation_function", "gelu"))

        self.scale = Scale(width**0.5 if config.flag("scale_embedding") else 1)
        self.positions = Embedding(config.size("max_position_embeddings"), width, offset=2)
        self.embedding_norm = Norm("layer", width, EPS)
        self.blocks = nn.ModuleList(
            (Block if pre_norm else PostNormBlock)(
                Norm("layer", width, EPS),
                SelfAttention(width, attention, qkv_bias=True, out_bias=True),
                Norm("layer", width, EPS),
                Mlp(width, config.size(f"{side}_ffn_dim"), activation, bias=True),
                Norm("layer", width, EPS) if decodes else None,
                CrossAttention(width, attention, bias=True) if decodes else None,
            )
            for _ in range(config.size(f"{side}_layers"))
        )
        self.norm = Norm("layer", width, EPS) if pre_norm else None

    def input_to_first_block(self, embedded: Tensor, batch: Batch) -> BlockState:
        return self.embedding_norm.of(self.scale(embedded), self.positions(batch.positions)), None


class Bart(EncoderDecoder):
    dialect = ConfigSchema(
        defaults={
            "tie_word_embeddings": True,
            "max_position_embeddings": 1024,
            "decoder_start_token_id": 2,
        },
        fixed={"is_encoder_decoder": True, "static_position_embeddings": False},
    )
    names = WeightNames(
        prefixes=("model.",),
        layers={"embedding": "shared", "head": "lm_head", **EncoderDecoder.on_both_sides(STACK)},
        parameters={"head.bias": "final_logits_bias"},
        embedding_copies=("encoder.embed_tokens.weight", "decoder.embed_tokens.weight"),
        zero_if_absent=("final_logits_bias",),
        ignored=("*.version", "*._float_tensor"),
    )
    pre_norm = False

    def __init__(self, config: Config) -> None:
        encoder, decoder = (Stack(config, side, self.pre_norm) for side in ("encoder", "decoder"))
        super().__init__(config, config.size("d_model"), encoder, decoder, head_bias=True)
        self.context_length = config.size("max_position_embeddings")


class MBart(Bart):
    dialect = Bart.dialect | ConfigSchema(defaults={"decoder_start_token_id": None})
    pre_norm = True
