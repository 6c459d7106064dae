"""Proves a device against the CPU reference, offline. `suite` holds the same checks for pytest."""

from polyrail.testing.check import Check, Result, Trial
from polyrail.testing.plan import all_checks, check_device, open_trials

__all__ = ["Check", "Result", "Trial", "all_checks", "check_device", "open_trials"]
