"""The engine: requests, scheduling, the step runner, sampling and text. It names no device."""
