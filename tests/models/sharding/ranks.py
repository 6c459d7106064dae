"""Runs a model's ranks as threads of this process, which costs far less than workers do."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from copy import deepcopy
from dataclasses import replace
from types import SimpleNamespace

import torch

from polyrail import ops
from polyrail.core.execution.graphs import GraphCache
from polyrail.devices import Claim
from polyrail.devices.cpu.device import Cpu
from polyrail.models.batch import Batch
from polyrail.models.decoder import EncoderDecoder
from polyrail.models.loading.loader import ModelSource, load
from polyrail.models.quantized.swap import swap_ops
from polyrail.models.sharding import shard
from polyrail.ops.recurrent import NO_STATE

PATIENCE = 120
BLOCK = 32
PROMPT = [5, 23, 1, 17, 3, 22, 9, 1, 14]
DECODED = 3
"""The first runs plainly, the second is recorded, and the third is replayed."""
DONE = SimpleNamespace(wait=lambda: None)


class ThreadGroup:
    """Stands for a process group."""

    def __init__(self, rank, offers, barrier):
        self.rank, self.size = lambda: rank, lambda: len(offers)
        self._offers, self.barrier = offers, barrier
        self.exchanged = []

    def _from_all(self, kind, mine):
        self.exchanged.append((kind, *mine.shape))
        self._offers[self.rank()] = mine.clone()
        self.barrier.wait(PATIENCE)
        offers = list(self._offers)
        self.barrier.wait(PATIENCE)
        return offers

    def allreduce(self, tensors):
        tensors[0].copy_(sum(self._from_all("sum", tensors[0])))
        return DONE

    def allgather(self, targets, tensors):
        for target, offer in zip(targets[0], self._from_all("gather", tensors[0]), strict=True):
            target.copy_(offer)
        return DONE


def thread_peers(size, one_host=True):
    offers, barrier = [None] * size, threading.Barrier(size)
    return [ops.Peers(ThreadGroup(rank, offers, barrier), one_host) for rank in range(size)]


def on_each(peers, run):
    """What `run(peers of a rank)` gives on each. A rank that fails releases the others."""
    failures = []

    def guarded(mine):
        try:
            return run(mine)
        except BaseException as error:
            failures.append(error)
            mine.close()
            mine.group.barrier.abort()

    with ThreadPoolExecutor(len(peers)) as pool:
        results = list(pool.map(guarded, peers))
    if failures:
        raise failures[0]
    return results


class Model:
    def __init__(self, folder, quantization=None, dtype=torch.float32, random=False):
        source = ModelSource(str(folder), "huggingface")
        self.weights, _ = source.random_weights() if random else source.stored_weights()
        self.skeleton, self.dtype = source.model, dtype
        swap_ops(self.skeleton, quantization, self.weights.quantized)
        last = self.skeleton.vocab_size - 1
        self.layout = self.skeleton.layout([*PROMPT, last // 2, last], {})
        self.tokens = [*(self.layout.tokens or [2]), last // 3, last, 0]

    def log_probs(self, tp=1, pp=1, one_host=True, reference=False):
        """After each token, on each rank of the first stage. It leaves all ranks in `stages`."""
        self.stages, handed = [], [None] * tp
        with ExitStack() as devices:
            cpus = [devices.enter_context(closing(Cpu(Claim(threads=1)))) for _ in range(tp)]
            for stage in range(pp):
                peers = thread_peers(tp, one_host and tp == 2)  # more would spin on the GIL
                ranks = [Rank(self, mine, stage, pp, cpus[mine.rank]) for mine in peers]
                self.stages.append(ranks)

                def run(mine, ranks=ranks, handed=handed):
                    return ranks[mine.rank].run(handed[mine.rank], reference)

                handed = on_each(peers, run)
            first = self.stages[0]
            peers = [rank.peers for rank in first]
            return on_each(peers, lambda mine: first[mine.rank].score(handed[mine.rank][1]))

    def assert_as_on_one_rank(self, *layouts, tolerance=1e-4, **how):
        (expected,) = self.log_probs()
        assert expected.std() > 0.01
        for tp, pp in layouts:
            found, *others = self.log_probs(tp, pp, **how)
            assert (found - expected).abs().max() <= tolerance, f"tp {tp}, pp {pp}"
            assert all(torch.equal(found, other) for other in others)


class Rank:
    def __init__(self, whole, peers, stage, stages, cpu):
        self.whole, self.peers, self.model = whole, peers, deepcopy(whole.skeleton)
        self.cpu = cpu
        shard(self.model, peers, stage, stages)

    @torch.inference_mode()
    def run(self, handed, reference):
        """All steps of one sequence, from and to the encoder's output and the tokens' streams."""
        model, layout, tokens = self.model, self.whole.layout, self.whole.tokens
        (encoded, streams), cpu = handed or (None, None), self.cpu
        self.registry = cpu.registry(self.whole.dtype, reference)
        load(model, self.whole.weights, self.registry, cpu.torch_device, BLOCK)
        caches = {}
        for layers in model.cached_layers():
            op = layers[0].op
            caches |= dict.fromkeys(layers, cpu.new_cache(op.cache_shape(2), op.cache_dtype))
        caches = {layer: caches[layer.kv_source] for layer in caches}
        for layer in model.recurrent_layers():
            caches[layer] = cpu.new_cache((len(tokens) + 1, layer.op.state_size), torch.float32)
        if isinstance(model, EncoderDecoder):
            sources = _batch(layout.source, 0, len(layout.source), caches, block=1)
            encoded = model.encode(replace(sources, handed=encoded)).clone()

        known = len(tokens) - DECODED
        results = [model(self._step(0, known, caches, streams)).clone()]
        self.graphs = GraphCache(model, cpu.recorder)
        batch = self._step(known, known + 1, caches, streams)
        for place in range(known, len(tokens)):
            step = self._step(place, place + 1, caches, streams)
            for target, values in zip(_tensors(batch), _tensors(step), strict=True):
                target.copy_(values)
            batch.rows.host_lengths[:] = step.rows.host_lengths
            results.append(self.graphs.forward(batch).clone())
        return encoded, torch.cat(results)

    @torch.inference_mode()
    def score(self, hidden):
        return self.model.logits(hidden).log_softmax(-1)

    def _step(self, start, end, caches, streams):
        layout = self.whole.layout
        batch = _batch(self.whole.tokens, start, end, caches, block=0)
        batch.handed = None if streams is None else streams[start:end].clone()
        batch.rows.prefixes = _indices([layout.bidirectional])
        batch.marks = {
            name: torch.tensor([mark.at(place) for place in range(start, end)], dtype=mark.dtype)
            for name, mark in layout.marks.items()
        }
        if length := len(layout.source):
            keys = {"lengths": _indices([length]), "host_lengths": [length]}
            batch.cross = replace(batch.rows, **keys, block_tables=_indices([[1]]))
        return batch


def _indices(values):
    return torch.tensor(values, dtype=torch.int32)


def _batch(tokens, start, end, caches, block):
    places, starts = _indices(range(start, end)), [0, end - start]
    rows = ops.AttentionMetadata(
        _indices(starts), _indices([end]), starts, [end], _indices([[block]])
    )
    rows.slots = places + block * BLOCK
    rows.state_sources, rows.state_targets = _indices([start or NO_STATE]), places + 1
    return Batch(_indices(tokens[start:end]), places, rows, caches)


def _tensors(batch):
    changing = batch.ids, batch.positions, batch.rows.lengths, batch.rows.slots, batch.handed
    changing += batch.rows.state_sources, batch.rows.state_targets
    return [one for one in changing if one is not None] + list(batch.marks.values())
