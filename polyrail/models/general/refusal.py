"""How the general backend refuses a model."""

from collections.abc import Iterator
from contextlib import contextmanager

from polyrail.errors import ModelError, PolyrailError, first_line, is_out_of_memory
from polyrail.models.config import Config


class UnsupportedError(Exception):
    """Its message is a clause that says what the model does, such as "it has an encoder"."""


@contextmanager
def refusing(config: Config, activity: str) -> Iterator[None]:
    """Turns whatever goes wrong in transformers' code into an error that names the model's type."""
    try:
        yield
    except UnsupportedError as error:
        raise refusal(config, str(error)) from None
    except Exception as error:
        if isinstance(error, PolyrailError | MemoryError) or is_out_of_memory(error):
            raise
        raise refusal(config, f"{activity} failed ({first_line(error)})") from error


def refusal(config: Config, reason: str) -> ModelError:
    return ModelError(
        f"{config.source}: the model_type {config.values.get('model_type')!r} is not supported by "
        f"the general backend, because {reason}. It can run only as a family of Polyrail's own."
    )
