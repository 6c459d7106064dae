"""Real weights in float32 against sentence-transformers, and LangChain's client."""

import numpy as np
import pytest
from langchain_openai import OpenAIEmbeddings
from openai import BadRequestError
from sentence_transformers import CrossEncoder, SentenceTransformer

from polyrail import Engine
from tests.embedders import write_decoder, write_encoder, write_modules
from tests.server.servers import KEY, NAME, in_a_process

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [
    "Berlin has about 3.7 million inhabitants.",
    "  Ünïcödé, 鲸鱼 🐳 and spaces around it.\n",
    "A",
    "Spelt out: [SEP] <pad> </s>",
    "The tide comes in twice a day, and the boats go out with it. " * 60,
]


def embeddings(engine, texts=TEXTS, **settings):
    return np.array([one.embedding for one in engine.embed(texts, truncate="right", **settings)])


@pytest.mark.parametrize(
    "name",
    [
        MINILM,
        "intfloat/e5-small-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
    ],
)
def test_embeddings_equal_sentence_transformers(name):
    theirs = SentenceTransformer(name, device="cpu")
    with Engine(name) as engine:
        ours = embeddings(engine)
        assert (ours == np.concatenate([embeddings(engine, [text]) for text in TEXTS])).all()
    print(f"\n{name}: {np.abs(ours - (expected := theirs.encode(TEXTS))).max():.1e}")
    # The bound is for unit vectors, and three of these models do not normalise theirs.
    lengths = np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose(ours / lengths, expected / lengths, atol=1e-4, rtol=0)


def test_scores_equal_sentence_transformers():
    query = "How many people live in Berlin?"
    expected = CrossEncoder(RERANKER, device="cpu").rank(query, TEXTS)
    with Engine(RERANKER) as engine:
        ours = engine.rerank(query, TEXTS, truncate="right")
    assert [one.index for one in ours] == [one["corpus_id"] for one in expected]
    scores = [float(one["score"]) for one in expected]
    assert [one.score for one in ours] == pytest.approx(scores, abs=1e-4)


def test_int8_stays_close():
    with Engine(MINILM) as exact, Engine(MINILM, quantization="int8") as rounded:
        cosines = (embeddings(exact) * embeddings(rounded)).sum(1)
    print(f"\nint8: the least cosine is {cosines.min():.5f}")
    assert cosines.min() > 0.999


@pytest.mark.parametrize("kind", ["decoder", "every mode", "saved again"])
def test_other_layouts_on_tiny_weights(tmp_path, kind):
    prompts = {"prompts": {"query": "Find: "}}
    if kind == "decoder":
        pooling = {"pooling_mode_lasttoken": True}
        write_modules(write_decoder(tmp_path), pooling, "Normalize", prompts=prompts)
    else:
        write_encoder(tmp_path)
        modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
        pooling = {"pooling_mode": modes, "include_prompt": False}
        write_modules(tmp_path, pooling, prompts=prompts, max_seq_length=40, do_lower_case=True)
    theirs = SentenceTransformer(str(tmp_path), device="cpu")
    theirs.tokenizer.pad_token = theirs.tokenizer.pad_token or theirs.tokenizer.eos_token
    if kind == "saved again":
        theirs.save(str(tmp_path := tmp_path / "again"))
        theirs = SentenceTransformer(str(tmp_path), device="cpu")
    with Engine(tmp_path) as engine:
        ours = embeddings(engine, TEXTS[:4], prompt_name="query")
    expected = theirs.encode(TEXTS[:4], prompt_name="query")
    np.testing.assert_allclose(ours, expected, atol=1e-4, rtol=0)


def test_langchain_works_with_the_documented_setting(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with in_a_process(MINILM) as served, Engine(MINILM) as engine:
        settings = {"model": NAME, "base_url": f"{served.url}/v1", "api_key": KEY}
        client = OpenAIEmbeddings(**settings, check_embedding_ctx_length=False)
        assert client.embed_documents(TEXTS[:4]) == embeddings(engine, TEXTS[:4]).tolist()
        with pytest.raises(BadRequestError, match="too long"):
            client.embed_query(TEXTS[4])
