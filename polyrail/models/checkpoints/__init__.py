"""A reader for each format of weights, and the rule that picks a model's files."""
