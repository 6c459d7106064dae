import random
from dataclasses import dataclass

from polyrail.cli.jobs.window import LOOKAHEAD, Work, in_order
from polyrail.errors import ModelError, RequestError


@dataclass(eq=False)
class Countdown:
    """A request that takes a set number of steps. One that takes 13 then fails."""

    steps: int
    taken: int = 0
    error = None

    @property
    def finished(self):
        return self.taken == self.steps

    def result(self):
        assert self.finished
        if self.steps == 13:
            raise ModelError("unlucky")
        return self.steps


class CountingEngine:
    def __init__(self):
        self.batch_sizes = []

    def check_health(self):
        pass

    def run(self, requests):
        running = []
        while True:
            for request in requests:
                if request is None:
                    break
                running.append(request)
            else:
                if not running:
                    return
            self.batch_sizes.append(len(running))
            for request in running:
                request.taken += 1
            yield dict.fromkeys(running)
            running = [request for request in running if not request.finished]


def prepare(steps):
    if steps == 0:
        raise RequestError("refused")
    request = Countdown(steps)
    return Work([request], request.result)


def test_outcomes_keep_their_order_and_the_batch_stays_full():
    engine, items = CountingEngine(), random.Random(0).choices(range(15), k=500)
    outcomes = [(item, str(outcome)) for item, outcome in in_order(engine, items, prepare, 4)]
    assert outcomes == [
        (item, {0: "refused", 13: "unlucky"}.get(item, str(item))) for item in items
    ]
    assert set(engine.batch_sizes[:-14]) == {4}


def test_one_long_answer_holds_back_a_bounded_number_of_rows():
    items = iter([10_000] + [1, 0] * 5_000)
    assert next(in_order(CountingEngine(), items, prepare, 2)) == (10_000, 10_000)
    assert len(list(items)) == 10_001 - 2 * LOOKAHEAD
