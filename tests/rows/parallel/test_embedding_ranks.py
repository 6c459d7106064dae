"""Embedders and rerankers on several ranks."""

import json

import pytest

from polyrail import Engine
from tests.embedders import TEXTS, write_decoder, write_encoder
from tests.server.servers import HELLO, in_a_process


@pytest.mark.parametrize("ranks", [{"tp": 2}, {"pp": 2}, {"dp": 2}])
@pytest.mark.parametrize("kind", ["encoder", "decoder", "reranker"])
def test_several_ranks_give_what_one_gives(tmp_path, kind, ranks):
    if kind == "decoder":
        write_decoder(tmp_path)
    else:
        write_encoder(tmp_path, "roberta", labels=kind == "reranker" and 1)
    texts, results = [text for text in TEXTS if text] * 3, []
    for options in ({}, ranks):
        with Engine(tmp_path, max_batch_tokens=20, **options) as engine:
            if kind == "reranker":
                results.append([one.score for one in engine.rerank("why", texts)])
            else:
                results.append([value for one in engine.embed(texts) for value in one.embedding])
    assert results[1] == pytest.approx(results[0], abs=1e-4)


def test_a_sharded_chat_model_shares_a_server_with_an_embedder(tmp_path, tiny):
    write_encoder(tmp_path)
    config = tmp_path / "serve.json"
    config.write_text(json.dumps({"models": [{"model": str(tiny), "tp": 2}, str(tmp_path)]}))
    with in_a_process(None, "--config", config) as served:
        chat = served.http.post("/v1/chat/completions", json={"messages": HELLO, "max_tokens": 2})
        embedded = served.http.post("/v1/embeddings", json={"input": "sky"})
    assert (chat.status_code, embedded.status_code) == (200, 200)
