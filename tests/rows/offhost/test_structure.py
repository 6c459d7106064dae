from dataclasses import replace

from polyrail import Engine
from tests.rows.offhost.test_engine import GREEDY, PROMPTS, SMALL, either_form, waits_of_each_step
from tests.tools import PERSON

FREE = replace(GREEDY, max_tokens=60)
HELD = replace(FREE, json_schema=PERSON)


@either_form
def test_a_schema_gives_the_tokens_that_it_does_on_the_cpu(tiny, device):
    def texts(**options):
        with Engine(tiny, **options, **SMALL) as engine:
            results = engine.generate([PROMPTS[1]] * 2, [FREE, HELD])
        return [result.outputs[0].text for result in results]

    free, held = texts(device=device)
    assert [free, held] == texts(device="cpu")
    assert held.startswith('{"name":')


def test_a_schema_adds_no_wait(tiny, runtime):
    with Engine(tiny, device="captured", **SMALL) as engine:
        engine.generate(PROMPTS[1], GREEDY)  # An engine's first step makes its buffers.
        assert set(waits_of_each_step(engine, [engine.prepare(PROMPTS[1], HELD)])) == {1}
