"""Starts ranks, connects them and watches them, for inference and training alike."""
