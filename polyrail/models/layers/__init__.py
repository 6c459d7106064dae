"""The layers and blocks that families are built from."""
