"""The general backend: transformers' own module, with our attention, cache and linear ops in it.

Importing transformers takes seconds, so these files import it only once such a model is opened.
"""
