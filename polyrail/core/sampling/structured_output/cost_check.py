"""Compiles a long grammar in another process first.

llguidance bounds most of its work, but not all: a long chain of references overflows its stack,
which would end the engine, and thousands of alternatives take it minutes.
"""

import subprocess
import sys
from functools import lru_cache

from polyrail.errors import RequestError

SHORT = 4000
"""A grammar of at most this many characters can cause neither problem."""
SECONDS = 10

# On a smaller stack than any thread of ours has, so that what passes here is safe there.
PROGRAM = """
import sys, threading
from llguidance import LLMatcher
threading.stack_size(2**20)
threading.Thread(target=LLMatcher.validate_grammar, args=[sys.stdin.buffer.read().decode()]).start()
"""


def check_cost(grammar: str, subject: str) -> None:
    if len(grammar) > SHORT and (problem := _problem(grammar)):
        raise RequestError(f"The {subject} {problem}")


@lru_cache(maxsize=64)
def _problem(grammar: str) -> str | None:
    """A refusal is cached too, since clients retry."""
    command = [sys.executable, "-P", "-c", PROGRAM]
    try:
        subprocess.run(
            command, input=grammar.encode(), capture_output=True, timeout=SECONDS, check=True
        )
    except subprocess.TimeoutExpired:
        return (
            f"takes more than {SECONDS} seconds to compile. "
            "Give it fewer properties, patterns and alternatives."
        )
    except subprocess.CalledProcessError:
        return "is too complex to compile. Shorten its chains of references."
    return None
