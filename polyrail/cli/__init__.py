"""The `polyrail` command.

`--help` and a refused argument must not wait for torch, so whatever brings it in is imported
inside the function that needs it.
"""
