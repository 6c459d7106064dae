"""Shared layers, one short file for each family, and the reading of checkpoints."""
