"""Stand-ins for a device's tuner and graph recorder."""

from functools import partial
from types import SimpleNamespace

import torch

from polyrail.devices.kernels.triton.kernel import Kernel

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


class EveryCandidate:
    """A tuner that runs each candidate, keeps the results, and then chooses the first."""

    def __init__(self):
        self.results = {}

    def choose(self, subject, candidates, run):
        self.results = {label: run(candidate) for label, candidate in candidates.items()}
        return next(iter(candidates.values()))


def device_with(tuner, dtypes=DTYPES):
    return SimpleNamespace(torch_device=torch.device("cpu"), dtypes=dtypes, tuner=tuner)


class LaunchRecorder:
    """Like a graph, it replays launches with the grids and arguments that they first had."""

    granularity = 4

    def __init__(self, monkeypatch):
        self._launches = None
        self.replayed = []

        def launch(*arguments, launch=Kernel.launch, **constants):
            if self._launches is None:
                launch(*arguments, **constants)
            else:
                self._launches.append(partial(launch, *arguments, **constants))

        monkeypatch.setattr(Kernel, "launch", launch)

    def accepts(self, op):
        return op.provider == "triton" and op.capturable

    def begin(self):
        self._launches = []

    def end(self):
        launches, self._launches = self._launches, None

        def replay():
            for launch in launches:
                self.replayed.append(launch.args[1])
                launch()

        return replay
