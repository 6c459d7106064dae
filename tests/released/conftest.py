from tests.cli.conftest import polyrail

__all__ = ["polyrail"]
