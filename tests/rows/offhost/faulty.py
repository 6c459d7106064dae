"""Off-host devices with planted faults. A child process imports them too, to run their checks."""

import os
import signal

import torch

from polyrail import ops
from tests import offhost
from tests.rows.offhost.conftest import Captured


class Tier(ops.Op):
    @property
    def provider(self):
        return type(self).__name__


class RightNorm(Tier, ops.Norm):
    def __call__(self, x, residual, weight, bias):
        if getattr(offhost.runtime, "is_ruined", False):
            raise RuntimeError("an earlier call made an illegal memory access")
        return super().__call__(x, residual, weight, bias)


class WrongNorm(Tier, ops.Norm):
    """It is wrong only with a real model's epsilon, which no conformance case has."""

    def __call__(self, x, residual, weight, bias):
        normed, total = super().__call__(x, residual, weight, bias)
        return normed * 1.01 if self.eps < 0.01 else normed, total


class RuinousNorm(Tier, ops.Norm):
    def __call__(self, x, residual, weight, bias):
        offhost.runtime.is_ruined = True
        raise RuntimeError("an illegal memory access was encountered")


class SignalledNorm(Tier, ops.Norm):
    def __call__(self, x, residual, weight, bias):
        os.kill(os.getpid(), signal.SIGTERM)


class CrashingRope(Tier, ops.Rope):
    def __call__(self, q, k, angles):
        os._exit(134)


class TunedLinear(Tier, ops.Linear):
    """Its candidates are a default, a faster one, and two that would be faster still if right."""

    def __call__(self, x, weight, bias):
        def run(candidate):
            self.device.last_candidate = candidate
            if candidate == "raises":
                raise RuntimeError("too much shared memory")
            return ops.Linear.__call__(self, x, weight, bias) * (2 if candidate == "wrong" else 1)

        subject = f"linear of {self.in_features} x {self.out_features}"
        return run(self.device.tuner.choose(subject, {name: name for name in SECONDS}, run))


SECONDS = {"default": 4e-6, "fast": 3e-6, "wrong": 2e-6, "raises": 1e-6}


class Careful(Captured):
    name = "careful"
    checks_kernels = warms_up = True
    first_tier = ()

    def kernels(self):
        return [*self.first_tier, *super().kernels()]

    def measure(self, call):
        call()
        return SECONDS[self.last_candidate]


class Faulty(Careful):
    first_tier = (RuinousNorm, WrongNorm, RightNorm, CrashingRope)


class Signalled(Careful):
    first_tier = (SignalledNorm,)


class Hungry(Tier, ops.Embed):
    """Like torch's allocator, the runtime keeps what this op takes until its cache is emptied."""

    BYTES_A_TOKEN = 1_000_000

    def __call__(self, ids, table):
        runtime = offhost.runtime
        if len(ids) * self.BYTES_A_TOKEN > runtime.TOTAL_MEMORY:
            raise torch.OutOfMemoryError("offhost out of memory")
        runtime.cached_bytes = max(runtime.cached_bytes, len(ids) * self.BYTES_A_TOKEN)
        return super().__call__(ids, table)
