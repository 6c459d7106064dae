"""Decides which tokens the next step computes.

There are no prefill and decode phases. A sequence has tokens that are known and tokens that are
scheduled, and one token budget closes the gap, in order of priority and then of arrival. Chunked
prefill, decoding and recomputation after preemption are all that one case.

A long prompt leaves up to half of its budget to later requests that are at most half as long. It
keeps the other half, so neither can starve the other. An encoder's source and tokens that attend to
one another in both directions cannot be split, so the last one in a step may overrun the budget.
"""

import math
from bisect import bisect_left, insort
from itertools import count, islice
from operator import attrgetter

from polyrail.core.scheduling.cache_manager import CacheManager
from polyrail.core.scheduling.sequence import Chunk, ScheduledStep, Sequence, SequenceGroup
from polyrail.models.prompt_inputs import PromptInputs

ORDER = attrgetter("order")


class Scheduler:
    """Every group finishes, provided that it would fit the cache and a step if it were alone.

    Several steps may be in flight. They must run, and be committed, in the order of `schedule`.
    """

    def __init__(
        self, cache: CacheManager, max_num_seqs: int, max_num_tokens: int, num_stages: int = 1
    ) -> None:
        self.cache, self.max_num_tokens = cache, max_num_tokens
        self.max_num_seqs = min(max_num_seqs, cache.config.max_num_seqs)
        self.waiting: list[SequenceGroup] = []
        self.running: list[SequenceGroup] = []
        self.num_preemptions = self.num_prefix_hit_tokens = 0
        self._num_stages, self._arrivals = num_stages, count()
        self._num_in_flight = 0
        self._must_preempt = False

    def add(self, group: SequenceGroup) -> None:
        group.order = group.priority, next(self._arrivals)
        insort(self.waiting, group, key=ORDER)

    def remove(self, group: SequenceGroup) -> None:
        """A step in flight may still write to its blocks, but their next user's step runs later."""
        self._dequeue(group)
        for sequence in group.sequences:
            self.cache.free(sequence)
        group.is_running, group.num_uncached = False, 0

    def restart(self, group: SequenceGroup, prompt: PromptInputs) -> None:
        """Has a group computed again with other token features. No step in flight may hold it."""
        self.remove(group)
        group.prompt = prompt
        for sequence in group.sequences:
            sequence.block_hashes.clear()
        insort(self.waiting, group, key=ORDER)

    def forget_cached(self) -> None:
        """Drops all that the model has computed, once its weights have changed."""
        for group in list(self.running):
            self.restart(group, group.prompt)
        self.cache.pool.discard_all()
        if self.cache.states:
            self.cache.states.pool.discard_all()

    def schedule(self) -> ScheduledStep:
        """The step has no chunks if nothing can run until a step in flight is committed."""
        step = ScheduledStep()
        if self._must_preempt and self._num_in_flight:
            return step
        candidates, max_running, max_admitted = self._candidates()
        self._must_preempt = False
        chunks, budget, max_pending, may_admit = step.chunks, self.max_num_tokens, math.inf, True
        states = self.cache.states  # With these, every chunk needs a new slot.
        for index, group in enumerate(candidates):
            if budget <= 0:
                break
            if len(chunks) >= (max_running if group.is_running else max_admitted):
                continue
            sequence = group.sequences[0]
            end = sequence.num_scheduled + 1
            fits = end == len(sequence.tokens) <= sequence.num_writable
            if fits and len(group.sequences) == 1 and not states:
                # Most of a busy step is this case: one new token, in a block that has room for it.
                # Chunk's own constructor would take as long as all the rest of it.
                chunks.append(tuple.__new__(Chunk, (group, sequence, end - 1, end)))
                sequence.num_scheduled, budget = end, budget - 1
                continue
            if not (group.is_running or may_admit):
                continue
            if not 0 < (pending := self._count_pending(group)) <= max_pending:
                continue
            if is_new := not group.is_running:
                if not (may_admit := self._admit(group, budget)):
                    continue
                step.admitted.append(group)
            share = budget - self._reserve_for_short(candidates, index, pending, budget)
            if share < budget:  # the rest is for short prompts only
                max_pending = pending // 2
            if pending > share:  # a pipeline balances only the sequences that are sampled
                max_running, max_admitted = max_running + 1, max_admitted + 1
            budget -= len(group.prompt.source) if is_new else 0
            preemptions = self.num_preemptions
            budget -= self._extend(step, group, share)
            if self._must_preempt:
                break
            may_admit &= preemptions == self.num_preemptions
        if states:
            states.reserve_snapshots(chunks)
        step.num_tokens = self.max_num_tokens - budget
        self._num_in_flight += bool(chunks)
        return step

    def commit(self, step: ScheduledStep) -> None:
        """Notes that the oldest step in flight has run."""
        self._num_in_flight -= 1
        size = self.cache.config.block_size
        for group, sequence, start, end in step.chunks:
            if not sequence.block_tables:  # it has ended, or been aborted, since it was scheduled
                continue
            if start // size == end // size and not self.cache.states:
                sequence.num_computed = end
            else:
                self.cache.commit(group, sequence, end)
            if end == group.shared_prefix_len:
                self._fork_from_first(group)

    def commit_accepted(self, group: SequenceGroup, sequence: Sequence, num_accepted: int) -> None:
        """Keeps the KV of draft tokens that the sequence now has, and frees that of the rest."""
        self.cache.commit(group, sequence, sequence.num_computed + num_accepted)
        self.cache.rollback(sequence)

    def fork_sequences(self, group: SequenceGroup, parents: list[Sequence]) -> list[Sequence]:
        """Replaces the group's sequences with one child for each entry of `parents`.

        A parent's first child is the parent itself. A group that is left empty is removed.
        """
        childless, children = dict.fromkeys(group.sequences), []
        for parent in parents:
            if parent in childless:
                del childless[parent]
                children.append(parent)
            else:
                child = Sequence(parent.tokens.copy(), block_hashes=parent.block_hashes.copy())
                self.cache.fork(parent, child)
                children.append(child)
        for sequence in childless:
            self.cache.free(sequence)
        group.sequences = children
        if not children:
            self.remove(group)
        return children

    def _candidates(self) -> tuple[list[SequenceGroup], int, int]:
        """The groups that may run, in order, and two limits on the step's number of sequences.

        A pipeline needs a step for each stage, so each step takes only a share of the sequences.
        Waiting groups raise the share only for admission: the cache may have no room for them.
        """
        if not self.waiting and self._num_stages == 1:
            return self.running.copy(), self.max_num_seqs, 0
        num_seqs = num_running = sum(group.num_seqs for group in self.running)
        candidates = self.running.copy()
        for group in self.waiting:
            if num_seqs + group.num_seqs > self.max_num_seqs:
                break
            num_seqs += group.num_seqs
            candidates.append(group)
        candidates.sort(key=ORDER)
        # A step that is to preempt has no such limit, or it might not get to the group in need.
        if self._num_stages == 1 or self._must_preempt:
            return candidates, num_seqs, num_seqs
        stages = self._num_stages
        return candidates, math.ceil(num_running / stages), math.ceil(num_seqs / stages)

    def _count_pending(self, group: SequenceGroup) -> int:
        """The tokens that must be computed before the group can be sampled."""
        if group.is_running:
            return sum(one.num_pending_tokens for one in group.sequences if one.block_tables)
        if not group.num_uncached:
            length = len(group.sequences[0].tokens)
            cached = self.cache.find_prefix(group, length - 1)
            group.num_uncached = len(group.prompt.source) + length - cached
        return group.num_uncached

    def _reserve_for_short(
        self, candidates: list[SequenceGroup], index: int, pending: int, budget: int
    ) -> int:
        """The part of the budget that a group with `pending` tokens leaves to shorter ones."""
        max_reserved, reserved = min(budget // 2, budget - candidates[index].num_seqs), 0
        if max_reserved <= 0 or pending <= budget - max_reserved:
            return 0
        for later in islice(candidates, index + 1, None):
            if (tokens := self._count_pending(later)) <= pending // 2:
                reserved += tokens
            if reserved >= max_reserved:
                return max_reserved
        return reserved

    def _admit(self, group: SequenceGroup, budget: int) -> bool:
        limit = len(group.sequences[0].tokens) - 1
        group.shared_prefix_len = 0
        if len(group.sequences) > 1:
            group.shared_prefix_len = limit = group.common_prefix_len()
        num_cached = self.cache.find_prefix(group, limit)
        # A group that is alone always fits, although a sliding window may need smaller chunks.
        is_alone = not self.running and not self._num_in_flight
        if not (is_alone or self.cache.can_admit(group, num_cached, budget)):
            return False
        if num_cached == group.shared_prefix_len and budget < len(group.sequences):
            return False
        self._dequeue(group)
        insort(self.running, group, key=ORDER)
        group.is_running, group.num_cached = True, num_cached
        self.cache.admit(group, num_cached)
        self._fork_from_first(group)
        self.num_prefix_hit_tokens += num_cached
        return True

    def _extend(self, step: ScheduledStep, group: SequenceGroup, budget: int) -> int:
        """Adds a running group's chunks to the step, and returns how many tokens they have."""
        while not self.cache.allocate(chunks := _plan_chunks(group, budget), step.block_copies):
            if self._num_in_flight:  # preempt only once they have finished, if still needed
                self._must_preempt = True
                return 0
            if len(self.running) == 1:
                assert budget > 1, "the request was checked to fit the cache"
                budget //= 2
            elif self._preempt_last() is group:
                return 0
        for chunk in chunks:
            chunk.sequence.num_scheduled = chunk.end
        step.chunks += chunks
        return sum(chunk.end - chunk.start for chunk in chunks)

    def _fork_from_first(self, group: SequenceGroup) -> None:
        """Once the first sequence has computed the shared prefix, the others start from there."""
        first = group.sequences[0]
        for sequence in group.sequences:
            if not sequence.block_tables and first.num_computed == group.shared_prefix_len:
                self.cache.fork(first, sequence)

    def _preempt_last(self) -> SequenceGroup:
        self.remove(group := self.running[-1])
        insort(self.waiting, group, key=ORDER)
        self.num_preemptions += 1
        return group

    def _dequeue(self, group: SequenceGroup) -> None:
        queue = self.running if group.is_running else self.waiting
        del queue[bisect_left(queue, group.order, key=ORDER)]


def _plan_chunks(group: SequenceGroup, budget: int) -> list[Chunk]:
    sequences = group.sequences
    if sequences[0].num_computed < group.shared_prefix_len:
        goals = [(sequences[0], group.shared_prefix_len)]
    elif sum(sequence.num_pending_tokens for sequence in sequences) <= budget:
        goals = [(sequence, len(sequence.tokens)) for sequence in sequences]
    else:  # The last tokens wait until they all fit, so that the group is sampled together.
        goals = [(sequence, len(sequence.tokens) - 1) for sequence in sequences]
    chunks = []
    for sequence, goal in goals:
        start = sequence.num_scheduled
        end = max(min(goal, start + budget), group.prompt.bidirectional)
        if group.prompt.has_bidirectional_images:
            end = _outside_images(group.prompt, start, end)
        if end > start and budget > 0:
            chunks.append(Chunk(group, sequence, start, end))
            budget -= end - start
    return chunks


def _outside_images(prompt: PromptInputs, start: int, end: int) -> int:
    """A chunk that would end inside an image stops before it, or else takes all of it."""
    for span in prompt.images:
        if span.start < end < span.end:
            return span.start if start < span.start else span.end
    return end
