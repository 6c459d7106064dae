"""The scheduler and the cache manager, run against a cache that holds token histories as its KV."""

import random
from collections import Counter, deque
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from polyrail.core.execution.flatten import flatten_step
from polyrail.core.scheduling.block_pool import BlockPool
from polyrail.core.scheduling.cache_config import KVCacheConfig
from polyrail.core.scheduling.cache_manager import CacheManager
from polyrail.core.scheduling.scheduler import Scheduler
from polyrail.core.scheduling.sequence import Sequence, SequenceGroup
from polyrail.models.cache_spec import CacheSpec
from polyrail.models.prompt_inputs import PromptInputs, listed
from polyrail.ops.recurrent import NO_STATE

FULL, CROSS = CacheSpec("full"), CacheSpec("cross_attention")
NARROW, WIDE = CacheSpec("sliding_window", 3), CacheSpec("sliding_window", 8)
CACHES = {
    "full": (FULL,),
    "sliding": (WIDE,),
    "hybrid": (FULL, NARROW, NARROW, WIDE),
    "recurrent": (FULL,),
    "recurrent-sliding": (FULL, NARROW),
    "cross": (FULL, CROSS),
    "every-kind": (FULL, NARROW, CROSS),
}


def new_scheduler(
    max_seqs, max_tokens, stages=1, blocks=1000, size=4, groups=(FULL,), caching=False, states=0
):
    cache = CacheManager(KVCacheConfig(groups, size, blocks, num_states=states), caching)
    return Scheduler(cache, max_seqs, max_tokens, stages)


class Simulation:
    """Plays the engine loop and the device, which runs each step as it is submitted.

    In the mode `ahead`, a sampled token joins its sequence before the step is committed, as a
    placeholder does. In `drafts`, steps carry draft tokens.
    """

    def __init__(self, scheduler, rng, mode, depth):
        self.scheduler, self.rng, self.mode, self.depth = scheduler, rng, mode, depth
        self.config, self.size = scheduler.cache.config, scheduler.cache.config.block_size
        self.states = {}
        self.slots, self.goals, self.in_flight, self.seen = {}, {}, deque(), Counter()

    def arrive(self):
        """Adds a random group, if it is one that fits when it is alone."""
        rng, scheduler, groups = self.rng, self.scheduler, self.config.groups
        prompt = [0] * rng.randrange(20) + rng.choices((0, 1), k=rng.randint(1, 12))
        width, longest = rng.choice((1, 1, 2, 3)), len(prompt) + rng.randint(1, 20)
        bidirectional = rng.choice((0, 0, rng.randrange(len(prompt)))) if groups == (FULL,) else 0
        bidirectional = 0 if self.config.num_states else bidirectional
        source = [7] * rng.choice((2, 2, rng.randint(1, 9))) if CROSS in groups else []
        roles = [0] * rng.randrange(len(prompt)) + [rng.choice((0, 0, 0, 1))]
        needed = self.config.blocks_needed(longest, width, len(prompt) - 1, len(source))
        if needed > self.config.num_blocks:
            return
        if width > min(scheduler.max_num_seqs, scheduler.max_num_tokens):
            return
        inputs = PromptInputs(prompt, source, bidirectional, {"r": listed(roles)})
        sequences = [Sequence(prompt.copy()) for _ in range(width)]
        self.goals[group := SequenceGroup(sequences, inputs, rng.choice((0, 0, 0, -1, 1)))] = (
            longest
        )
        scheduler.add(group)

    def abort(self):
        if self.goals:
            group = self.rng.choice(list(self.goals))
            self.scheduler.remove(group)
            del self.goals[group]

    def step(self):
        while len(self.in_flight) < self.depth and (step := self.scheduler.schedule()).chunks:
            self.in_flight.append((step, self.submit(step)))
        assert self.in_flight or not self.goals
        if self.in_flight:
            self.finish(*self.in_flight.popleft())

    def submit(self, step):
        sources = sum(len(group.prompt.source) for group in step.to_encode)
        assert step.num_tokens == sources + sum(end - start for _, _, start, end in step.chunks)
        unsplit = max(
            len(c.group.prompt.source) + c.group.prompt.bidirectional for c in step.chunks
        )
        assert step.num_tokens - unsplit <= self.scheduler.max_num_tokens
        assert len(step.chunks) <= self.scheduler.max_num_seqs
        ready = [chunk for chunk in step.chunks if chunk.end == len(chunk.sequence.tokens)]
        for group, sequence, _, end in ready:
            assert set(group.sequences) <= {chunk.sequence for chunk in ready}
            if self.mode == "drafts":
                wanted = min(self.rng.randrange(5), self.goals[group] - end - 1)
                room = self.scheduler.cache.allocate_lookahead(sequence, wanted)
                step.draft_tokens[sequence] = self.rng.choices((0, 1), k=room)
        self.run(step, flatten_step(step, self.config))
        for group, sequence, _, end in ready if self.mode == "ahead" else ():
            if end + 1 < self.goals[group]:
                sequence.tokens.append(self.rng.randrange(2))
        return ready

    def run(self, step, record):
        """Uses only the record to find slots, and the step to know what they should hold."""
        size, sources = self.size, [source for source, _ in record.block_copies]
        assert not set(sources) & {target for _, target in record.block_copies}
        self.seen["copies"] += len(sources)
        for source, target in record.block_copies:
            for offset in range(size):
                self.slots[target * size + offset] = self.slots.get(source * size + offset)
        if step.to_encode:
            owners = [group for group in step.to_encode for _ in group.prompt.source]
            self.slots |= zip(record.encoder_input.slots[0], owners, strict=True)
        texts = [one.tokens + step.draft_tokens.get(one, []) for _, one, _, _ in step.chunks]
        rows = list(zip(step.chunks, texts, record.query_starts, record.seq_lens, strict=False))
        if self.config.num_states:
            self.run_recurrent(record, rows)
        for at, slots in enumerate(record.slots):
            assert len(set(slots)) == len(slots)
            for (group, _, start, _), text, first_row, end in rows:
                assert start == 0 or start >= group.prompt.bidirectional
                assert end >= group.prompt.bidirectional
                assert record.token_ids[first_row : first_row + end - start] == text[start:end]
                for row, position in enumerate(range(start, end), first_row):
                    self.slots[slots[row]] = self.kv(at, group, text, position)
        for at, (spec, tables) in enumerate(
            zip(self.config.groups, record.block_tables, strict=True)
        ):
            for ((group, _, start, _), text, _, end), table in zip(rows, tables, strict=True):
                first = max(0, start + 1 - spec.window) if spec.window else 0
                for position in (
                    range(len(group.prompt.source)) if spec == CROSS else range(first, end)
                ):
                    held = self.slots[table[position // size] * size + position % size]
                    assert held == (group if spec == CROSS else self.kv(at, group, text, position))

    def run_recurrent(self, record, rows):
        targets = [slot for slot in record.state_targets if slot != NO_STATE]
        assert len(set(targets)) == len(targets)
        assert not set(targets) & set(record.state_sources)
        for ((group, _, start, _), text, first_row, end), source in zip(
            rows, record.state_sources, strict=True
        ):
            assert self.states.get(source) == (
                self.kv(0, group, text, start - 1) if start else None
            )
            for position, target in zip(
                range(start, end), record.state_targets[first_row:], strict=False
            ):
                if target != NO_STATE:
                    self.states[target] = self.kv(0, group, text, position)

    def kv(self, cache_group, group, tokens, position):
        prompt = group.prompt
        seen = max(position + 1, prompt.bidirectional)
        roles = list(map(prompt.marks["r"].at, range(seen)))
        return cache_group, prompt.source, prompt.bidirectional, position, tokens[:seen], roles

    def finish(self, step, ready):
        rng, scheduler = self.rng, self.scheduler
        self.seen["ended in flight"] += sum(
            not chunk.sequence.block_tables for chunk in step.chunks
        )
        scheduler.commit(step)
        ends = {chunk.sequence: chunk.end for chunk in ready}
        for group in dict.fromkeys(chunk.group for chunk in ready if chunk.group in self.goals):
            assert group.is_running, "a group must not be preempted in flight"
            end = ends[group.sequences[0]]
            if self.mode == "plain" and len(group.sequences) > 1 and rng.random() < 0.3:
                scheduler.fork_sequences(
                    group, rng.choices(group.sequences, k=len(group.sequences))
                )
            going = []
            for sequence in group.sequences:
                end = ends.get(sequence, end)
                if (draft := step.draft_tokens.get(sequence)) is not None:
                    sequence.tokens += draft[: (accepted := rng.randint(0, len(draft)))]
                    scheduler.commit_accepted(group, sequence, accepted)
                    self.seen["accepted"] += accepted
                    end += accepted
                if end + 1 < self.goals[group] and rng.random() > 0.03:
                    sequence.tokens += [] if self.mode == "ahead" else [rng.randrange(2)]
                    going.append(sequence)
            if not scheduler.fork_sequences(group, going):
                del self.goals[group]

    def audit(self):
        cache = self.scheduler.cache
        sequences = [sequence for group in self.goals for sequence in group.sequences]
        tables = [blocks for sequence in sequences for blocks in cache.held_blocks(sequence)]
        assert cache.pool.ref_counts == Counter(block for blocks in tables for block in blocks)
        held = Counter(slot for sequence in sequences for slot in sequence.states.values())
        assert held == (cache.states.pool.ref_counts if cache.states else {})


@pytest.mark.parametrize("kinds", CACHES)
def test_every_step_reads_the_right_kv_no_block_leaks_and_every_request_ends(kinds):
    seen, groups = Counter(), CACHES[kinds]

    @settings(max_examples=100, derandomize=True, deadline=None, database=None)
    @given(seed=st.integers(0, 2**32))
    def simulate(seed):
        rng = random.Random(seed)
        mode = rng.choice(["plain", "plain", "ahead", "drafts"])
        stages = 1 if mode == "ahead" else rng.choice([1, 1, 2, 4])
        blocks, limits = rng.randint(1, 30 * len(groups)), (rng.randint(1, 8), rng.randint(1, 40))
        states = rng.randint(2, 30) if "recurrent" in kinds else 0
        scheduler = new_scheduler(
            *limits, stages, blocks, rng.randint(1, 8), groups, rng.random() < 0.7, states
        )
        world = Simulation(scheduler, rng, mode, 2 if mode == "ahead" else stages)
        for action in rng.choices([world.arrive, world.abort, world.step], [8, 1, 12], k=50):
            action()
            world.audit()
        for _ in range(10_000):
            if not (world.goals or world.in_flight):
                break
            world.step()
            world.audit()
        assert not any([world.goals, scheduler.running, scheduler.waiting])
        pool = scheduler.cache.pool
        assert sorted(pool.allocate() for _ in range(blocks)) == list(range(blocks))
        seen.update(world.seen, hits=scheduler.num_prefix_hit_tokens)
        seen.update(preemptions=scheduler.num_preemptions)

    simulate()
    assert len(seen) == 5
    assert min(seen.values()) > 20, seen


def add(scheduler, length, priority=0):
    tokens = random.Random(len(scheduler.waiting)).choices(range(99), k=length)
    scheduler.add(group := SequenceGroup([Sequence(tokens)], PromptInputs(tokens), priority))
    return group


def run_step(scheduler, finishing=False):
    """Gives each group's number of tokens. A sampled group grows by one token, or else ends."""
    scheduler.commit(step := scheduler.schedule())
    for group, sequence, _, end in step.chunks:
        if end == len(sequence.tokens):
            scheduler.remove(group) if finishing else sequence.tokens.append(0)
    return {group: end - start for group, _, start, end in step.chunks}


def test_decoding_shares_a_step_with_the_chunks_of_a_long_prompt():
    scheduler = new_scheduler(4, 10)
    short, long = add(scheduler, 2), add(scheduler, 20)
    steps = [run_step(scheduler) for _ in range(3)]
    assert steps == [{short: 2, long: 8}, {short: 1, long: 9}, {short: 1, long: 3}]


def test_a_short_prompt_is_served_at_once_behind_longer_ones():
    scheduler = new_scheduler(8, 64)
    long = add(scheduler, 2000)
    assert run_step(scheduler) == {long: 64}
    _, medium, short = (add(scheduler, length) for length in (2000, 500, 2))
    assert run_step(scheduler) == {long: 32, medium: 30, short: 2}


def test_no_number_of_short_prompts_starves_a_long_one_or_the_next_in_line():
    scheduler = new_scheduler(64, 64)
    first, second = add(scheduler, 640), add(scheduler, 640)
    for _ in range(2 * 640 // 32 + 1):
        for _ in range(20):
            add(scheduler, 4)
        run_step(scheduler, finishing=True)
    assert not {first, second} & {*scheduler.running, *scheduler.waiting}


def test_prompts_of_like_length_go_in_turn_so_that_the_second_can_reuse_the_first():
    scheduler = new_scheduler(8, 64)
    first, _ = add(scheduler, 200), add(scheduler, 180)
    assert run_step(scheduler) == {first: 64}


def test_priority_decides_who_is_admitted_and_who_is_preempted():
    scheduler = new_scheduler(2, 64, blocks=2)
    low, usual = add(scheduler, 3, priority=1), add(scheduler, 3)
    urgent = add(scheduler, 3, priority=-1)
    assert list(run_step(scheduler)) == [urgent, usual]
    scheduler.remove(usual)
    assert list(run_step(scheduler)) == [urgent, low]
    scheduler.remove(urgent)
    later = add(scheduler, 4)
    assert list(run_step(scheduler)) == [later, low]
    assert list(run_step(scheduler)) == [later]
    assert (scheduler.waiting, scheduler.num_preemptions) == ([low], 1)


def test_an_urgent_prompt_that_does_not_fit_yet_holds_up_no_running_one():
    scheduler = new_scheduler(8, 64, blocks=70)
    running = add(scheduler, 250)
    run_step(scheduler)
    add(scheduler, 250, priority=-1), add(scheduler, 4)
    assert run_step(scheduler) == {running: 64 - 4}  # less what it leaves to the short one


def test_waiting_prompts_are_not_looked_up_again_in_every_step():
    scheduler = new_scheduler(64, 8, caching=True)
    for _ in range(30):
        add(scheduler, 400)
    cache = scheduler.cache
    with mock.patch.object(cache, "find_prefix", wraps=cache.find_prefix) as find_prefix:
        for _ in range(40):
            run_step(scheduler)
    assert find_prefix.call_count == 30 + 1


def test_the_stages_get_even_shares():
    scheduler = new_scheduler(16, 64, stages=3)
    for _ in range(8):
        add(scheduler, 2)
    assert [len(scheduler.schedule().chunks) for _ in range(4)] == [3, 3, 2, 0]


def test_a_sliding_window_holds_only_its_own_blocks():
    scheduler = new_scheduler(1, 16, groups=(FULL, WIDE))
    add(scheduler, 400)
    for _ in range(400 // 16):
        run_step(scheduler)
    assert len(scheduler.cache.pool.ref_counts) == 400 // 4 + 8 // 4


def test_the_pool_reuses_touched_blocks_first_and_evicts_the_oldest_last():
    pool = BlockPool(4)
    old, new, blank = (pool.allocate() for _ in range(3))
    for block, key in ((old, b"old"), (new, b"new")):
        pool.cache(block, key)
        pool.release([block])
    pool.release([blank])
    assert [pool.allocate() for _ in range(3)] == [blank, 3, old]
    assert (pool.find(b"old"), pool.find(b"new")) == (None, new)
