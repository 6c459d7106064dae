"""Reads the turns of `polyrail chat` from a terminal, with editing keys and history."""

import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

logger = logging.getLogger(__name__)


def line_editor() -> Callable[[], str]:
    keys = KeyBindings()

    @keys.add("enter")
    @keys.add("c-j")
    def send(event: KeyPressEvent) -> None:
        # Not every terminal marks a paste, but only then does more come in with the line break.
        if event.app.key_processor.input_queue:
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def add_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    output = create_output(sys.stdout if sys.stdout.isatty() else sys.stderr)
    session: PromptSession[str] = PromptSession(
        "> ", history=_history(), key_bindings=keys, output=output, prompt_continuation="  "
    )
    return session.prompt


def _history() -> History:
    try:
        state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
        (path := state / "polyrail/chat_history").parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)
    except (OSError, RuntimeError) as error:
        logger.warning("This chat's turns will not be saved (%s).", error)
        return InMemoryHistory()
    return FileHistory(path)
