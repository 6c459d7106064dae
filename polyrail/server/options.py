"""The server's options, which are flags of `polyrail serve`, and the limits that are fixed."""

from dataclasses import dataclass, field

from polyrail.checks import Checks
from polyrail.errors import OptionError
from polyrail.text.chat import TOOL_FORMATS

API_KEY_VARIABLE = "POLYRAIL_API_KEY"

DEEPEST_NESTING = 64
MOST_CHOICES = 128
MOST_BEAMS = 64
MOST_STOPS = 32
LONGEST_STOP = 1024
MOST_LOGPROBS = 20
MOST_TOKEN_SETTINGS = 1024
"""In `logit_bias` and in `stop_token_ids`. Each costs every step of the whole batch some time."""
MOST_ECHOED = 2_000_000
"""Tokens and alternatives in all. They cost the model nothing, and the server time and memory."""
A_DAY = 86400

check = Checks(OptionError)


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str = "127.0.0.1"
    """The address to listen on. 0.0.0.0 opens the server to other machines."""
    port: int = 8000
    """0 takes any that is free."""
    served_model_name: str | None = None
    """The name that clients use. By default, what --model says."""
    api_key: str | None = field(default=None, repr=False)
    """Clients must send it as a bearer token. By default, $POLYRAIL_API_KEY, or else none."""
    tool_format: str | None = None
    """How the model writes a call: hermes, llama3, glm4 or chatglm3. By default, detected."""
    reasoning: bool | None = None
    """Send a think block as reasoning_content. By default, if the chat template knows them."""
    max_queue: int = 1024
    """The most outputs under way, running or waiting. Past it a request gets a 429."""
    max_body_bytes: int = 4 * 2**20
    """Past it a request gets a 413."""
    client_timeout: float = 60
    """Seconds that a client may take to send its body, or stall in reading its answer."""
    drain_timeout: float = 30
    """Seconds that open requests have to finish after SIGTERM or Ctrl-C."""

    def __post_init__(self) -> None:
        check.number("port", self.port, 0, 65535)
        check.choice("tool_format", self.tool_format, TOOL_FORMATS)
        check.integer("max_queue", self.max_queue, low=1)
        check.integer("max_body_bytes", self.max_body_bytes, low=1)
        check.number("client_timeout", self.client_timeout, 0.001, A_DAY)
        check.number("drain_timeout", self.drain_timeout, 0, A_DAY)
        # An unset shell variable must not open the server to everyone.
        for name in ("host", "served_model_name", "api_key"):
            if (value := getattr(self, name)) is not None and not value.strip():
                raise OptionError(f"{name} is empty. Give it a value, or leave it unset.")
