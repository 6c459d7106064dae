"""Vetoes a kernel that fails its check, and remembers every verdict."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields

from polyrail.devices.checking.process import CheckProcess
from polyrail.devices.checking.run import KernelCheck, Outcome, run_check
from polyrail.devices.contract import Device
from polyrail.errors import DeviceError
from polyrail.ops import Op, OpRegistry, dtype_name
from polyrail.ops.cases.at_settings import cases_for

logger = logging.getLogger(__name__)

KIND = "checks"
COMMON_FIELDS = {field.name for field in fields(Op)}


class KernelChecker:
    """Is the `veto` of a registry, so a kernel that fails gives way to the next tier."""

    def __init__(self, registry: OpRegistry) -> None:
        self.vetoes: dict[str, str] = {}
        """The reasons of all ranks, by the kernel's provider and subject."""
        self._device: Device = registry.device
        self._kernels, self._dtype = list(registry.kernels), registry.dtype
        self._outcomes: dict[str, Outcome] = {}
        self._process: CheckProcess | None = None
        self._has_child_access, self._keeps_process = True, False
        self._num_run = 0

    def __call__(self, op: Op, kernel: Op) -> str | None:
        """`kernel` is an implementation of the contract `op`. Returns why it must not be used."""
        if kernel.provider == "torch" or not cases_for(op):  # such a kernel is the reference
            return None
        subject = f"{describe(op)} in {dtype_name(self._dtype)}"
        name = f"{kernel.provider} {subject}"
        if name in self.vetoes:
            return self.vetoes[name]
        check = KernelCheck(op, self._dtype, tuple(self._locate(kernel)))
        key = f"{kernel.provider} {check}"
        if key not in self._outcomes:
            if record := self._device.store.get(KIND, key):
                self._outcomes[key] = Outcome(record.get("fault"))
            else:
                self._num_run += 1
                logger.info("Checking kernel %d: %s", self._num_run, name)
                self._outcomes[key] = outcome = self._run(check)
                if outcome.is_conclusive:
                    save_verdict(self._device, key, subject, kernel.provider, outcome.fault)
        if fault := self._outcomes[key].fault:
            self.vetoes[name] = f"it failed its check on this card: {fault}"
        return self.vetoes.get(name)

    def adopt(self, by_rank: list[dict[str, str]]) -> bool:
        """Takes over every rank's `vetoes`. Returns whether any rank has had to."""
        differ = any(vetoes.keys() != self.vetoes.keys() for vetoes in by_rank)
        for rank, vetoes in enumerate(by_rank):
            others = {name: f"on rank {rank}, {reason}" for name, reason in vetoes.items()}
            self.vetoes = others | self.vetoes
        return differ

    @contextmanager
    def one_process(self) -> Iterator[None]:
        """The checks inside the block share a child process, whose memory is freed at the end."""
        self._keeps_process = True
        try:
            yield
        finally:
            self._keeps_process = False
            self._end_process()

    def _run(self, check: KernelCheck) -> Outcome:
        if self._process is None and self._has_child_access:
            try:
                self._process = CheckProcess(self._device)
            except DeviceError as error:
                self._has_child_access = False
                # A log record that held the error would keep the model alive, by its traceback.
                cause = str(error)
                logger.info(
                    "Checking in this process, since no other can open the device: %s", cause
                )
        if self._process is None:
            return run_check(self._device, check)
        outcome = None
        try:
            return (outcome := self._process.run(check))
        finally:
            # A kernel that has failed may have left the process's memory or context in any state.
            if outcome != Outcome(None) or not self._keeps_process:
                self._end_process()

    def _end_process(self) -> None:
        if self._process:
            self._process.close()
        self._process = None

    def _locate(self, kernel: Op) -> Iterator[tuple[int, str]]:
        if type(kernel) in self._kernels:
            yield self._kernels.index(type(kernel)), type(kernel).__name__
        for field in fields(kernel):
            if isinstance(nested := getattr(kernel, field.name), Op):
                yield from self._locate(nested)


def save_verdict(device: Device, key: str, subject: str, provider: str, fault: str | None) -> None:
    device.store.put(KIND, key, {"subject": subject, "provider": provider, "fault": fault})


def describe(op: Op) -> str:
    """The op's name, with its settings that are numbers or words and are not defaults."""
    settings = (
        f"{field.name}={value:g}" if isinstance(value, float) else f"{field.name}={value}"
        for field in fields(op)
        if isinstance(value := getattr(op, field.name), int | float | str)
        and value != field.default
        and field.name not in COMMON_FIELDS
    )
    listed = ", ".join(settings)
    return f"{op.name} ({listed})" if listed else op.name
