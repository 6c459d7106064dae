"""Kernels that several vendors share."""
