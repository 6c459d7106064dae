"""A device plugin for each kind of accelerator."""
