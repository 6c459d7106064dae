"""Each common model type either agrees with transformers or is refused by name."""

import os
import re
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import pytest

from polyrail import Engine
from polyrail.errors import ModelError, RequestError
from polyrail.models.general.decoder import GeneralDecoder
from polyrail.models.vision.catalog import VISION_FAMILIES
from tests.internals import runner_of
from tests.models.oracles import assert_matches, each_length, whole
from tests.rows.model_types.catalog import TYPES, tiny
from tests.support import random_ids

PAGE = Path(__file__).parents[3] / "docs/model-types.md"
TABLE_START = "<!-- ci/run model-types writes everything below this line. -->\n"
LEAST_THAT_AGREE = 75
LONGEST_PROMPT, NEW_TOKENS = 150, 8
OPTIONS = {"dtype": "float32", "block_size": 16, "num_blocks": 64, "max_batch_tokens": 50}
FAMILY, GENERAL, REFUSED = "A family", "The general backend", "Refused"


class Outcome(NamedTuple):
    path: str
    note: str = ""


@cache
def outcome(model_type):
    """Fails if the model runs and is wrong, or is refused without being named."""
    model = tiny(model_type)
    with TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        try:
            engine = Engine(folder, **OPTIONS)
        except ModelError as error:
            return refused(model_type, str(error))
        with engine:
            return compared(engine, model)


def refused(model_type, message):
    reason = re.search(rf"'{model_type}' is not supported by .*?, because (.*?)\. It can", message)
    assert reason, message
    assert " failed (" not in reason[1], "An exception refused it, where a rule should have."
    return Outcome(REFUSED, reason[1][0].upper() + reason[1][1:])


def compared(engine, model):
    ours, text = runner_of(engine).model, model.config.get_text_config()
    longest = min(LONGEST_PROMPT, engine.max_length - NEW_TOKENS)
    is_long_rope = "longrope" in str(getattr(text, "rope_parameters", ""))
    oracle = (each_length if is_long_rope else whole)(model)
    assert_matches(engine, oracle, [random_ids(n, n) for n in (1, 37, longest)], NEW_TOKENS)
    if is_general := isinstance(ours, GeneralDecoder):  # Norms and routers are left, and no tower.
        assert ours.module.num_parameters() < 0.03 * model.num_parameters()
    kind = (
        "[Reads images](images.md)" if model.config.model_type in VISION_FAMILIES else "Text only"
    )
    notes = [kind] if text is not model.config else []
    if longest < LONGEST_PROMPT:
        with pytest.raises(RequestError):
            engine.generate(random_ids(LONGEST_PROMPT))
        notes.append("[A shorter context](general-backend.md#shorter-contexts)")
    return Outcome(GENERAL if is_general else FAMILY, ". ".join(notes))


def count(path):
    return sum(outcome(model_type).path == path for model_type in TYPES)


@pytest.mark.parametrize("model_type", TYPES)
def test_it_agrees_or_is_refused_by_name(model_type):
    outcome(model_type)


def test_most_types_run():
    assert len(set(TYPES)) == 99
    assert count(FAMILY) + count(GENERAL) >= LEAST_THAT_AGREE


def test_the_docs_table_is_current():
    lines = [
        f"Of these {len(TYPES)} types, {count(FAMILY)} run as a family, {count(GENERAL)} run on "
        f"the general backend, and {count(REFUSED)} are refused.",
        "",
        "| `model_type` | Runs as | Notes |",
        "|---|---|---|",
        *(f"| `{name}` | {' | '.join(outcome(name))} |" for name in TYPES),
    ]
    prose = PAGE.read_text("utf-8").partition(TABLE_START)[0]
    current = "\n".join([prose + TABLE_START, *lines, ""])
    if os.environ.get("POLYRAIL_WRITE_DOCS"):
        PAGE.write_text(current, "utf-8")
    assert PAGE.read_text("utf-8") == current, "Run POLYRAIL_WRITE_DOCS=1 ci/run model-types."
