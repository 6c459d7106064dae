import logging
import platform
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

import torch

from polyrail.devices import Claim, Device, Probe
from polyrail.devices.cpu.collectives import COLLECTIVES
from polyrail.devices.cpu.cores import pinned, share
from polyrail.devices.cpu.experts import EXPERTS
from polyrail.devices.cpu.host import free_memory, processor, usable_cpus
from polyrail.devices.cpu.kernels import KERNELS
from polyrail.devices.cpu.matmuls import MATMULS
from polyrail.devices.cpu.native import Native, are_kernels_installed, chosen_build
from polyrail.devices.cpu.recurrent import RECURRENT
from polyrail.devices.cpu.torch_threads import TORCH_THREADS
from polyrail.devices.cpu.tuning import MatmulTuner
from polyrail.devices.tuning import Tuner
from polyrail.ops import Op

logger = logging.getLogger(__name__)

TUNING_ROUNDS = 7
"""Other programs disturb a CPU, so the candidates take turns and each one's best time counts."""


class Cpu(Device):
    name = "cpu"
    contract_version = 1
    priority = 0

    cache_share = 0.25  # other programs live in the same memory
    cheap_rows = 8
    collective_backend = "gloo"
    torch_device = torch.device("cpu")

    @classmethod
    def probe(cls) -> Probe:
        return Probe(True, _describe(usable_cpus(), chosen_build()))

    def __init__(self, claim: Claim) -> None:
        self._cores, threads = share(claim)
        self.cache_share /= claim.ranks
        self.total_memory = free_memory() // claim.ranks
        build = chosen_build()
        self.description = _describe(threads, build)
        with self.confined():  # the kernels' threads inherit this CPU affinity
            self.native = self.recorder = Native(build, threads) if build else None
        self.matmul_tuner = self.native and MatmulTuner(self.native, self.tuner)
        self._torch_threads = TORCH_THREADS.claim(threads)

    def confined(self) -> AbstractContextManager[object]:
        return pinned(self._cores) if self._cores else nullcontext()

    def free_memory(self) -> int:
        return free_memory()

    def activation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        # Activations are far smaller than the weights, so keeping them in float32 costs almost
        # nothing.
        return torch.float32

    def torch_is_slow_in(self, dtype: torch.dtype) -> bool:
        # Measured with AVX2 alone, where oneDNN has no bfloat16 and torch falls back to loops.
        return dtype == torch.bfloat16 and self.native is not None and "avx2" in self.native.build

    def kernels(self) -> Sequence[type[Op]]:
        if self.native is None:
            logger.warning("The CPU has %s.", _why_no_kernels())
            return ()
        return (*KERNELS, *MATMULS, *EXPERTS, *RECURRENT, *COLLECTIVES)

    def identity(self) -> dict[str, str]:
        return super().identity() | {"processor": processor()}

    @cached_property
    def tuner(self) -> Tuner:
        return Tuner(
            lambda: self.store, _time_once, self.synchronize, TUNING_ROUNDS, may_be_fatal=False
        )

    def close(self) -> None:
        self.native = self.recorder = self.matmul_tuner = None
        TORCH_THREADS.release(self._torch_threads)


def _time_once(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _why_no_kernels() -> str:
    cure = (
        "they were compiled for another CPU, so reinstall Polyrail on this one"
        if are_kernels_installed()
        else "install a C++20 compiler, then reinstall Polyrail"
    )
    return f"no native kernels, so ops run on the slow torch references ({cure})"


def _describe(threads: int, build: str | None) -> str:
    kernels = f"{build} kernels" if build else _why_no_kernels()
    return f"{platform.machine()}, {threads} thread{'s' * (threads > 1)}, {kernels}"
