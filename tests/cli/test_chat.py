import os
import pty
import signal
import termios

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.history import FileHistory
from prompt_toolkit.input import create_pipe_input

from polyrail.cli.line_editor import line_editor
from polyrail.core.engine.loop import EngineLoop
from polyrail.core.execution.executor import Executor
from polyrail.errors import DeviceError
from tests.server.servers import until

ONLY_A = ("--logit-bias", '{"97": 100}')


@pytest.fixture
def chat(polyrail, tiny):
    return lambda stdin, *words: polyrail(
        "chat", "--model", tiny, "--max-tokens", 5, *ONLY_A, *words, stdin=stdin
    )


def turns(submitted):
    return [[f"{one['role']}: {one['content']}" for one in prompt] for prompt, _ in submitted]


def test_each_turn_carries_the_earlier_ones(chat, submitted):
    run = chat(b"\xef\xbb\xbfone\r\n\n[bold]two\n", "--system", "Be brief.")
    assert (run.status, run.out, run.err) == (0, "aaaaa\naaaaa\n", "")
    assert turns(submitted) == [
        ["system: Be brief.", "user: one"],
        ["system: Be brief.", "user: one", "assistant: aaaaa", "user: [bold]two"],
    ]


def test_clear_keeps_only_the_system_message_and_exit_leaves(chat, submitted):
    chat(b"one\n/clear\ntwo\n/exit\nthree\n", "--system", "S")
    assert turns(submitted) == [["system: S", "user: one"], ["system: S", "user: two"]]


@pytest.mark.parametrize("refused", [b"long " * 50, b"caf\xe9"])
def test_a_refused_turn_is_dropped_and_the_chat_goes_on(chat, submitted, refused):
    run = chat(b"one\n" + refused + b"\ntwo\n", "--max-model-len", 128)
    assert (run.status, run.out) == (0, "aaaaa\naaaaa\n")
    assert run.err.startswith("error: ")
    assert run.err.count("\n") == 1
    assert turns(submitted)[-1] == ["user: one", "assistant: aaaaa", "user: two"]


def test_the_chat_ends_with_an_engine_that_has_stopped(chat, monkeypatch):
    monkeypatch.setattr(Executor, "failure", DeviceError("Rank 1 died."))
    assert chat(b"one\ntwo\n").refusal == "error: Rank 1 died.\n"


def test_ctrl_c_lets_the_step_end_and_keeps_what_was_said(chat, submitted, monkeypatch):
    batches, step = [], EngineLoop.step

    def interrupted(loop):
        if len(batches) == 1:
            signal.raise_signal(signal.SIGINT)
        batches.append(step(loop))
        return batches[-1]

    monkeypatch.setattr(EngineLoop, "step", interrupted)
    handler = signal.getsignal(signal.SIGINT)
    assert chat(b"one\ntwo\n").out == "aa\naaaaa\n"
    assert turns(submitted)[-1] == ["user: one", "assistant: aa", "user: two"]
    assert {len(batch) for batch in batches} == {1}  # the first reply did not run on unseen
    assert signal.getsignal(signal.SIGINT) is handler


def read_until(stream, ending):
    text = b""
    while not text.endswith(ending):
        text += stream.read(1) or pytest.fail(f"The chat ended after {text!r}.")
    return text


def test_at_a_terminal_ctrl_c_never_ends_the_chat(spawn, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    keyboard, terminal = pty.openpty()
    process = spawn("chat", "--model", tiny, *ONLY_A, stdin=terminal)
    for _ in range(2):
        read_until(process.stderr, b">")
        os.write(keyboard, b"Go on for ever.\r")
        read_until(process.stdout, b"a")
        process.send_signal(signal.SIGINT)
        assert len(read_until(process.stdout, b"\n")) < 30_000
    until(lambda: not termios.tcgetattr(terminal)[3] & termios.ICANON)  # The editor is reading.
    os.write(keyboard, b"\x03")
    read_until(process.stderr, b"Ctrl-D leaves")
    os.write(keyboard, b"/exit\r")
    assert process.wait(60) == 0
    os.close(keyboard)
    os.close(terminal)


@pytest.mark.parametrize("paste", ["one\rtwo\rthree", "\x1b[200~one\ntwo\nthree\x1b[201~"])
def test_a_pasted_block_is_one_turn_and_a_later_chat_recalls_it(paste, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with create_pipe_input() as keyboard, create_app_session(keyboard):
        keyboard.send_text(f"{paste}\r")
        assert line_editor()() == "one\ntwo\nthree"
    path = tmp_path / "polyrail/chat_history"
    assert list(FileHistory(path).load_history_strings()) == ["one\ntwo\nthree"]
    assert path.stat().st_mode & 0o777 == 0o600


def test_help_is_not_sent_to_the_model(chat, submitted):
    run = chat(b"/help\n")
    assert ("/clear" in run.err, run.out, submitted) == (True, "", [])
