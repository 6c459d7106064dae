"""ChatGLM2, ChatGLM3 and glm-4-9b-chat: GLM, as it was published with its own code."""

from polyrail.errors import ModelError
from polyrail.models.config import Config, ConfigSchema
from polyrail.models.families.glm import Glm
from polyrail.models.weight_names import Regrouped, WeightNames

FIRST_GENERATION_KEYS = ("position_encoding_2d", "inner_hidden_size")
CHATGLM2_CONTEXT, CHATGLM2_TRAINED = 32768, 2048


class ChatGlm(Glm):
    dialect = ConfigSchema(
        defaults={"rms_norm_eps": 1e-5, "head_dim": 128},
        spellings={
            "vocab_size": ("padded_vocab_size",),
            "num_hidden_layers": ("num_layers",),
            "intermediate_size": ("ffn_hidden_size",),
            "head_dim": ("kv_channels",),
            "num_key_value_heads": ("multi_query_group_num",),
            "rms_norm_eps": ("layernorm_epsilon",),
            "max_position_embeddings": ("seq_length",),
            "attention_bias": ("add_qkv_bias",),
        },
        fixed={
            "rmsnorm": True,
            "post_layer_norm": True,
            "original_rope": True,
            "add_bias_linear": False,
            "apply_residual_connection_post_layernorm": False,
            "quantization_bit": 0,
            "pre_seq_len": None,
            "rope_scaling": None,
            "vision_config": None,
        },
    )
    names = WeightNames(
        prefixes=("transformer.",),
        layers={
            "embedding": "embedding.word_embeddings",
            "blocks.{}.attention_norm": "encoder.layers.{}.input_layernorm",
            "blocks.{}.attention.qkv": "encoder.layers.{}.self_attention.query_key_value",
            "blocks.{}.attention.out": "encoder.layers.{}.self_attention.dense",
            "blocks.{}.mlp_norm": "encoder.layers.{}.post_attention_layernorm",
            "blocks.{}.mlp.up": "encoder.layers.{}.mlp.dense_h_to_4h",
            "blocks.{}.mlp.down": "encoder.layers.{}.mlp.dense_4h_to_h",
            "norm": "encoder.final_layernorm",
            "head": "output_layer",
        },
        # Fine-tuned ChatGLM2s often hold the output layer a second time.
        ignored=("*.inv_freq", "lm_head.weight"),
    )

    def __init__(self, config: Config) -> None:
        if any(key in config.values for key in FIRST_GENERATION_KEYS):
            raise ModelError(
                f"{config.source}: this is the first-generation ChatGLM-6B, another architecture, "
                "which Polyrail does not run. Use ChatGLM2, ChatGLM3 or GLM-4."
            )
        config = _with_rope(config)
        if not config.flag("multi_query_attention"):
            config = config.changed(num_key_value_heads=None)
            by_head = Regrouped(config.size("num_attention_heads"))
            self.names = self.names.but(converted={"blocks.{}.attention.qkv": by_head})
        super().__init__(config)


def _with_rope(config: Config) -> Config:
    """`rope_ratio` multiplies the base, but in chatglm2-6b-32k it divides the positions.

    No config entry identifies that model, so its ratio does: it is at most the context over the
    trained length, whereas the ratios of ChatGLM3 and GLM-4 are larger.
    """
    ratio, context = config.positive("rope_ratio", 1), config.size("max_position_embeddings")
    if context != CHATGLM2_CONTEXT or not 1 < ratio <= context / CHATGLM2_TRAINED:
        return config.changed(rope_theta=10_000 * ratio)
    trained = int(context / ratio)
    scaling = {"type": "linear", "factor": ratio, "original_max_position_embeddings": trained}
    return config.changed(rope_theta=10_000, rope_scaling=scaling)
