"""Structured output: a grammar is written for a request, compiled, and matched token by token."""
