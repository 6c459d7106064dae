"""Adapters for each request on several ranks."""

import pytest

from polyrail import Engine
from tests.core.parallel.support import UNEVEN, assert_alike, greedy
from tests.models.test_adapters import write_adapter
from tests.support import random_ids
from tests.tiny import write_tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.mark.parametrize(
    ("family", "ranks", "options"),
    [
        ("llama", {"tp": 2}, {}),
        ("llama", {"tp": 2}, {"quantization": "int8", "dtype": "float32"}),
        ("llama", {"pp": 2}, {}),
        ("llama", {"dp": 2}, {}),
        ("bloom", {"tp": 2}, {}),
    ],
)
def test_several_ranks_give_what_one_gives(tmp_path, family, ranks, options):
    model = write_tiny(tmp_path / "model", family, **UNEVEN if family == "llama" else {})
    write_adapter(model, tmp_path / "all", target_modules="all-linear")
    write_adapter(model, tmp_path / "usual")
    prompts, results = [random_ids(9 + 5 * seed, seed) for seed in range(6)], []
    for layout in ({}, ranks):
        with Engine(model, lora={"a": tmp_path / "all"}, **layout, **options) as engine:
            engine.load_lora("b", tmp_path / "usual")
            answers = engine.generate(prompts, [greedy(lora=one) for one in ("a", "b", None) * 2])
            engine.unload_lora("a")
            engine.load_lora("a", tmp_path / "usual")
            results.append(answers + engine.generate(prompts, greedy(lora="a")))
    assert_alike(*results)
