"""`polyrail chat`."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from polyrail.cli.answers import has_chat_template, load, stream
from polyrail.cli.flags import DEFAULT_ENGINE, DEFAULT_SAMPLING, EngineFlags, Model, SamplingFlags
from polyrail.cli.terminal import note
from polyrail.errors import ModelError, OptionError, PolyrailError

HELP = (
    "Enter sends a turn, and Alt-Enter adds a line. A pasted block is one turn.",
    "Up and Down recall earlier turns, and Ctrl-R searches them.",
    "Ctrl-C stops a reply, /clear starts again, and /exit or Ctrl-D leaves.",
)


def chat(
    *,
    model: Model,
    system: str | None = None,
    sampling: SamplingFlags = DEFAULT_SAMPLING,
    engine: EngineFlags = DEFAULT_ENGINE,
) -> None:
    """Talk with a model. If stdin is not a terminal, each of its lines is a turn.

    Args:
        system: The system message that opens the conversation.
    """
    if sampling.n != 1 or sampling.logprobs is not None or sampling.prompt_logprobs:
        raise OptionError(
            "chat shows one reply, as text. Use `polyrail generate` for --n and log-probabilities."
        )
    opening = [] if system is None else [{"role": "system", "content": system}]
    with load(model, engine) as loaded:
        if not has_chat_template(loaded):
            raise ModelError(
                f"{model} has no chat template. Use `polyrail generate`, or a model tuned for chat."
            )
        history = opening
        for turn in _typed_turns() if sys.stdin.isatty() else _piped_turns():
            if turn.strip() == "/exit":
                break
            if turn.strip() == "/clear":
                history = opening
            elif turn.strip() == "/help":
                for line in HELP:
                    note(line)
            elif turn.strip():
                asked = [*history, {"role": "user", "content": turn}]
                try:
                    with _deferred_interrupt() as interrupted:
                        reply = stream(loaded, loaded.prepare(asked, sampling), interrupted)
                except PolyrailError as error:
                    loaded.check_health()
                    note(f"error: {error} The turn was dropped; /clear drops the earlier ones too.")
                else:
                    history = [*asked, {"role": "assistant", "content": reply}]


def _piped_turns() -> Iterator[str]:
    return (line.removeprefix("\ufeff").rstrip("\r\n") for line in sys.stdin)


def _typed_turns() -> Iterator[str]:
    from polyrail.cli.line_editor import line_editor

    read_turn, reminder = line_editor(), f"{HELP[-1]} /help says more."
    note(reminder)
    while True:
        try:
            yield read_turn()
        except KeyboardInterrupt:
            # One meant for a reply that has just ended must not cost the conversation.
            note(reminder)
        except EOFError:
            return


@contextmanager
def _deferred_interrupt() -> Iterator[Callable[[], bool]]:
    """Ctrl-C only sets a flag, so that the part of the reply that was printed is kept."""
    pressed = threading.Event()
    previous = signal.signal(signal.SIGINT, lambda *_: pressed.set())
    try:
        yield pressed.is_set
    finally:
        signal.signal(signal.SIGINT, previous)
