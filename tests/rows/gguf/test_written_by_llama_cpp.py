"""GGUF files from llama.cpp's own converter and quantiser. The first run builds llama.cpp."""

from pathlib import Path

import gguf
import pytest
import torch
from peers.conversions import gguf_file, run_converter
from peers.home import Home
from transformers import AutoModelForCausalLM, AutoTokenizer

from polyrail import Engine, SamplingParams
from polyrail.models.config import Config
from polyrail.models.gguf.header import read_header
from polyrail.models.gguf.tokenizer import write_tokenizer
from polyrail.text.tokenizer import Tokenizer
from tests.support import log_probs, oracle, random_ids
from tests.tiny import write_tiny

HOME = Home(Path("build/peers"))
SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "1.7B"))
SCORED = SamplingParams(max_tokens=1, prompt_logprobs=True)
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3 |= {"original_max_position_embeddings": 32, "rope_theta": 500.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
GEMMA = {"query_pre_attn_scalar": 32}
# GGUF cannot record other values of these settings, and Gemma 3's converter drops unused tokens.
TINY = {
    "llama": ("llama", {}),
    "llama3": ("llama", {"rope_parameters": LLAMA_3}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mixtral": ("mixtral", {"sliding_window": None}),
    "qwen2": ("qwen2", {}),
    "yarn": ("qwen2", {"rope_parameters": YARN | {"rope_theta": 1e4}}),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": True}),
    "gemma": ("gemma", {}),
    "gemma2": ("gemma2", GEMMA),
    "gemma3": (
        "gemma3_text",
        GEMMA | {"num_hidden_layers": 6, "layer_types": None, "vocab_size": 259},
    ),
    "phi3": ("phi3", {}),
}


def scores(model, ids):
    return log_probs(model, ids[:-1])[range(len(ids) - 1), ids[1:]].tolist()


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root = tmp_path_factory.mktemp("tiny")
    folders = [write_tiny(root / name, family, **config) for name, (family, config) in TINY.items()]
    script, tree = (
        Path(__file__).with_name("convert_tiny.py"),
        HOME.llama_source / "vendor/llama.cpp",
    )
    run_converter(HOME, root, script, tree, *folders)
    return root


@pytest.mark.parametrize("name", TINY)
def test_each_family_is_its_original(converted, name):
    theirs = oracle(converted / name, attn_implementation="eager")
    with Engine(converted / f"{name}.gguf") as engine:
        for ids in (random_ids(30), random_ids(70)):
            found = engine.generate([ids], SCORED)[0].prompt_logprobs[1:]
            assert found == pytest.approx(scores(theirs, ids), abs=1e-3)


@pytest.mark.parametrize("name", ["llama-spm", "llama-bpe", "qwen2", "phi-3", "gpt-2"])
def test_a_published_vocabulary_gives_its_originals_ids(tmp_path, name):
    """Beside each vocabulary, llama.cpp keeps texts and the ids that transformers gave them."""
    path = HOME.llama_source / f"vendor/llama.cpp/models/ggml-vocab-{name}.gguf"
    write_tokenizer(Config(read_header(path)[0], name), tmp_path)
    tokenizer = Tokenizer.load(tmp_path)
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [
        list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()
    ]
    is_sentencepiece = name in ("llama-spm", "phi-3")
    for text, ids in zip(texts, expected, strict=True):
        # Those ids are transformers 4's, which added its space even to a text that had one.
        given = f" {text}" if is_sentencepiece and text.startswith(" ") else text
        assert tokenizer.encode_plain(given) == ids, text


@pytest.mark.parametrize(
    ("model", "kind"),
    [(SMALL, kind) for kind in ("F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1")]
    + [(LARGE, kind) for kind in ("Q4_K_M", "Q5_K_M", "Q6_K")],
)
def test_a_real_file_gives_its_expanded_weights_scores(model, kind):
    path = gguf_file(HOME, model, kind)
    chat = [{"role": "user", "content": "Why is the sky blue?  Réponds en 3 mots, 请 🙂\n\t12345"}]
    with Engine(path, dtype="float32") as engine:
        (result,) = engine.chat(chat, SCORED)
    ids = AutoTokenizer.from_pretrained(model).apply_chat_template(chat, add_generation_prompt=True)
    assert result.prompt_token_ids == ids["input_ids"]

    theirs = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, theirs.config.num_hidden_layers)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for name, parameter in theirs.named_parameters():
        tensor = stored[names.get_name(name, try_suffixes=[".weight"])]
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if "q_proj" in name or "k_proj" in name:  # llama.cpp interleaves each head's halves.
            values = values.unflatten(0, (-1, theirs.config.head_dim // 2, 2)).transpose(1, 2)
        parameter.data = values.reshape(parameter.shape)
    expected = scores(theirs, result.prompt_token_ids)
    print(kind, max(abs(a - b) for a, b in zip(result.prompt_logprobs[1:], expected, strict=True)))
    assert result.prompt_logprobs[1:] == pytest.approx(expected, abs=1e-3)
