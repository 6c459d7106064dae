"""The scheduler and the block pool, run against a cache that holds token histories as its KV."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st

from polyrail.core.block_pool import BlockPool
from polyrail.core.scheduler import Scheduler
from polyrail.core.sequence import Group, Sequence
from polyrail.models.prompt_inputs import PromptInputs, listed


class Simulation:
    def __init__(self, scheduler, rng):
        self.scheduler, self.rng, self.size = scheduler, rng, scheduler.block_size
        self.cache = {}
        self.goals = {}
        self.copies = 0

    def arrive(self):
        """Adds a random group, if it is one that fits when it is alone."""
        rng, scheduler = self.rng, self.scheduler
        prompt = [0] * rng.randrange(12) + rng.choices((0, 1), k=rng.randint(1, 12))
        width, longest = rng.choice((1, 1, 2, 3)), len(prompt) + rng.randint(1, 20)
        bidirectional = rng.choice((0, 0, 0, rng.randrange(len(prompt))))
        cross = rng.choice((0, 0, 0, rng.randint(1, 9)))
        roles = [0] * rng.randrange(len(prompt)) + [rng.choice((0, 0, 0, 1))]
        trunk = len(prompt) - 1
        if scheduler.blocks_for(
            trunk, [longest] * width
        ) - -cross // self.size > scheduler.pool.total or width > min(
            scheduler.max_sequences, scheduler.max_tokens
        ):
            return
        sequences = [Sequence(prompt.copy()) for _ in range(width)]
        group = Group(
            sequences, PromptInputs(prompt, [7] * cross, bidirectional, {"r": listed(roles)})
        )
        self.goals[group] = longest
        scheduler.add(group)

    def abort(self):
        if self.goals:
            group = self.rng.choice(list(self.goals))
            self.scheduler.remove(group)
            del self.goals[group]

    def step(self):
        step = self.scheduler.schedule()
        assert step.tokens == sum(chunk.end - chunk.start for chunk in step.chunks)
        last = step.chunks[-1] if step.chunks else None
        uncut = len(last.group.layout.source) + last.group.layout.bidirectional if last else 0
        assert step.load - uncut <= self.scheduler.max_tokens
        assert len(step.chunks) <= self.scheduler.max_sequences
        assert bool(step.chunks) == bool(self.goals)
        self.run(step)
        self.scheduler.commit(step)
        for group in dict.fromkeys(c.group for c in step.chunks if c.sequence.backlog == 0):
            assert all(sequence.backlog == 0 for sequence in group.sequences)
            self.sample(group)

    def run(self, step):
        sources, targets = zip(*step.copies, strict=True) if step.copies else ((), ())
        assert not set(sources) & set(targets)
        self.copies += len(step.copies)
        for source, target in step.copies:
            for offset in range(self.size):
                self.cache[target, offset] = self.cache.get((source, offset))
        for group in step.to_encode:
            for block in group.cross_blocks:
                self.cache |= {(block, offset): group for offset in range(self.size)}
        for group, sequence, start, end in step.chunks:
            assert start == 0 or start >= group.layout.bidirectional
            assert end >= group.layout.bidirectional
            assert len(group.cross_blocks) * self.size >= len(group.layout.source)
            assert all(self.cache.get((block, 0)) is group for block in group.cross_blocks)
            for position in range(start, end):
                self.cache[self.slot(sequence, position)] = self.kv(group, sequence, position)
        for group, sequence, _, end in step.chunks:
            for position in range(end):
                assert self.cache[self.slot(sequence, position)] == self.kv(
                    group, sequence, position
                )

    def slot(self, sequence, position):
        return sequence.blocks[position // self.size], position % self.size

    def kv(self, group, sequence, position):
        layout = group.layout
        seen = max(position + 1, layout.bidirectional)
        roles = list(map(layout.marks["r"].at, range(seen)))
        return layout.source, layout.bidirectional, position, sequence.tokens[:seen], roles

    def sample(self, group):
        if len(group.sequences) > 1 and self.rng.random() < 0.3:  # as a beam search does
            parents = self.rng.choices(group.sequences, k=len(group.sequences))
            self.scheduler.regroup(group, parents)
        for sequence in group.sequences:
            sequence.tokens.append(self.rng.randrange(2))
        going = [one for one in group.sequences if len(one.tokens) < self.goals[group]]
        self.scheduler.regroup(group, [one for one in going if self.rng.random() > 0.03])
        if not group.sequences:
            del self.goals[group]

    def audit(self):
        held = {block for group in self.goals for block in group.cross_blocks}
        held |= {block for group in self.goals for s in group.sequences for block in s.blocks}
        assert self.scheduler.pool.free == self.scheduler.pool.total - len(held)


def test_no_block_leaks_and_every_request_ends():
    seen = {"preemptions": 0, "hits": 0, "copies": 0}

    @settings(max_examples=400, derandomize=True, deadline=None, database=None)
    @given(
        blocks=st.integers(1, 40),
        block_size=st.integers(1, 8),
        max_sequences=st.integers(1, 8),
        max_tokens=st.integers(1, 40),
        caching=st.booleans(),
        seed=st.integers(0, 2**32),
    )
    def simulate(blocks, block_size, max_sequences, max_tokens, caching, seed):
        scheduler = Scheduler(blocks, block_size, max_sequences, max_tokens, caching)
        world = Simulation(scheduler, rng := random.Random(seed))
        for action in rng.choices([world.arrive, world.abort, world.step], [8, 1, 12], k=80):
            action()
            world.audit()
        for _ in range(10_000):
            if world.goals:
                world.step()
                world.audit()
        assert not any([world.goals, scheduler.running, scheduler.waiting])
        assert scheduler.pool.free == blocks
        assert sorted(scheduler.pool.allocate() for _ in range(blocks)) == list(range(blocks))
        seen["preemptions"] += scheduler.preemptions
        seen["hits"] += scheduler.prefix_hit_tokens
        seen["copies"] += world.copies

    simulate()
    assert min(seen.values()) > 100, seen


def test_decoding_shares_a_step_with_the_chunks_of_a_long_prompt():
    scheduler = Scheduler(100, 4, max_sequences=4, max_tokens=10, caching=False)
    short, long = Sequence([1, 2]), Sequence([3] * 20)
    scheduler.add(Group([short], PromptInputs(short.tokens)))
    scheduler.add(Group([long], PromptInputs(long.tokens)))
    spans = []
    for _ in range(3):
        step = scheduler.schedule()
        scheduler.commit(step)
        short.tokens.append(0)
        spans.append([(chunk.start, chunk.end) for chunk in step.chunks])
    assert spans == [[(0, 2), (0, 8)], [(2, 3), (8, 17)], [(3, 4), (17, 20)]]


def test_the_pool_reuses_touched_blocks_first_and_evicts_the_oldest_last():
    pool = BlockPool(4)
    old, new, blank = (pool.allocate() for _ in range(3))
    for block, key in ((old, b"old"), (new, b"new")):
        pool.publish(block, key)
        pool.release([block])
    pool.release([blank])
    assert [pool.allocate() for _ in range(3)] == [blank, 3, old]
    assert (pool.find(b"old"), pool.find(b"new")) == (None, new)
