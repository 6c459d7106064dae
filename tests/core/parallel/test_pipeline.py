"""The scheduler with several steps in flight, against a cache that holds histories as its KV."""

import random
from collections import deque

from hypothesis import given, settings
from hypothesis import strategies as st

from polyrail.core.parallel.pipeline import PipelineScheduler
from polyrail.core.sequence import Group, Sequence
from polyrail.models.prompt_inputs import PromptInputs
from tests.core.test_scheduler import Simulation


class Pipeline(Simulation):
    def __init__(self, scheduler, rng, stages):
        super().__init__(scheduler, rng)
        self.stages, self.flights, self.lost = stages, deque(), 0

    def step(self):
        scheduler = self.scheduler
        while len(self.flights) < self.stages and (step := scheduler.schedule()).chunks:
            self.run(step)
            self.flights.append(step)
        assert self.flights or not self.goals
        if self.flights:
            landed = scheduler.survivors(step := self.flights.popleft())
            self.lost += len(step.chunks) - len(landed.chunks)
            scheduler.commit(landed)
            ready = [chunk for chunk in step.chunks if chunk.sequence.backlog == 0]
            assert all(chunk in landed.chunks for chunk in ready)
            for group in dict.fromkeys(chunk.group for chunk in ready):
                assert all(sequence.backlog == 0 for sequence in group.sequences)
                self.sample(group)


def test_no_block_leaks_and_every_request_ends():
    seen = {"preemptions": 0, "hits": 0, "copies": 0, "lost in flight": 0}

    @settings(max_examples=80, derandomize=True, deadline=None, database=None)
    @given(
        limits=st.tuples(*(st.integers(1, most) for most in (40, 8, 8, 40))),
        caching=st.booleans(),
        stages=st.integers(2, 4),
        seed=st.integers(0, 2**32),
    )
    def simulate(limits, caching, stages, seed):
        scheduler = PipelineScheduler(*limits, caching, stages)
        world = Pipeline(scheduler, rng := random.Random(seed), stages)
        for action in rng.choices([world.arrive, world.abort, world.step], [8, 1, 12], k=80):
            action()
            world.audit()
        for _ in range(10_000):
            if world.goals:
                world.step()
                world.audit()
        assert not any([world.goals, scheduler.running, scheduler.waiting, scheduler.flying])
        assert scheduler.pool.free == limits[0]
        counts = scheduler.preemptions, scheduler.prefix_hit_tokens, world.copies, world.lost
        for name, count in zip(seen, counts, strict=True):
            seen[name] += count

    simulate()
    assert min(seen.values()) > 10, seen


def test_the_stages_get_even_shares():
    scheduler = PipelineScheduler(100, 4, 16, 64, False, stages=3)
    for _ in range(8):
        scheduler.add(Group([Sequence([1, 2])], PromptInputs([1, 2])))
    assert [len(scheduler.schedule().chunks) for _ in range(4)] == [3, 3, 2, 0]


def test_a_group_that_is_preempted_and_back_in_flight_lands_only_the_second_time():
    scheduler = PipelineScheduler(100, 4, 16, 64, False, stages=2)
    scheduler.add(Group([Sequence([1, 2])], PromptInputs([1, 2])))
    first = scheduler.schedule()
    scheduler._preempt_youngest()
    second = scheduler.schedule()
    assert [len(scheduler.survivors(step).chunks) for step in (first, second)] == [0, 1]
