import json

import pytest

from polyrail import Engine, SamplingParams
from tests.vision import asking, picture, write_vision_model

FLAGS = "--max-tokens", 4, "--temperature", 0


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_vision_model(tmp_path_factory.mktemp("vision"), "gemma3")


def test_the_flag_and_the_rows_of_a_job_give_what_the_engine_gives(polyrail, model, tmp_path):
    paths = [str(tmp_path / f"{seed}, a.png") for seed in (0, 1)]
    for seed, path in enumerate(paths):
        picture(seed).save(path)
    chat = asking(picture(0), picture(1), "Hi")
    with Engine(model) as engine:
        expected = engine.chat(chat, SamplingParams(max_tokens=4, temperature=0))[0].outputs[0]
    images = "--image", paths[0], "--image", paths[1]
    records = polyrail(
        "generate", "--model", model, "--prompt", "Hi", *images, "--json", *FLAGS
    ).records

    rows = [
        {"prompt": "Hi", "images": paths},
        {"prompt": "Hi", "image": "absent.png"},
        {"messages": chat},
    ]
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    records += polyrail("generate", "--model", model, "--input-file", file, *FLAGS).records
    assert "absent.png" in records.pop(2)["error"]
    assert [one["outputs"][0]["token_ids"] for one in records] == [expected.token_ids] * 3


def test_an_image_needs_a_chat(polyrail):
    assert (
        "--image"
        in polyrail("generate", "--model", "m", "--prompt", "Hi", "--raw", "--image", "a").refusal
    )
