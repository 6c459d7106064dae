"""`polyrail serve`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Group, Parameter

from polyrail import EngineOptions
from polyrail.cli.flags import DEFAULT_ENGINE, NAMED_ADAPTERS, OptionalModel, as_flags
from polyrail.cli.served_models import listed_models
from polyrail.core.engine.launcher import follow_if_launched
from polyrail.errors import OptionError
from polyrail.gc_pause import gc_paused
from polyrail.server.logs import announce, server_log
from polyrail.server.options import API_KEY_VARIABLE, ServedModel, ServerOptions, check_names_differ

if TYPE_CHECKING:
    ServerFlags = ServerOptions
    EngineFlags = EngineOptions
else:
    ServerFlags = as_flags(ServerOptions, Group("Server", sort_key=0))
    EngineFlags = as_flags(EngineOptions, Group("Engine", sort_key=2), hints=NAMED_ADAPTERS)

DEFAULT_SERVER = ServerOptions()


def serve(
    *,
    model: OptionalModel = None,
    config: Path | None = None,
    models: Annotated[str | None, Parameter(show=False)] = None,
    server: ServerFlags = DEFAULT_SERVER,
    engine: EngineFlags = DEFAULT_ENGINE,
) -> None:
    """Serve models over HTTP, with OpenAI's and Anthropic's APIs and a chat page.

    Args:
        config: A YAML or JSON file that maps flags to values, and may list several `models`. The
            command line overrules it.
    """
    # `serve_words` has already turned the config file into flags.
    if models is None and model is not None:
        served = [ServedModel(model, engine, server)]
    elif models is not None and model is None:
        served = listed_models(models, engine, server)
    else:
        raise OptionError("Give either --model, or a config file with a list of models.")
    check_names_differ(served)
    with server_log(server) as log:
        for one in served:
            follow_if_launched(one.source, one.engine)  # the port is rank 0's
        with gc_paused():
            from polyrail.server.run import run

        if server.api_key is None:
            server = replace(server, api_key=os.environ.get(API_KEY_VARIABLE))
        names = ", ".join(one.names[0] for one in served)
        run(served, server, ready=lambda url: announce(log, f"Serving {names} at {url}/v1"))
