"""A seeded sample of JSONSchemaBench: how many are accepted, and that what comes back is valid."""

import json
import os
import random
from collections import Counter
from pathlib import Path

import jsonschema_rs

from polyrail import Engine, RequestError, SamplingParams
from tests.tiny import write_tiny

SAMPLE = 1000
CLOSING = {ord(character): bias for character, bias in zip('"}],', (5, 4, 4, 2), strict=True)}


def finite(number):
    """A random model writes exponents that overflow a float, though they are valid JSON."""
    return max(-1e308, min(float(number), 1e308))


def test_nineteen_in_twenty_are_accepted_and_no_returned_document_is_invalid(tmp_path):
    paths = sorted(Path(os.environ["POLYRAIL_JSONSCHEMABENCH"]).glob("data/*/*.json"))
    outcomes, refusals = Counter(), Counter()
    with Engine(write_tiny(tmp_path)) as engine:
        for seed, path in enumerate(random.Random(0).sample(paths, SAMPLE)):
            schema = json.loads(path.read_bytes())
            try:
                drawn = {"temperature": 1, "seed": seed, "logit_bias": CLOSING, "max_tokens": 400}
                request = engine.prepare("a", SamplingParams(json_schema=schema, **drawn))
            except RequestError as error:
                refusals[str(error)[:70]] += 1
                continue
            list(engine.run([request]))
            if request.error:
                outcomes[str(request.error).partition(" at $")[0][:80]] += 1
                continue
            [output] = request.result().outputs
            outcomes[output.finish_reason] += 1
            if output.finish_reason == "stop":
                try:  # This is another validator than the engine's.
                    validator = jsonschema_rs.validator_for(
                        schema, validate_formats=False, offline=True
                    )
                except jsonschema_rs.ValidationError:
                    outcomes["stop, but the schema itself is invalid"] += 1
                    outcomes["stop"] -= 1
                    continue
                assert validator.is_valid(json.loads(output.text, parse_float=finite)), (
                    path,
                    output.text,
                )
    print(f"\nAccepted: {outcomes.total()} of {SAMPLE}", *outcomes.most_common(), sep="\n")
    print("Refused:", *refusals.most_common(), sep="\n")
    assert outcomes.total() >= 0.95 * SAMPLE
    assert outcomes["stop"] > SAMPLE / 2
