"""The CI matrix: its runner, its rows and their helpers."""
