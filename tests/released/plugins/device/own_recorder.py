"""A device of contract 1 that is no `Accelerator`, with the least that a `Recorder` may have."""

import torch

from polyrail import ops
from polyrail.devices import Device, Probe, hookimpl


class Recorder:
    """It has no `ragged`, nor any attribute that came later."""

    granularity = 1
    replays = 0

    def __init__(self):
        self.queue = None

    def accepts(self, op):
        return op.provider == "queued"

    def begin(self):
        self.queue = []

    def end(self):
        queue, self.queue = self.queue, None

        def replay():
            Recorder.replays += 1
            for launch in queue:
                launch()

        return replay


def launch(op, reference, shape, *arguments):
    """Runs the reference now, or only queues it while a step is being recorded."""
    out = torch.empty(shape, dtype=op.activation_dtype)

    def run():
        out.copy_(reference(*arguments))

    if (queue := op.device.recorder.queue) is None:
        run()
    else:
        queue.append(run)
    return out


class Linear(ops.Linear):
    provider = "queued"

    def unsupported(self):
        return "it fuses no activation" if self.activation else None

    def __call__(self, x, weight, bias):
        return launch(self, super().__call__, (len(x), self.out_features), x, weight, bias)

    def lookup(self, ids, weight):
        return launch(self, super().lookup, (len(ids), self.in_features), ids, weight)


class Queued(Device):
    name = "queued"
    contract_version = 1
    priority = -1

    description = "the host, with a queue"
    torch_device = torch.device("cpu")
    dtypes = (torch.float32,)
    collective_backend = "gloo"

    @classmethod
    def probe(cls):
        return Probe(True, cls.description)

    def __init__(self, claim):
        self.recorder = Recorder()

    def free_memory(self):
        return 2**28

    def kernels(self):
        return [Linear]


@hookimpl
def polyrail_device():
    return Queued
