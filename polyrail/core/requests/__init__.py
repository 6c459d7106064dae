"""Validates what users ask for, and holds each request's state while it runs."""
