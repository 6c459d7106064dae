"""Registers the commands, and turns every failure into one line of text and an exit status."""

import os
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Parameter, UnknownOptionError, UnusedCliTokensError

from polyrail.cli.bench.command import bench
from polyrail.cli.chat import chat
from polyrail.cli.devices import devices
from polyrail.cli.embed import embed
from polyrail.cli.eval import evaluate
from polyrail.cli.generate import generate
from polyrail.cli.quantize import quantize
from polyrail.cli.serve import serve
from polyrail.cli.serve_spellings import serve_words
from polyrail.cli.spellings import respell
from polyrail.cli.terminal import note, standard_streams
from polyrail.errors import PolyrailError
from polyrail.interrupts import Terminated

FAILED, USAGE_ERROR = 1, 2
INTERRUPTED, PIPE_CLOSED, TERMINATED = 130, 141, 143  # as a shell reports death by those signals

app = App(
    name="polyrail",
    help="One engine for running language models on any hardware.",
    default_parameter=Parameter(negative=()),
    print_error=False,
    exit_on_error=False,
    suppress_keyboard_interrupt=False,
    result_action="return_value",
)
app.command(generate, sort_key=0)
app.command(chat, sort_key=1)
app.command(embed, sort_key=2)
app.command(serve, sort_key=3)
app.command(bench, sort_key=4)
app.command(evaluate, name="eval", sort_key=5)
app.command(quantize, sort_key=6)
app.command(
    "polyrail.cli.train:train",
    name="train",
    help="Fine-tune, align or pretrain a model.",
    sort_key=7,
)
app.command(devices, sort_key=8)


def main(arguments: Sequence[str] | None = None) -> int:
    status = _run(arguments)
    distributed = sys.modules.get("torch.distributed")
    if (
        arguments is None
        and distributed
        and distributed.is_available()
        and distributed.is_initialized()
    ):
        # A training rank that has stopped early still has its backend's threads. One that frees a
        # tensor during Python's shutdown would abort the process, and hide this status.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    return status


def _run(arguments: Sequence[str] | None) -> int:
    # torch autoloads vendors' packages, and one that lacks its driver would break `import torch`.
    # Each device plugin imports its vendor's package itself.
    os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    try:
        with standard_streams():
            words = list(sys.argv[1:] if arguments is None else arguments)
            if words[:1] == ["serve"]:
                words[1:] = serve_words(words[1:])
            app(respell(words))
    except CycloptsError as error:
        note(f"error: {_usage_error(error)}")
        return USAGE_ERROR
    except BrokenPipeError:
        _discard_output()
        return PIPE_CLOSED
    except PolyrailError as error:
        note(f"error: {error}")
        return FAILED
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        note(f"error: {place}{error.strerror or error}.")
        return FAILED
    except KeyboardInterrupt as interrupt:
        return TERMINATED if isinstance(interrupt, Terminated) else INTERRUPTED
    return 0


def _usage_error(error: CycloptsError) -> str:
    if isinstance(error, UnusedCliTokensError) and error.unused_tokens:
        return (
            f"{error.unused_tokens[0]!r} follows no flag that takes it. "
            "Quote a value that has spaces, and join a list with commas."
        )
    if isinstance(error, UnknownOptionError):
        # Remove the `=value` part, so that cyclopts can suggest a similar flag.
        error.token = error.token.evolve(value=error.token.value.partition("=")[0])
    return str(error)


def _discard_output() -> None:
    """Python flushes stdout as it exits, and would complain of the closed pipe again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
