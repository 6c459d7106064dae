"""Images on several ranks."""

import pytest

from polyrail import Engine
from tests.models.test_vision import CHATS, assert_equal_to
from tests.vision import Reference, write_vision_model


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        ("gemma3", {"tp": 2}),
        ("gemma3", {"pp": 2}),
        ("qwen2_5_vl", {"tp": 2}),
        ("qwen3_vl", {"pp": 3}),  # DeepStack reaches the second stage, and not the third.
        ("idefics3", {"dp": 2}),
    ],
    ids=str,
)
def test_several_ranks_give_what_transformers_gives(tmp_path, family, ranks):
    write_vision_model(tmp_path, family)
    with Engine(tmp_path, max_batch_tokens=20, **ranks) as engine:
        assert_equal_to(Reference(tmp_path, family), engine, CHATS * 2)
