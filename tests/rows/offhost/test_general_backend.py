"""transformers' module, with the tensors that it keeps, off the host."""

from dataclasses import replace

import pytest

from polyrail import Engine
from tests.rows.offhost.test_engine import GREEDY, PROMPTS, SMALL, assert_alike, on_the_cpu
from tests.tiny import write_tiny

PARAMS = replace(GREEDY, max_tokens=3)


@pytest.mark.parametrize(("family", "device"), [("gemma2", "captured"), ("mixtral", "plain")])
def test_it_gives_the_hosts_tokens_without_graphs(tmp_path, runtime, family, device):
    options = SMALL | {"device": device, "model_impl": "transformers"}
    replays = runtime.replays
    with Engine(write_tiny(tmp_path, family), dtype="float32", **options) as engine:
        results = engine.generate(PROMPTS, PARAMS)
    assert runtime.replays == replays
    assert_alike(results, on_the_cpu(tmp_path, params=PARAMS))
    with Engine(tmp_path, dtype="float16", **options) as engine:  # Loading checks its logits.
        assert engine.info.dtype == "float16"
