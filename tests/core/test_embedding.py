"""Embedding and reranking on tiny random weights, against transformers' modules."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from polyrail import AsyncEngine, Engine, ModelError, OptionError, RequestError, SamplingParams
from tests.embedders import (
    CONTEXT,
    TEXTS,
    hidden_states,
    write_decoder,
    write_encoder,
    write_modules,
)
from tests.internals import is_idle
from tests.support import edit_json, oracle, random_ids
from tests.tiny import write_tiny

FAMILIES = ["bert", "roberta", "xlm-roberta"]
MEAN = {"pooling_mode_mean_tokens": True}
PROMPTS = {"prompts": {"query": "query: ", "passage": "passage: "}}


def close(expected):
    return pytest.approx(expected.tolist(), abs=1e-4)


def vectors(outputs):
    return [output.embedding for output in outputs]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    write_encoder(folder := tmp_path_factory.mktemp("embedder"))
    with Engine(write_modules(folder, MEAN, "Normalize", prompts=PROMPTS, max_seq_length=48)) as it:
        it.folder = folder
        yield it


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    write_encoder(folder := tmp_path_factory.mktemp("reranker"), labels=1)
    with Engine(folder) as it:
        it.folder = folder
        yield it


@pytest.mark.parametrize("family", FAMILIES)
def test_an_encoder_without_other_files_takes_the_mean(tmp_path, family):
    model, tokenizer = write_encoder(tmp_path, family), AutoTokenizer.from_pretrained(tmp_path)
    texts = [*TEXTS, f"padding {tokenizer.pad_token} inside"]
    with Engine(tmp_path) as engine:
        assert engine.info.tasks == ("embed",)
        for text, output in zip(texts, engine.embed(texts), strict=True):
            assert output.prompt_token_ids == tokenizer(text).input_ids
            assert output.embedding == close(hidden_states(model, output.prompt_token_ids).mean(0))
        longest = [9] * engine.max_length
        assert engine.max_length == CONTEXT - 2 * (family != "bert")
        assert engine.embed(longest)[0].embedding == close(hidden_states(model, longest).mean(0))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_cross_encoder_gives_its_sigmoid_best_first(tmp_path, family):
    model = write_encoder(tmp_path, family, labels=1)
    tokenizer, documents = AutoTokenizer.from_pretrained(tmp_path), [one for one in TEXTS if one]
    pairs = tokenizer(["why"] * len(documents), documents, padding=True, return_tensors="pt")
    expected = model(**pairs).logits[:, 0].sigmoid().sort(descending=True)
    with Engine(tmp_path) as engine:
        outputs = engine.rerank("why", documents)
    assert [output.index for output in outputs] == expected.indices.tolist()
    assert [output.score for output in outputs] == close(expected.values)


@pytest.mark.parametrize("side", ["left", "right"])
def test_pairs_are_truncated_as_transformers_does_it(reranker, side):
    tokenizer = AutoTokenizer.from_pretrained(reranker.folder, truncation_side=side)
    words = "abcdefg hijk lmnop qrs tuvwxyz " * 9
    for first, second in [(5, 200), (200, 5), (100, 100), (90, 120), (120, 90), (53, 56), (9, 9)]:
        query, document = words[:first], words[-second:]
        (output,) = reranker.rerank(query, [document], truncate=side)
        expected = tokenizer(query, document, truncation=True, max_length=CONTEXT).input_ids
        assert output.prompt_token_ids == expected
        assert output.truncated == (len(tokenizer(query, document).input_ids) > CONTEXT)


def test_every_pooling_mode_leaves_out_the_prompt_if_asked(tmp_path):
    model = write_encoder(tmp_path)
    modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    prompts = PROMPTS | {"default_prompt_name": "query"}
    pooling = {"pooling_mode": modes, "include_prompt": False}
    with Engine(write_modules(tmp_path, pooling, prompts=prompts, do_lower_case=True)) as engine:
        (output,) = engine.embed("Blue [SEP] Sky")
        assert output.prompt_token_ids == engine.tokenizer.encode("query: blue [SEP] sky").ids
    skipped = 1 + len("query:")
    rows = hidden_states(model, output.prompt_token_ids)[skipped:]
    weights = torch.arange(len(rows))[:, None] + skipped + 1
    sums = rows.sum(0) / len(rows) ** 0.5, (rows * weights).sum(0) / weights.sum()
    assert output.embedding == close(
        torch.cat([rows[0], rows.amax(0), rows.mean(0), *sums, rows[-1]])
    )


def test_a_shortened_embedding_has_unit_length(embedder):
    whole = torch.tensor(embedder.embed("sky", prompt_name="query")[0].embedding)
    assert whole.norm().item() == pytest.approx(1)
    assert embedder.embed("query: sky", dimensions=8)[0].embedding == close(
        whole[:8] / whole[:8].norm()
    )


@pytest.mark.parametrize("pooling", ["lasttoken", "mean"])
def test_a_decoder_embeds_in_the_same_steps_as_it_generates(tmp_path, pooling):
    model = oracle(write_decoder(tmp_path, pooling))
    prompts = [[*random_ids(40)[:length], length] for length in (40, 0, 33, 17)]
    params = SamplingParams(max_tokens=8, temperature=0, logprobs=1)
    with Engine(tmp_path) as engine:
        alone = [engine.embed(prompt)[0] for prompt in prompts], engine.generate([1, 2], params)
    with Engine(tmp_path, max_batch_tokens=12, block_size=16, num_blocks=5) as engine:
        assert engine.info.tasks == ("generate", "embed")
        requests = [engine.prepare([1, 2], params), *map(engine.prepare_embedding, prompts)]
        assert max(map(len, engine.run(requests))) > 1
        assert ([one.result() for one in requests[1:]], [requests[0].result()]) == alone
        assert is_idle(engine)
    for prompt, output in zip(prompts, alone[0], strict=True):
        rows = hidden_states(model, prompt)
        pooled = rows[-1] if pooling == "lasttoken" else rows.mean(0)
        assert output.embedding == close(pooled / pooled.norm())


def test_a_bare_backbone_with_tied_weights_embeds(tmp_path):
    model = oracle(write_tiny(tmp_path, "qwen3", tie_word_embeddings=True))
    model.base_model.save_pretrained(tmp_path)
    with Engine(tmp_path) as engine:
        mean = hidden_states(model, [5, 6, 7]).mean(0)  # as sentence-transformers takes it
        assert engine.embed([5, 6, 7])[0].embedding == close(mean)


def test_a_decoder_that_was_saved_without_its_head_only_embeds(tmp_path):
    model = oracle(write_decoder(tmp_path, tie_word_embeddings=False))
    model.base_model.save_pretrained(tmp_path)
    with Engine(tmp_path) as engine:
        last = hidden_states(model, [5, 6, 7])[-1]
        assert engine.embed([5, 6, 7])[0].embedding == close(last / last.norm())
        with pytest.raises(RequestError, match=r"cannot generate text\. It can only embed texts"):
            engine.generate("Hi")


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"quantization": "int8"}])
def test_the_bits_do_not_depend_on_the_load(embedder, reranker, options):
    texts = [random_ids(1 + seed * 7 % 48, seed) for seed in range(40)]
    with Engine(embedder.folder, max_batch_tokens=50, **options) as engine:
        alone = [engine.embed(text)[0].embedding for text in texts]
        with ThreadPoolExecutor(3) as threads:
            for outputs in threads.map(engine.embed, [texts] * 3):
                assert vectors(outputs) == alone
        assert is_idle(engine)
    exact = torch.tensor(vectors(embedder.embed(texts)))
    assert (torch.tensor(alone) * exact).sum(1).min() > 0.995
    with Engine(reranker.folder, **options) as engine:
        together = {one.index: one.score for one in engine.rerank("why", TEXTS)}
        assert together == dict(enumerate(engine.rerank("why", [one])[0].score for one in TEXTS))


def test_the_async_engine_gives_the_same(embedder, reranker):
    async def ask():
        async with AsyncEngine(embedder.folder) as first, AsyncEngine(reranker.folder) as second:
            return await asyncio.gather(first.embed(TEXTS), second.rerank("why", TEXTS))

    assert asyncio.run(ask()) == [embedder.embed(TEXTS), reranker.rerank("why", TEXTS)]


def test_a_long_text_is_refused_or_cut(embedder):
    with pytest.raises(RequestError, match=r"Text 1: .* has 62 tokens, .* at most 48"):
        embedder.embed(["short", "a " * 60])
    with pytest.raises(RequestError, match="it has more than 50000 tokens"):
        embedder.embed("a " * 5_000_000)
    for side, kept in (("right", "a"), ("left", "b")):
        (output,) = embedder.embed("a " * 2_000_000 + "b " * 60, truncate=side)
        assert output.truncated
        assert output.embedding == embedder.embed(f"{kept} " * 46)[0].embedding


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"texts": [[]]}, "The text is empty"),
        ({"texts": [[320]]}, "outside the vocabulary"),
        ({"texts": [None]}, "a string or a list of token ids"),
        ({"texts": "\ud800"}, "lone surrogate"),
        ({"texts": "a", "dimensions": 65}, "gives only 64"),
        ({"texts": "a", "dimensions": 0}, "at least 1"),
        ({"texts": "a", "prompt_name": "querry"}, "Did you mean 'query'"),
        ({"texts": [5], "prompt_name": "query"}, "needs text"),
        ({"texts": "a", "truncate": "middle"}, "Unknown truncate"),
    ],
)
def test_bad_input_is_named(embedder, arguments, message):
    with pytest.raises(RequestError, match=message):
        embedder.embed(**arguments)


def test_a_task_that_the_model_cannot_do_is_refused(engine, embedder, reranker):
    for call, message in [
        (lambda: engine.embed("a"), "cannot embed texts: it has no modules.json"),
        (lambda: engine.rerank("a", ["b"]), "cannot rerank documents. It can only generate"),
        (lambda: embedder.generate("a"), "cannot generate text. It can only embed"),
        (lambda: reranker.embed("a"), "cannot embed texts. It can only rerank"),
        (lambda: reranker.rerank("a", ["b", 3]), "Document 1: A document must be a string"),
        (lambda: reranker.rerank("a", ["b " * 99]), "Document 0: The text is too long"),
    ]:
        with pytest.raises(RequestError, match=message):
            call()
    with pytest.raises(OptionError, match="generates no text"):
        Engine(embedder.folder, speculate="ngram")


def test_what_is_not_implemented_is_refused_by_name(tmp_path):
    write_encoder(tmp_path)
    with pytest.raises(ModelError, match="has the modules Pooling, Dense"):
        Engine(write_modules(tmp_path, MEAN, "Dense"))
    with pytest.raises(ModelError, match="pooling_mode must be"):
        Engine(write_modules(tmp_path, {"pooling_mode": "median"}))
    write_encoder(tmp_path, labels=3)
    with pytest.raises(ModelError, match="a classifier with 3 labels"):
        Engine(tmp_path)


def test_a_decoder_still_generates_if_its_embedding_files_are_unusable(tmp_path):
    with Engine(write_modules(write_decoder(tmp_path), MEAN, "Dense")) as engine:
        assert engine.generate("Hi", SamplingParams(max_tokens=1))
        with pytest.raises(RequestError, match=r"cannot embed texts: .* Pooling, Dense"):
            engine.embed("Hi")


def test_an_old_checkpoint_with_a_language_head_loads(tmp_path):
    model = write_encoder(tmp_path)
    tensors = {"cls.predictions.bias": torch.zeros(320)}
    for name, tensor in load_file(tmp_path / "model.safetensors").items():
        name = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        tensors[f"bert.{name}"] = tensor.clone()
    save_file(tensors, tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json", architectures=["BertForMaskedLM"])
    with Engine(tmp_path) as engine:
        assert engine.embed([7, 8])[0].embedding == close(hidden_states(model, [7, 8]).mean(0))
