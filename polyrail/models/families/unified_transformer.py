"""PaddleNLP's prefix language models: a context read in both directions, then a reply."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from torch import Tensor, nn

from polyrail import ops
from polyrail.models.batch import Batch
from polyrail.models.config import Config, ConfigSchema
from polyrail.models.decoder import Annotations, BlockState, Decoder
from polyrail.models.layers.basic import Add, Embedding, Linear, Norm
from polyrail.models.layers.blocks import Block, Mlp, PostNormBlock, SelfAttention, plain_attention
from polyrail.models.prompt_inputs import PromptInputs, listed
from polyrail.models.weight_names import Stored, WeightNames

EPS = 1e-5

LINEARS: dict[str, Stored] = {
    "blocks.{}.attention.qkv": tuple(f"encoder.layers.{{}}.self_attn.{x}_proj" for x in "qkv"),
    "blocks.{}.attention.out": "encoder.layers.{}.self_attn.out_proj",
    "blocks.{}.mlp.up": "encoder.layers.{}.linear1",
    "blocks.{}.mlp.down": "encoder.layers.{}.linear2",
    "transform": "lm_head.transform",
}


class UnifiedTransformer(Decoder):
    """PLATO. A prompt's last [CLS] opens the reply, and all that is before it is the context."""

    dialect = ConfigSchema(
        defaults={"tie_word_embeddings": True, "hidden_act": "gelu"}
        | {"unk_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "mask_token_id": 30000},
        fixed={"normalize_before": True},
    )
    names = WeightNames(
        prefixes=("unified_transformer.",),
        layers={
            **LINEARS,
            "embedding": "embeddings.word_embeddings",
            "positions": "embeddings.position_embeddings",
            "types": "embeddings.token_type_embeddings",
            "roles": "embeddings.role_embeddings",
            "blocks.{}.attention_norm": "encoder.layers.{}.norm1",
            "blocks.{}.mlp_norm": "encoder.layers.{}.norm2",
            "norm": "encoder.norm",
            "transform_norm": "lm_head.layer_norm",
            "head": "lm_head",
        },
        parameters={"head.weight": "lm_head.decoder_weight", "head.bias": "lm_head.decoder_bias"},
        transposed=tuple(LINEARS),
    )
    norm: Norm
    pre_norm: ClassVar[bool] = True
    """`norm` follows pre-norm blocks, and precedes post-norm ones."""
    bans: ClassVar[tuple[str, ...]] = ("unk_token_id", "bos_token_id", "mask_token_id")

    def __init__(self, config: Config) -> None:
        width = config.size("hidden_size", 768)
        super().__init__(config, width, head_bias=True)
        heads = config.divisor("num_attention_heads", width, 12)
        attention = replace(plain_attention(width, heads), prefixed=True)
        activation = ops.Activation(kind=config.activation("hidden_act", "gelu"))
        num_positions = config.size("max_position_embeddings", 512)
        has_roles = "role_type_size" in config.values

        self.positions, self.add = Embedding(num_positions, width), Add()
        self.types = Embedding(_pair_or_more(config, "type_vocab_size"), width)
        self.roles = (
            Embedding(_pair_or_more(config, "role_type_size"), width) if has_roles else None
        )
        self.blocks = nn.ModuleList(
            (Block if self.pre_norm else PostNormBlock)(
                Norm("layer", width, EPS),
                SelfAttention(width, attention, qkv_bias=True, out_bias=True),
                Norm("layer", width, EPS),
                Mlp(width, config.size("intermediate_size", 3072), activation, bias=True),
            )
            for _ in range(config.size("num_hidden_layers", 12))
        )
        self.norm = Norm("layer", width, EPS)
        self.transform = Linear(width, [width], bias=True, then=activation)
        self.transform_norm = Norm("layer", width, EPS)

        self._cls, self._sep = (config.token(f"{end}_token_id") for end in ("bos", "eos"))
        banned = {config.token(key) for key in self.bans}
        self.banned_tokens = tuple(sorted(token for token in banned if token < self.vocab_size))
        # PLATO-XL, the one with roles, has no entry that says how it numbers its positions.
        self._style = config.values.get("position_style", "relative" if has_roles else "continuous")
        if self._style not in ("continuous", "restarted", "relative"):
            raise config.complaint("position_style", "continuous, restarted or relative")
        self._reply_positions = (
            config.size("max_response_len", 128) if self._style == "relative" else 0
        )
        self.context_length = num_positions - self._reply_positions
        if self.context_length < 2:
            raise config.complaint("max_position_embeddings", "well above max_response_len")

    def layout(self, ids: list[int], annotations: Annotations) -> PromptInputs:
        context = max((at for at, token in enumerate(ids) if token == self._cls), default=0)
        reply = len(ids) - context
        features = {
            "types": listed([0] * context + [1] * reply),
            "positions": listed(self._positions(context, reply), step=1),
        }
        if self.roles is not None:
            roles = annotations.get("roles") or self._speakers(ids[:context]) + [0] * reply
            features["roles"] = listed(roles)
        return PromptInputs(ids, bidirectional=context, marks=features)

    def _positions(self, context: int, reply: int) -> Sequence[int]:
        if self._style == "continuous":
            return range(context + reply)
        if self._style == "restarted":
            return [*range(context), *range(reply)]
        return [*(self._reply_positions + back for back in reversed(range(context))), *range(reply)]

    def _speakers(self, context: list[int]) -> list[int]:
        """Each [SEP] ends a turn. The latest turn has the role 1, and the one before it 0."""
        turns_left, roles = context.count(self._sep), []
        for token in context:
            roles.append(0 if token == self._cls else turns_left % 2)
            turns_left -= token == self._sep
        return roles

    def input_to_first_block(self, embedded: Tensor, batch: Batch) -> BlockState:
        x = self.add(embedded, self.positions(batch.marks["positions"]))
        x = self.add(x, self.types(batch.marks["types"]))
        if self.roles is not None:
            x = self.add(x, self.roles(batch.marks["roles"]))
        return (x if self.pre_norm else self.norm.of(x)), None

    def output_from_last_block(self, x: Tensor, residual: Tensor | None) -> Tensor:
        x = self.norm.of(x, residual) if self.pre_norm else x
        return self.transform_norm.of(self.transform(x))


class Unimo(UnifiedTransformer):
    dialect = UnifiedTransformer.dialect | ConfigSchema(
        defaults={"hidden_act": "relu", "position_style": "restarted", "type_vocab_size": 4}
        | {"max_position_embeddings": 513, "unk_token_id": 17963, "pad_token_id": 0},
        fixed={"normalize_before": False},
    )
    names = UnifiedTransformer.names.but(prefixes=("unimo.",), layers={"norm": "encoder_norm"})
    pre_norm = False
    bans = ("unk_token_id", "pad_token_id", "bos_token_id")


def _pair_or_more(config: Config, key: str) -> int:
    if (entries := config.size(key, 2)) < 2:
        raise config.complaint(key, "at least 2")
    return entries
