"""Checks each kernel against its reference, the first time that it meets a card and a shape."""
