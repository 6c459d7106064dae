"""The server's options, which are flags of `polyrail serve`, and the limits that are fixed."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from polyrail.checks import Checks
from polyrail.core.options import EngineOptions, json_object
from polyrail.errors import OptionError
from polyrail.text.chat import TOOL_FORMATS

API_KEY_VARIABLE = "POLYRAIL_API_KEY"

MAX_JSON_DEPTH = 64
MAX_JSON_CONTAINERS = 100_000
"""The limit on a body's arrays and objects. Parsing many more would hold up every other thread."""
MAX_MESSAGES = 4096
MAX_CHOICES = 128
MAX_BEAMS = 64
MAX_STOP_STRINGS = 32
MAX_STOP_LENGTH = 1024
MAX_LOGPROBS = 20
MAX_LISTED_TOKENS = 1024
"""The limit for `logit_bias` and `stop_token_ids`, whose entries slow every step of the batch."""
MAX_ANSWER_ENTRIES = 2_000_000
"""The limit on echoed tokens, and on log-probabilities, which take time and memory."""
MAX_TEXTS = 2048
"""The limit on the texts to embed or to rerank in one request."""
TEXTS_PER_OUTPUT = 16
"""So many of those texts take the place of one output in the queue."""
MAX_TIMEOUT = 86400
LOG_LEVELS = ("debug", "info", "warning", "error")
ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/\s]+")
HOST = re.compile(r"([\w.-]+|\[[0-9a-fA-F:]+\])(:\d+)?")
MODEL_SETTINGS = (
    "served_model_name",
    "model_aliases",
    "tool_format",
    "reasoning",
    "chat_template_kwargs",
    "seed",
)
"""The server's options that each of several models may have for itself."""

check = Checks(OptionError)


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str = "127.0.0.1"
    """The address to listen on. 0.0.0.0 opens the server to other machines."""
    port: int = 8000
    """The port to listen on. 0 picks a free one."""
    served_model_name: str | None = None
    """The model name that clients send. By default, the value of --model."""
    model_aliases: Sequence[str] = ()
    """Other names that clients may send for the model."""
    api_key: str | None = field(default=None, repr=False)
    """A key that clients must send as a bearer token. By default, $POLYRAIL_API_KEY, if set."""
    allowed_origins: Sequence[str] = ()
    """The web origins whose pages may call the server, or * for all. By default, CORS is off."""
    allow_lora_loading: bool = False
    """Let clients load and unload adapters, from any folder or hub that the server can reach."""
    allowed_image_hosts: Sequence[str] = ()
    """The hosts that the server may fetch a request's images from. By default, none."""
    allowed_image_folder: str | None = None
    """A folder whose files a request may name as images. By default, none."""
    tool_format: str | None = None
    """A written tool-call format, such as hermes. By default, it is learnt from the template."""
    reasoning: bool | None = None
    """Return thoughts apart from the content. On by default if the chat template has them."""
    chat_template_kwargs: Mapping[str, Any] | str | None = None
    """Variables for the chat template. A request's own take precedence."""
    seed: int | None = None
    """Makes a series of requests that have no seed of their own repeatable."""
    log_level: str = "info"
    """debug, info, warning or error. info logs each request, and debug health checks too."""
    log_format: Literal["text", "json"] = "text"
    """json writes each line of the log as an object."""
    max_queue: int = 1024
    """The most outputs that may be running or waiting. Further requests get HTTP 429."""
    max_body_bytes: int = 4 * 2**20
    """The largest request body, in bytes and without its images. A larger one gets HTTP 413."""
    max_body_image_bytes: int = 32 * 2**20
    """How many more bytes of a body may be images in base64, if a model reads images."""
    response_store_bytes: int = 64 * 2**20
    """The memory for responses that previous_response_id can name. 0 stores none."""
    client_timeout: float = 60
    """Seconds that a client may take to send its headers or its body, or stall in reading."""
    drain_timeout: float = 30
    """Seconds that open requests have to finish after SIGTERM or Ctrl-C."""

    def __post_init__(self) -> None:
        check.number("port", self.port, 0, 65535)
        check.choice("tool_format", self.tool_format, TOOL_FORMATS)
        check.choice("log_level", self.log_level.lower(), LOG_LEVELS)
        check.integer("max_queue", self.max_queue, low=1)
        check.integer("max_body_bytes", self.max_body_bytes, low=1)
        check.integer("max_body_image_bytes", self.max_body_image_bytes, low=0)
        check.integer("response_store_bytes", self.response_store_bytes, low=0)
        check.number("client_timeout", self.client_timeout, 0.001, MAX_TIMEOUT)
        check.number("drain_timeout", self.drain_timeout, 0, MAX_TIMEOUT)
        # An unset shell variable must not open the server to everyone.
        for name in ("host", "served_model_name", "api_key"):
            if (value := getattr(self, name)) is not None and not value.strip():
                raise OptionError(f"{name} is empty. Give it a value, or leave it unset.")
        for origin in self.allowed_origins:
            if not ORIGIN.fullmatch(origin):
                raise OptionError(
                    f"allowed_origins has {origin!r}, which no browser sends. "
                    "Give * or an origin such as https://example.com, with no path."
                )
        object.__setattr__(self, "chat_template_kwargs", self.template_variables)
        self._check_image_sources()

    def _check_image_sources(self) -> None:
        for host in self.allowed_image_hosts:
            if not HOST.fullmatch(host):
                raise OptionError(
                    f"allowed_image_hosts has {host!r}. Give a name such as images.example.com, "
                    "with or without a port."
                )
        folder = self.allowed_image_folder
        if folder is not None and not (folder and Path(folder).is_dir()):
            raise OptionError(f"allowed_image_folder is not a folder: {folder!r}.")

    @property
    def template_variables(self) -> Mapping[str, Any]:
        example = '{"enable_thinking": false}'
        return json_object("chat_template_kwargs", self.chat_template_kwargs or {}, example)


@dataclass(frozen=True)
class ServedModel:
    source: str
    """A hub name or a folder."""
    engine: EngineOptions
    options: ServerOptions

    @property
    def names(self) -> list[str]:
        """The names that clients may send. Answers carry the first."""
        name = self.options.served_model_name or self.source
        return list(dict.fromkeys([name, *self.options.model_aliases]))


def check_names_differ(models: Sequence[ServedModel]) -> None:
    names = Counter(name for one in models for name in (*one.names, *one.engine.named_loras))
    for name, count in names.items():
        if count > 1:
            raise OptionError(f"Two models or adapters are named {name!r}. Rename one of them.")
