"""Text to ids and ids to bytes: a file for each library that does it."""
