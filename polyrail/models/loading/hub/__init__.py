"""Resolves a model's name, which is a folder or a repository on a hub, to local files."""

from polyrail.models.loading.hub.resolve import ModelFiles, fetch, fetch_adapter, open_model

__all__ = ["ModelFiles", "fetch", "fetch_adapter", "open_model"]
