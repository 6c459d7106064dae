"""`polyrail serve`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from cyclopts import Group

from polyrail.cli.flags import DEFAULT_ENGINE, EngineFlags, Model, as_flags
from polyrail.core.engine.launcher import follow_if_launched
from polyrail.gc_pause import gc_paused
from polyrail.server.logs import announce, server_log
from polyrail.server.options import API_KEY_VARIABLE, ServerOptions

if TYPE_CHECKING:
    ServerFlags = ServerOptions
else:
    ServerFlags = as_flags(ServerOptions, Group("Server", sort_key=0))

DEFAULT_SERVER = ServerOptions()


def serve(
    *,
    model: Model,
    config: Path | None = None,
    server: ServerFlags = DEFAULT_SERVER,
    engine: EngineFlags = DEFAULT_ENGINE,
) -> None:
    """Serve a model over HTTP, with OpenAI's and Anthropic's APIs and a chat page.

    Args:
        config: A YAML or JSON file that maps flags to values. The command line overrules it.
    """
    # `serve_words` has already turned the config file into flags.
    with server_log(server) as log:
        follow_if_launched(model, engine)  # the port is rank 0's
        with gc_paused():
            from polyrail.server.run import run

        if server.api_key is None:
            server = replace(server, api_key=os.environ.get(API_KEY_VARIABLE))
        name = server.served_model_name or model
        run(model, engine, server, ready=lambda url: announce(log, f"Serving {name} at {url}/v1"))
