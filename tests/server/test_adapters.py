"""Adapters that clients choose as `model`, and load while the server runs."""

import pytest

from polyrail import Engine, SamplingParams
from tests.models.test_adapters import write_adapter
from tests.server.servers import HELLO, NAME, error_of, in_a_process

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def test_adapters_are_listed_chosen_loaded_and_unloaded(tiny, tmp_path):
    first, second = tmp_path / "first", tmp_path / "lr=1"
    write_adapter(tiny, first, target_modules="all-linear")
    write_adapter(tiny, second)
    with Engine(tiny, lora={"a": first, "b": second}) as engine:
        params = {
            one: SamplingParams(max_tokens=8, temperature=0, lora=one) for one in ("a", "b", None)
        }
        texts = {name: engine.chat(HELLO, params[name])[0].outputs[0].text for name in params}
    assert len(set(texts.values())) == 3
    flags = "--enable-lora", "--lora-modules", f"a={first}", f"b={second}", "--allow-lora-loading"
    with in_a_process(tiny, *flags) as served:

        def answer(model):
            reply = served.openai.chat.completions.create(
                model=model, messages=HELLO, max_tokens=8, temperature=0
            )
            return reply.model, reply.choices[0].message.content

        def post(action, **body):
            return served.http.post(f"/v1/{action}_lora_adapter", json=body)

        assert [answer(name) for name in ("a", "b")] == [("a", texts["a"]), ("b", texts["b"])]
        assert post("load", lora_name="c", lora_path=str(first)).status_code == 200
        assert post("unload", lora_name="a").status_code == 200
        cards = {card.id: card.parent for card in served.openai.models.list()}
        assert cards == {NAME: None, "b": NAME, "c": NAME}
        error_of(served.http.post("/v1/completions", json={"model": "a", "prompt": "Hi"}), 404)
        error_of(post("unload", lora_name="a"), 404)
        error_of(post("unload", lora_name=NAME), 400)
        error_of(post("load", lora_name=NAME, lora_path=str(first)), 400)
        error_of(post("load", lora_name="d", lora_path=str(tmp_path)), 400)
        assert [answer(name) for name in ("c", NAME)] == [("c", texts["a"]), (NAME, texts[None])]


def test_loading_is_off_by_default(small):
    body = {"lora_name": "a", "lora_path": "/"}
    refusal = error_of(small.http.post("/v1/load_lora_adapter", json=body), 403)
    assert "--allow-lora-loading" in refusal["message"]
