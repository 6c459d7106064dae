import os
import pty
import signal

import pytest

from polyrail.core.engine.loop import EngineLoop
from polyrail.core.execution.executor import Executor
from polyrail.errors import DeviceError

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


def test_at_a_terminal_ctrl_c_never_ends_the_chat(spawn, tiny):
    def read_until(stream, ending):
        text = b""
        while not text.endswith(ending):
            text += stream.read(1) or pytest.fail(f"The chat ended after {text!r}.")
        return text

    keyboard, terminal = pty.openpty()
    process = spawn("chat", "--model", tiny, *ONLY_A, stdin=terminal)
    for _ in range(2):
        read_until(process.stderr, b"> ")
        os.write(keyboard, b"Go on for ever.\n")
        read_until(process.stdout, b"a")
        process.send_signal(signal.SIGINT)
        assert len(read_until(process.stdout, b"\n")) < 30_000
    read_until(process.stderr, b"> ")
    process.send_signal(signal.SIGINT)
    os.write(keyboard, b"\n/exit\n")
    assert b"Ctrl-D leaves" in process.communicate(timeout=60)[1]
    assert process.returncode == 0
    os.close(keyboard)
    os.close(terminal)
