"""BERT, RoBERTa and XLM-RoBERTa, as embedders and as cross-encoders."""

from dataclasses import replace
from itertools import accumulate

from torch import Tensor, nn

from polyrail import ops
from polyrail.models.batch import Batch
from polyrail.models.config import Config, ConfigSchema
from polyrail.models.decoder import Annotations, BlockState, Encoder
from polyrail.models.layers.basic import Add, Embedding, GateLinear, Norm, Scale
from polyrail.models.layers.blocks import Mlp, PostNormBlock, SelfAttention, plain_attention
from polyrail.models.prompt_inputs import PromptInputs, listed
from polyrail.models.weight_names import WeightNames

LAYER = "encoder.layer.{}"


class Classifier(nn.Module):
    """Turns the first token's hidden state into a score."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.dense = GateLinear(width, [width], bias=True)
        self.tanh = Scale(soft_cap=1)  # A soft cap of 1 is tanh.
        self.out = GateLinear(width, [1], bias=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.out.forward(self.tanh(self.dense(x)))


class Bert(Encoder):
    dialect = ConfigSchema(
        defaults={"max_position_embeddings": 512, "type_vocab_size": 2},
        fixed={"position_embedding_type": "absolute", "add_cross_attention": False},
    )
    names = WeightNames(
        prefixes=("bert.",),
        layers={
            "embedding": "embeddings.word_embeddings",
            "head": "lm_head",
            "positions": "embeddings.position_embeddings",
            "token_types": "embeddings.token_type_embeddings",
            "embedding_norm": "embeddings.LayerNorm",
            "blocks.{}.attention.qkv": tuple(
                f"{LAYER}.attention.self.{name}" for name in ("query", "key", "value")
            ),
            "blocks.{}.attention.out": f"{LAYER}.attention.output.dense",
            "blocks.{}.attention_norm": f"{LAYER}.attention.output.LayerNorm",
            "blocks.{}.mlp.up": f"{LAYER}.intermediate.dense",
            "blocks.{}.mlp.down": f"{LAYER}.output.dense",
            "blocks.{}.mlp_norm": f"{LAYER}.output.LayerNorm",
            "classifier.dense": "pooler.dense",
            "classifier.out": "classifier",
        },
        # The first checkpoints kept TensorFlow's names for a norm's parameters.
        if_stored={
            "embeddings.LayerNorm.gamma": {
                "parameters": {
                    f"{ours}.{kind}": f"{stored}.LayerNorm.{old_kind}"
                    for kind, old_kind in (("weight", "gamma"), ("bias", "beta"))
                    for ours, stored in (
                        ("embedding_norm", "embeddings"),
                        ("blocks.{}.attention_norm", f"{LAYER}.attention.output"),
                        ("blocks.{}.mlp_norm", f"{LAYER}.output"),
                    )
                }
            }
        },
        ignored=("embeddings.*_ids", "pooler.*", "cls.*", "lm_head.*"),
    )

    def __init__(self, config: Config) -> None:
        width, eps = config.size("hidden_size"), config.number("layer_norm_eps", 1e-12)
        super().__init__(config, width)
        heads = config.divisor("num_attention_heads", width)
        attention = replace(plain_attention(width, heads), causal=False)
        activation = ops.Activation(kind=config.activation("hidden_act", "gelu"))
        self.context_length = config.size("max_position_embeddings")
        self.num_token_types = config.size("type_vocab_size")

        self.positions = Embedding(self.context_length, width)
        self.token_types, self.add = Embedding(self.num_token_types, width), Add()
        self.embedding_norm, self.norm = Norm("layer", width, eps), None
        self.blocks = nn.ModuleList(
            PostNormBlock(
                Norm("layer", width, eps),
                SelfAttention(width, attention, qkv_bias=True, out_bias=True),
                Norm("layer", width, eps),
                Mlp(width, config.size("intermediate_size"), activation, bias=True),
            )
            for _ in range(config.size("num_hidden_layers"))
        )
        self.classifier = Classifier(width) if self.is_cross_encoder(config) else None

    def layout(self, ids: list[int], annotations: Annotations) -> PromptInputs:
        types = annotations.get("token_types") if self.num_token_types > 1 else None
        return PromptInputs(ids, marks={"token_type": listed(types or [0])})

    def input_to_first_block(self, embedded: Tensor, batch: Batch) -> BlockState:
        typed = self.add(embedded, self.token_types(batch.marks["token_type"]))
        positions = batch.marks.get("position", batch.positions)
        return self.embedding_norm.of(typed, self.positions(positions)), None


class Roberta(Bert):
    """Its positions start after the padding token's id, and that token does not advance them."""

    dialect = Bert.dialect | ConfigSchema(defaults={"pad_token_id": 1})
    names = Bert.names.but(
        prefixes=("roberta.",),
        layers={"classifier.dense": "classifier.dense", "classifier.out": "classifier.out_proj"},
    )

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.pad = config.token("pad_token_id")
        self.context_length -= self.pad + 1

    def layout(self, ids: list[int], annotations: Annotations) -> PromptInputs:
        inputs, pad = super().layout(ids, annotations), self.pad
        counts = zip(ids, accumulate(token != pad for token in ids), strict=True)
        positions = [pad if token == pad else pad + count for token, count in counts]
        return replace(inputs, marks={**inputs.marks, "position": listed(positions)})
