"""The engine as programs use it: `Engine` and `AsyncEngine`."""
