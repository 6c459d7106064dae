"""GGUF files against transformers, on the weights as the gguf package expands them."""

import random
import struct
import tracemalloc
from contextlib import suppress

import pytest

from polyrail import Engine, ModelError, OptionError, SamplingParams
from polyrail.models.loading.loader import ModelSource
from tests.models.gguf.files import write_gguf
from tests.models.quantized.checkpoints import assert_runs_as_its_twin
from tests.models.test_adapters import write_adapter
from tests.support import random_ids

Q4_K_M = {"attn_v|ffn_down|^output": "Q6_K", "": "Q4_K"}
SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
HELLO = [{"role": "user", "content": "Hello, 鲸鱼"}]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("gguf"), {"": "Q8_0"}, **SMALL)


@pytest.mark.parametrize(
    "kind", ["F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K"]
)
def test_each_type_keeps_its_values_and_is_never_expanded(tmp_path, kind):
    layers = assert_runs_as_its_twin(*write_gguf(tmp_path, {"": kind}, num_hidden_layers=1))
    assert len(layers) == (0 if "F" in kind else 6)


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_split_model_of_mixed_types(tmp_path, caplog, is_tied):
    first, twin = write_gguf(tmp_path, Q4_K_M, split_max_tensors=8, tie_word_embeddings=is_tied)
    last = max(tmp_path.glob("*.gguf"))
    layers = assert_runs_as_its_twin(last, twin, ["auto"])
    assert layers["blocks.1.attention.v"].quantization.encoding == "q6_k"
    assert "expanded" not in caplog.text
    with Engine(tmp_path) as engine:
        assert engine.info.quantization == "gguf (Q4_K, Q6_K)"
    last.unlink()
    with pytest.raises(ModelError, match=f"{last.name} is missing"):
        Engine(first)
    with pytest.raises(ModelError, match="one part of a split model"):
        Engine(first.rename(tmp_path / "renamed.gguf"))


def test_an_answer_has_the_same_bits_alone_and_under_load(tmp_path):
    types = {"attn_q": "Q5_0", "attn_k": "Q4_1", "attn_output": "Q5_K"} | Q4_K_M
    prompts = [random_ids(length, length) for length in (1, 9, 40, 23, 5, 6, 7, 8)]
    params = SamplingParams(max_tokens=4, ignore_eos=True, temperature=0, logprobs=1)
    file = write_gguf(tmp_path, types)[0]
    for dtype in ("bfloat16", "float32"):
        with Engine(file, dtype=dtype, prefix_caching=False, max_batch_tokens=29) as engine:
            assert engine.generate(prompts, params) == [
                engine.generate(one, params)[0] for one in prompts
            ]


def test_its_tokenizer_and_template_give_the_originals_ids(small):
    with Engine(small[0]) as ours, Engine(small[1]) as original:
        ids = ours.tokenizer.encode_chat(HELLO).ids
        assert ids == original.tokenizer.encode_chat(HELLO).ids
        assert ours.tokenizer.decode(ids) == original.tokenizer.decode(ids)
        assert ours.tokenizer.stop_token_ids == original.tokenizer.stop_token_ids


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_named_adapter_reaches_projections_that_were_taken_apart(tmp_path):
    file, twin = write_gguf(tmp_path, Q4_K_M)
    write_adapter(twin, adapter := tmp_path / "lora", target_modules=["q_proj", "v_proj"])
    params, scores = SamplingParams(max_tokens=1, prompt_logprobs=True, lora="a"), []
    for model in (file, twin):
        with Engine(model, lora={"a": adapter}, dtype="float32") as engine:
            scores.append(engine.generate(random_ids(9), params)[0].prompt_logprobs[1:])
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)


@pytest.mark.parametrize(
    ("types", "metadata", "complaint"),
    [
        ({"ffn_up": "TQ1_0"}, {}, r"ffn_up.weight as TQ1_0"),
        ({}, {"general.architecture": "rwkv7"}, "the architecture 'rwkv7'"),
        ({}, {"tokenizer.ggml.pre": "novel"}, "tokenizer.ggml.pre must be .* and is 'novel'"),
        ({}, {"llama.block_count": 2**30}, "block_count must be the number of blocks"),
        ({}, {"llama.feed_forward_length": 256}, "has the shape"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(tmp_path, types, metadata, complaint):
    with pytest.raises(ModelError, match=complaint):
        Engine(write_gguf(tmp_path, types | {"": "F16"}, metadata, num_hidden_layers=1)[0])


def test_wrong_names_and_options(small, tmp_path):
    with pytest.raises(ModelError, match="does not exist"):
        Engine(tmp_path / "absent.gguf")
    (tmp_path / "page.gguf").write_text("<html>")
    with pytest.raises(ModelError, match="not a GGUF file"):
        Engine(tmp_path / "page.gguf")
    with pytest.raises(OptionError, match="is GGUF"):
        Engine(small[0], model_format="awq")
    (tmp_path / "sha256-0a").write_bytes(small[0].read_bytes())
    Engine(tmp_path / "sha256-0a", model_format="gguf").close()


def test_a_file_that_is_cut_anywhere_is_refused(small, tmp_path):
    content = small[0].read_bytes()
    for length in (*range(0, 200, 7), *range(200, len(content) - 32, 397)):
        (cut := tmp_path / "cut.gguf").write_bytes(content[:length])
        with pytest.raises(ModelError, match=r"truncated|empty|not a GGUF"):
            ModelSource(str(cut), "huggingface")


def test_a_damaged_header_gives_a_model_or_a_refusal_in_bounded_memory(small, tmp_path):
    content, draw = small[0].read_bytes(), random.Random(0)
    tokens, tensors = (
        content.index(b"tokenizer.ggml.tokens"),
        content.index(b"tokenizer.ggml.merges"),
    )
    places = [*range(4, tokens + 60), *range(tensors, content.index(b"token_embd.weight") + 600)]
    lies = [struct.pack("<Q", 2**power) for power in (0, 20, 31, 40, 63)] + [b"\xff" * 4, b"\0" * 4]
    ModelSource(str(small[0]), "huggingface")  # Its imports are not to be counted.
    tracemalloc.start()
    try:
        for _ in range(400):
            damaged, at = bytearray(content), draw.choice(places)
            change = draw.choice([*lies, draw.randbytes(1), draw.randbytes(1), draw.randbytes(1)])
            damaged[at : at + len(change)] = change
            (file := tmp_path / "damaged.gguf").write_bytes(damaged)
            with suppress(ModelError):
                ModelSource(str(file), "huggingface").stored_weights()
        assert tracemalloc.get_traced_memory()[1] < 50 * 2**20
    finally:
        tracemalloc.stop()
