"""One server with a chat model, an embedder and a reranker, from a config file."""

import json
import runpy
from pathlib import Path

import pytest

from polyrail import Engine
from tests.embedders import TEXTS, write_encoder, write_modules
from tests.server.servers import HELLO, KEY, NAME, error_of, in_a_process

EXAMPLE = Path(__file__).parents[2] / "examples/retrieval/ask.py"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    embedder, reranker = (tmp_path_factory.mktemp(name) for name in ("embedder", "reranker"))
    write_encoder(embedder, max_position_embeddings=512)
    write_encoder(reranker, labels=1, max_position_embeddings=512)
    return write_modules(embedder, {"pooling_mode": "mean"}, "Normalize"), reranker


@pytest.fixture(scope="module")
def served(tmp_path_factory, tiny, folders):
    models = [
        {"model": str(folders[0]), "served-model-name": "embedder"},
        {"model": str(folders[1]), "served_model_name": ["reranker", "judge"]},
        {"model": str(tiny), "served-model-name": [NAME, "chat"], "max-model-len": "0.5k"},
    ]
    config = tmp_path_factory.mktemp("config") / "serve.json"
    config.write_text(json.dumps({"models": models, "max-batch-size": 3, "api-key": KEY}))
    with in_a_process(None, "--config", config) as it:
        yield it


def test_each_model_is_listed_with_its_tasks_and_settings(served):
    cards = served.http.get("/v1/models").json()["data"]
    assert {card["id"]: (*card["tasks"], card["max_model_len"]) for card in cards} == {
        "embedder": ("embed", 512),
        "reranker": ("rerank", 512),
        "judge": ("rerank", 512),
        NAME: ("generate", 500),
        "chat": ("generate", 500),
    }
    assert served.metrics()["kv_cache_blocks embedder"] > 0


def test_openais_client_gets_the_engines_embeddings(served, folders):
    create = served.openai.embeddings.create
    with Engine(folders[0]) as engine:
        outputs, (short,) = engine.embed(TEXTS), engine.embed("sky", dimensions=5)
    ids = [output.prompt_token_ids for output in outputs]
    for given in ({"input": TEXTS}, {"input": ids}, {"input": TEXTS, "encoding_format": "float"}):
        answer = create(model="embedder", **given)  # The client asks for base64 by default.
        assert [one.embedding for one in answer.data] == [one.embedding for one in outputs]
        assert answer.usage.total_tokens == sum(map(len, ids))
    assert create(model="embedder", input="sky", dimensions=5).data[0].embedding == short.embedding


def test_documents_come_back_best_first(served, folders):
    with Engine(folders[1]) as engine:
        best = engine.rerank("why", TEXTS)[:2]
    documents = [TEXTS[0], *({"text": text} for text in TEXTS[1:])]
    body = {"query": "why", "documents": documents, "top_n": 2}
    assert served.http.post("/v1/rerank", json=body).json()["results"] == [
        {"index": one.index, "relevance_score": one.score, "document": {"text": TEXTS[one.index]}}
        for one in best
    ]


def test_a_request_without_a_model_gets_the_first_that_can_do_its_task(served):
    body = {"messages": HELLO, "max_tokens": 1}
    assert served.http.post("/v1/chat/completions", json=body).json()["model"] == NAME


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("embeddings", {"input": "a", "model": NAME}, 400, "cannot embed texts"),
        ("embeddings", {"input": "a", "model": "other"}, 404, "Ask for 'embedder'"),
        ("embeddings", {"input": ["a", "a " * 600]}, 400, "Text 1: The text is too long"),
        ("embeddings", {"input": [[90_000]]}, 400, "check_embedding_ctx_length=False"),
        ("embeddings", {"input": ["a"] * 2049}, 400, "may have 2,048"),
        ("embeddings", {"input": []}, 400, "not empty"),
        ("embeddings", {"input": "a", "normalize": False}, 400, "does not implement normalize"),
        ("rerank", {"query": "a", "documents": [1]}, 400, "documents[0]"),
        ("rerank", {"query": "a", "documents": ["b"], "model": "embedder"}, 400, "cannot rerank"),
        ("chat/completions", {"messages": HELLO, "model": "judge"}, 400, "cannot generate"),
    ],
)
def test_refusals_name_their_cause(served, path, body, status, message):
    assert message in error_of(served.http.post(f"/v1/{path}", json=body), status)["message"]


def test_the_most_texts_fit_the_default_queue_and_can_be_cut(served):
    body = {"input": ["a"] * 2047 + ["a " * 600], "truncate_prompt_tokens": -1}
    answer = served.http.post("/v1/embeddings", json=body).json()
    assert (len(answer["data"]), answer["usage"]["prompt_tokens"]) == (2048, 2047 * 3 + 512)


def test_the_retrieval_example_runs(served, monkeypatch, capsys):
    monkeypatch.setenv("POLYRAIL_API_KEY", KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr("sys.argv", ["ask.py", "When?", "--url", f"{served.url}/v1"])
    names = runpy.run_path(str(EXAMPLE), run_name="__main__")
    printed = capsys.readouterr().out
    assert sum(note in printed for note in names["NOTES"]) == 2
