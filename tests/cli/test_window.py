import random
from dataclasses import dataclass

from polyrail.cli.jobs.window import LOOKAHEAD, in_order
from polyrail.errors import ModelError, RequestError


@dataclass(eq=False)
class Countdown:
    """A request that takes a set number of steps. One that takes 13 then fails."""

    steps: int
    taken: int = 0

    @property
    def finished(self):
        return self.taken == self.steps

    def result(self):
        assert self.finished
        if self.steps == 13:
            raise ModelError("unlucky")
        return self.steps


class CountingLoop:
    def __init__(self):
        self.running, self.batch_sizes = [], []

    def submit(self, request):
        self.running.append(request)

    def step(self):
        batch = self.running
        assert batch
        self.batch_sizes.append(len(batch))
        for request in batch:
            request.taken += 1
        self.running = [request for request in batch if not request.finished]
        return batch


def prepare(steps):
    if steps == 0:
        raise RequestError("refused")
    return Countdown(steps)


def test_outcomes_keep_their_order_and_the_batch_stays_full():
    loop, items = CountingLoop(), random.Random(0).choices(range(15), k=500)
    outcomes = [(item, str(outcome)) for item, outcome in in_order(loop, items, prepare, 4)]
    assert outcomes == [
        (item, {0: "refused", 13: "unlucky"}.get(item, str(item))) for item in items
    ]
    assert set(loop.batch_sizes[:-14]) == {4}


def test_one_long_answer_holds_back_a_bounded_number_of_rows():
    items = iter([10_000] + [1, 0] * 5_000)
    assert next(in_order(CountingLoop(), items, prepare, 2)) == (10_000, 10_000)
    assert len(list(items)) == 10_001 - 2 * LOOKAHEAD
