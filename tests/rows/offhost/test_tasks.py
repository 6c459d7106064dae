"""Embeddings, reranking, adapters and images, off the host."""

from dataclasses import replace

import pytest

from polyrail import Engine
from tests.embedders import TEXTS, write_decoder, write_encoder
from tests.models.test_adapters import write_adapter
from tests.rows.offhost.test_engine import GREEDY, SMALL, assert_alike
from tests.vision import CONFIGS, asking, picture, write_vision_model

ON_THE_CPU = {"device": "cpu", "dtype": "float32"}
OFF_THE_HOST = SMALL | {"device": "captured", "max_batch_tokens": 20}


@pytest.mark.parametrize("kind", ["encoder", "decoder", "reranker"])
def test_pooled_results_equal_the_cpus(tmp_path, kind):
    if kind == "decoder":
        write_decoder(tmp_path, "weightedmean")
    else:
        write_encoder(tmp_path, labels=int(kind == "reranker"))
    texts, results = [text for text in TEXTS if text], []
    for options in (ON_THE_CPU, OFF_THE_HOST):
        with Engine(tmp_path, **options) as engine:
            if kind == "reranker":
                results.append([one.score for one in engine.rerank("why", texts)])
            else:
                results.append([value for one in engine.embed(texts) for value in one.embedding])
    assert results[1] == pytest.approx(results[0], abs=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_steps_with_and_without_adapters_alternate(tiny, tmp_path):
    write_adapter(tiny, tmp_path, target_modules="all-linear")
    params, results = [replace(GREEDY, lora="one", max_tokens=3), GREEDY], []
    for options in (ON_THE_CPU, OFF_THE_HOST):
        with Engine(tiny, lora={"one": tmp_path}, **options) as engine:
            results.append(engine.generate(["The sky", "The sea"], params))
    assert_alike(*results)


@pytest.mark.parametrize("family", CONFIGS)
def test_answers_about_images_equal_the_cpus(tmp_path, family):
    write_vision_model(tmp_path, family)
    chats, results = [asking(picture(0), "What?"), asking("Hi")], []
    for options in (ON_THE_CPU, OFF_THE_HOST | {"num_blocks": 60}):
        with Engine(tmp_path, **options) as engine:
            results.append(engine.chat(chats, replace(GREEDY, max_tokens=3)))
    assert_alike(*results)
