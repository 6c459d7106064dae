"""The engine: its API, requests, scheduling, execution and sampling. It names no vendor."""
