"""The server's options, which are flags of `polyrail serve`, and the limits that are fixed."""

from dataclasses import dataclass, field

from polyrail.checks import Checks
from polyrail.errors import OptionError
from polyrail.text.chat import TOOL_FORMATS

API_KEY_VARIABLE = "POLYRAIL_API_KEY"

MAX_JSON_DEPTH = 64
MAX_CHOICES = 128
MAX_BEAMS = 64
MAX_STOP_STRINGS = 32
MAX_STOP_LENGTH = 1024
MAX_LOGPROBS = 20
MAX_LISTED_TOKENS = 1024
"""The limit for `logit_bias` and `stop_token_ids`, whose entries slow every step of the batch."""
MAX_ECHO_ENTRIES = 2_000_000
"""The limit on echoed tokens and their top log-probabilities, which take time and memory."""
MAX_TIMEOUT = 86400

check = Checks(OptionError)


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str = "127.0.0.1"
    """The address to listen on. 0.0.0.0 opens the server to other machines."""
    port: int = 8000
    """The port to listen on. 0 picks a free one."""
    served_model_name: str | None = None
    """The model name that clients send. By default, the value of --model."""
    api_key: str | None = field(default=None, repr=False)
    """A key that clients must send as a bearer token. By default, $POLYRAIL_API_KEY, if set."""
    tool_format: str | None = None
    """The tool-call format: hermes, llama3, glm4 or chatglm3. By default, it is detected."""
    reasoning: bool | None = None
    """Return <think> blocks as reasoning_content. On by default if the chat template has them."""
    max_queue: int = 1024
    """The most outputs that may be running or waiting. Further requests get HTTP 429."""
    max_body_bytes: int = 4 * 2**20
    """The largest request body, in bytes. A larger one gets HTTP 413."""
    client_timeout: float = 60
    """Seconds that a client may take to send its body, or stall in reading its answer."""
    drain_timeout: float = 30
    """Seconds that open requests have to finish after SIGTERM or Ctrl-C."""

    def __post_init__(self) -> None:
        check.number("port", self.port, 0, 65535)
        check.choice("tool_format", self.tool_format, TOOL_FORMATS)
        check.integer("max_queue", self.max_queue, low=1)
        check.integer("max_body_bytes", self.max_body_bytes, low=1)
        check.number("client_timeout", self.client_timeout, 0.001, MAX_TIMEOUT)
        check.number("drain_timeout", self.drain_timeout, 0, MAX_TIMEOUT)
        # An unset shell variable must not open the server to everyone.
        for name in ("host", "served_model_name", "api_key"):
            if (value := getattr(self, name)) is not None and not value.strip():
                raise OptionError(f"{name} is empty. Give it a value, or leave it unset.")
