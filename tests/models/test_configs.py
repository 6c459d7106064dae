"""What each family makes of a config, and of tensors that do not fit it."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from polyrail import Engine, ModelError
from polyrail.models.config import Config
from polyrail.models.families import FAMILIES
from polyrail.models.layers.basic import Attention
from polyrail.models.registry import skeleton
from tests.models.oracles import assert_matches, whole
from tests.support import edit_json, oracle, random_ids

FIXED = [(name, key) for name, family in FAMILIES.items() for key in family.dialect.fixed]
YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 256}
CHUNKS = {"chunk_size": 300, "local_size": 8, "original_max_position_embeddings": 300}


@pytest.fixture
def build(variant):
    def build(name, **changes):
        values = json.loads((variant(name)[0] / "config.json").read_text())
        return skeleton(Config(values | changes))

    return build


@pytest.mark.parametrize(("model_type", "key"), FIXED)
def test_a_fixed_setting_is_refused_by_name(model_type, key):
    implemented = FAMILIES[model_type].dialect.fixed[key]
    other = not implemented if isinstance(implemented, bool) else 4
    with pytest.raises(ModelError, match=f"{key} is {json.dumps(other)}, which Polyrail does not"):
        skeleton(Config({"model_type": model_type, key: other}))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("chatglm2", {"position_encoding_2d": True}, "first-generation ChatGLM-6B"),
        ("chatglm2", {"num_layers": None}, "num_layers must be .* missing"),
        ("codegen", {"auto_map": {"AutoModel": "code"}}, "auto_map marks CodeGen2"),
        ("codegen", {"head_dim": 128}, "head_dim marks CodeGen2"),
        ("gptj", {"rotary_dim": 18}, "rotary_dim must be even, and at most 16"),
        ("qwen2-tied", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("qwen2-window", {"layer_types": ["chunked_attention"] * 2}, "layer_types"),
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok must be at most"),
        ("gemma3-text", {"rope_parameters": YARN}, "rope_parameters must be by full_attention"),
        ("gemma3-text", {"rope_scaling": {"full_attention": YARN}}, "beside full_attention"),
        ("gemma3-text", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "in this family"),
        ("gemma3", {"text_config": {"use_bidirectional_attention": True}}, "use_bidirectional"),
        ("baichuan-7b", {"position_embedding": "learned"}, "ALIBI or ROPE"),
        ("qwen3", {"rope_scaling": YARN | {"rope_theta": 1}}, "rope_theta must be above 1"),
        ("bloom", {"is_causal": False}, "is_causal"),
    ],
)
def test_other_maths_is_refused_by_name(build, name, change, message):
    with pytest.raises(ModelError, match=message):
        build(name, **change)


@pytest.mark.parametrize(
    ("name", "change", "context"),
    [
        ("linear", {}, 4 * 512),
        ("dynamic", {}, 8 * 40),
        ("llama3", {}, 512),
        ("qwen3", {"rope_scaling": YARN}, 4 * 256),
        ("qwen3", {"dual_chunk_attention_config": CHUNKS}, 300),
        ("gemma3", {}, 512),
        ("chatglm2-32k", {}, 32768),
        ("qwen-ntk", {}, 512),
        ("baichuan-13b", {}, 512),
    ],
)
def test_the_context(build, name, change, context):
    assert build(name, **change).context_length == context


@pytest.mark.parametrize(("width", "alibi"), [(4096, False), (5120, True)])
@pytest.mark.parametrize(("tokens", "normed"), [(64000, False), (125696, True), (125700, True)])
def test_baichuans_variant_is_told_from_its_sizes(build, width, alibi, tokens, normed):
    sizes = {"hidden_size": width, "num_attention_heads": width // 128, "vocab_size": tokens}
    model = build("baichuan-7b", norm_head=None, **sizes)
    op = next(layer.op for layer in model.modules() if isinstance(layer, Attention))
    assert (bool(op.alibi_slopes), op.rope is None) == (alibi, alibi)
    assert ("head" in model.names.converted) == normed


def test_chatglm3_32k_multiplies_its_base(build):
    frequencies = build("chatglm3", rope_ratio=50, seq_length=32768).rotary.angles.frequencies
    torch.testing.assert_close(frequencies, 500_000 ** -(torch.arange(8) / 8))


@pytest.mark.parametrize(
    "name", ["gemma", "gemma2", "gemma3-text-older", "glm", "mistral", "mixtral", "qwen3"]
)
def test_absent_entries_take_transformers_defaults(variant, tmp_path, name):
    """The larger Gemma 3s, for one, state little but their sizes."""
    kept = ("model_type", "_size", "_heads", "_layers", "head_dim", "num_local_experts")
    shutil.copytree(variant(name)[0], tmp_path, dirs_exist_ok=True)
    stated = json.loads((tmp_path / "config.json").read_text())
    absent = [key for key in stated if not key.endswith(kept)]
    edit_json(tmp_path / "config.json", without=absent, pad_token_id=None)
    model = oracle(tmp_path, attn_implementation="eager")
    with Engine(tmp_path, num_blocks=8) as engine:
        assert_matches(engine, whole(model), [random_ids(60)], 2)
        assert engine.info.context_length == model.config.max_position_embeddings


def rewritten(folder, to, edit):
    shutil.copyfile(folder / "config.json", to / "config.json")
    save_file(edit(load_file(folder / "model.safetensors")), to / "model.safetensors")
    return to


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("qwen", "h.1.attn.c_attn.bias"),
        ("glm-4-9b-chat", "output_layer.weight"),
        ("glm4", "layers.1.post_mlp_layernorm.weight"),
        ("mixtral", "layers.1.block_sparse_moe.experts.3.w3.weight"),
        ("gemma3", "layers.1.self_attn.k_norm.weight"),
        ("codegen", "lm_head.bias"),
    ],
)
@pytest.mark.parametrize("fault", ["lacks the tensor", "holds a tensor", "has the shape"])
def test_a_tensor_that_does_not_fit_is_named(variant, tmp_path, name, tensor, fault):
    def edit(tensors):
        (key,) = (key for key in tensors if key.endswith(tensor))
        stored = tensors.pop(key)
        more = {key: stored, f"{key}_scale": torch.ones(1)}
        return tensors | {"holds a tensor": more, "has the shape": {key: stored[1:]}}.get(fault, {})

    with pytest.raises(ModelError, match=re.escape(tensor)) as refusal:
        Engine(rewritten(variant(name)[0], tmp_path, edit))
    assert fault in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "before", "after", "extra"),
    [
        ("bloom", "transformer.", "", []),
        ("opt", "model.", "", ["decoder.version"]),
        ("gptj", "", "", ["transformer.h.0.attn.bias", "transformer.h.0.attn.masked_bias"]),
        ("codegen", "", "", ["transformer.h.0.attn.causal_mask"]),
        ("llama", "", "", ["model.layers.0.self_attn.rotary_emb.inv_freq"]),
        ("gemma3", "language_model.model.", "model.language_model.", ["model.vision_tower.x"]),
    ],
)
def test_other_releases_prefixes_and_buffers(variant, tmp_path, name, before, after, extra):
    def edit(tensors):
        assert any(key.startswith(before) for key in tensors)
        renamed = {key.replace(before, after, 1): tensor for key, tensor in tensors.items()}
        return renamed | {key: torch.ones(1) for key in extra}

    folder, expected = variant(name)
    with Engine(rewritten(folder, tmp_path, edit)) as engine:
        assert_matches(engine, expected, [random_ids(20)], 2)
