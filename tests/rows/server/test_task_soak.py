"""Images, adapters, embeddings and reranking on one server, under many clients at once."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import peft
import psutil

from tests.embedders import write_encoder
from tests.server.servers import in_a_process
from tests.vision import Reference, asking, picture, write_vision_model

CHAT = "/v1/chat/completions"
MOST_GROWTH = 32 * 2**20


def some_requests():
    for seed in range(24):
        text = "The tide turns. " * (1 + seed % 5)
        chat = {"messages": asking(picture(seed // 2), text), "max_tokens": 20, "seed": seed}
        yield CHAT, chat | {"model": ["seeing", "tuned"][seed % 2], "logprobs": True}
        yield "/v1/embeddings", {"input": [text, "sky"][: 1 + seed % 2]}
        yield "/v1/rerank", {"query": text[:20], "documents": ["sea", "sky", text[:9]]}
    yield CHAT, {"messages": asking(b"broken", "What?")}
    yield CHAT, {"messages": asking("Hi"), "model": "unknown"}
    yield "/v1/embeddings", {"input": "far too long " * 500}


def gist(response):
    body = response.json()
    return response.status_code, [body.get(key) for key in ("choices", "data", "results", "error")]


def test_every_answer_is_the_one_given_alone(tmp_path):
    for name in ("seeing", "embedder", "reranker"):
        (tmp_path / name).mkdir()
    seeing = write_vision_model(tmp_path / "seeing", "gemma3")
    write_encoder(tmp_path / "embedder")
    write_encoder(tmp_path / "reranker", labels=1)
    lora = peft.LoraConfig(target_modules=["gate_proj"], init_lora_weights=False)
    peft.get_peft_model(Reference(seeing, "gemma3").model, lora).save_pretrained(tmp_path / "lora")
    first = {
        "model": str(seeing),
        "served-model-name": "seeing",
        "num-blocks": 24,
        "block-size": 16,
    }
    first |= {"lora": {"tuned": str(tmp_path / "lora")}}
    models = [first, str(tmp_path / "embedder"), str(tmp_path / "reranker")]
    (config := tmp_path / "serve.json").write_text(json.dumps({"models": models}))

    with in_a_process(None, "--config", config, "--allow-lora-loading") as served:
        http, draw = served.http, random.Random(0)
        solo = [(path, body, gist(http.post(path, json=body))) for path, body in some_requests()]
        assert [status for *_, (status, _) in solo] == [200] * 72 + [400, 404, 400]

        def act(number):
            path, body, expected = draw.choice(solo)
            if number % 50 == 0:
                adapter = {"lora_name": f"spare{number}", "lora_path": str(tmp_path / "lora")}
                for route in ("load", "unload"):
                    assert http.post(f"/v1/{route}_lora_adapter", json=adapter).status_code == 200
            elif number % 7 == 0:
                with suppress(httpx.TimeoutException):
                    http.post(path, json=body, timeout=httpx.Timeout(60, read=0.02))
            else:
                assert gist(http.post(path, json=body)) == expected

        sizes = []
        with ThreadPoolExecutor(32) as clients:
            for _ in range(3):
                list(clients.map(act, range(500)))
                sizes.append(psutil.Process(served.process.pid).memory_info().rss)
        assert sizes[-1] - sizes[0] < MOST_GROWTH
        assert served.metrics()["preemptions_total seeing"] > 0
        assert "Traceback" not in served.log()
