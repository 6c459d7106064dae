"""Chooses among a kernel's candidates, such as tile sizes, by timing them on the device."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TypeVar

from torch import Tensor

from polyrail.devices.store import DeviceStore
from polyrail.errors import DeviceError, first_line, is_host_error, is_out_of_memory

logger = logging.getLogger(__name__)

T = TypeVar("T")

KIND = "tuning"
TOLERANCE = 3.2e-2
"""Two candidates may each be as far from the reference as bfloat16 allows, in opposite ways."""
LEAST_GAIN = 0.03
"""A smaller gain over the default could be noise, so the default stays."""


class Tuner:
    """Times candidates only inside `timing()`, so no request and no graph capture waits for it."""

    def __init__(
        self,
        open_store: Callable[[], DeviceStore],
        measure: Callable[[Callable[[], object]], float],
        synchronize: Callable[[], None],
        rounds: int = 1,
        may_be_fatal: bool = True,
    ) -> None:
        """The candidates are measured in turn, `rounds` times, and each one's best time counts.

        With `may_be_fatal`, a candidate is blamed if the process dies while it runs.
        """
        self._rounds, self._may_be_fatal = rounds, may_be_fatal
        self._open_store, self._measure, self._synchronize = open_store, measure, synchronize
        self._chosen: dict[str, str | None] = {}
        self._is_timing = self._is_checking = False
        self.enabled = False
        """Whether choices apply at all, those of earlier starts included."""

    def choose(
        self,
        subject: str,
        candidates: Mapping[str, T],
        run: Callable[[T], Tensor],
        own: str | None = None,
    ) -> T:
        """Returns the fastest candidate, or the first if `subject` has not been tuned.

        `subject` says in words what is chosen, with every size that the choice depends on. Round
        the sizes that vary between steps up to a power of two. `run` does the work with a given
        candidate, and may be called many times. A candidate is ruled out if it raises, or if its
        result differs from that of the first, which is the one that the kernel's check has run.
        If the first is another tier's kernel, `own` names one that the check must run too.
        """
        default = next(iter(candidates))
        if self._is_checking:
            other = candidates[own] if own and own != default else None
            if other is not None and not _agree(run(other), run(candidates[default])):
                raise DeviceError(f"the result of {own} differs from that of {default}")
            return candidates[default]
        if not self.enabled or len(candidates) == 1:
            return candidates[default]
        if subject not in self._chosen:
            self._chosen[subject] = (self._open_store().get(KIND, subject) or {}).get("chosen")
        if self._is_timing and self._chosen[subject] not in candidates:
            self._chosen[subject] = self._time(subject, candidates, run)
        return candidates.get(self._chosen[subject] or default, candidates[default])

    @contextmanager
    def timing(self) -> Iterator[None]:
        self._is_timing = True
        try:
            yield
        finally:
            self._is_timing = False

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Surrounds a kernel's check on first use, which must not depend on earlier choices."""
        self._is_checking = True
        try:
            yield
        finally:
            self._is_checking = False

    def _time(self, subject: str, candidates: Mapping[str, T], run: Callable[[T], Tensor]) -> str:
        logger.info("Tuning %s", subject)
        store, default = self._open_store(), next(iter(candidates))
        failures: dict[str, str] = (store.get(KIND, subject) or {}).get("failures", {})
        seconds: dict[str, float] = {}
        record = {"subject": subject, "seconds": seconds, "failures": failures}
        expected = run(candidates[default]).clone()
        self._synchronize()
        is_complete = True
        for label in (label for label in candidates if label not in failures):
            call, attempt = partial(run, candidates[label]), f"{subject} {label}"
            if label != default and store.was_fatal(attempt):
                failures[label] = "an earlier start died while it ran"
                continue
            try:
                with store.attempting(attempt) if self._may_be_fatal else nullcontext():
                    if label == default or _agree(call(), expected):
                        seconds[label] = self._measure(call)
                    else:
                        failures[label] = f"its result differs from that of {default}"
            except Exception as error:
                if is_out_of_memory(error) or is_host_error(error):  # not the candidate's fault
                    is_complete = False
                    continue
                failures[label] = first_line(error)
                store.put(KIND, subject, record)
                self._check_device_survived(subject, label)
        for label in [*seconds] * (self._rounds - 1):
            seconds[label] = min(seconds[label], self._measure(partial(run, candidates[label])))
        chosen = min(seconds, key=seconds.__getitem__, default=default)
        if default in seconds and seconds[chosen] > (1 - LEAST_GAIN) * seconds[default]:
            chosen = default
        if is_complete:  # or the next start tunes again
            store.put(KIND, subject, record | {"chosen": chosen})
        return chosen

    def _check_device_survived(self, subject: str, label: str) -> None:
        try:
            self._synchronize()
        except Exception as error:
            raise DeviceError(
                f"The device failed while it timed {label} for {subject} ({first_line(error)}). "
                "Start again: that candidate is now ruled out."
            ) from error


def _agree(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    actual, expected = actual.float(), expected.float()
    # Row by row, so that one large row cannot hide the others. A NaN fails the comparison.
    errors, sizes = (actual - expected).abs().sum(-1), expected.abs().sum(-1)
    return bool((errors <= TOLERANCE * sizes).all().cpu())
