"""Reads the list of models in the config file of `polyrail serve`."""

import json
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from cyclopts import App, CycloptsError, Group, Parameter

from polyrail import EngineOptions
from polyrail.cli.flags import NAMED_ADAPTERS, Model, as_flags
from polyrail.cli.serve_spellings import flags_of
from polyrail.cli.spellings import respell
from polyrail.errors import OptionError
from polyrail.server.options import MODEL_SETTINGS, ServedModel, ServerOptions

if TYPE_CHECKING:
    ServerChanges = dict[str, Any]
    EngineChanges = dict[str, Any]
else:
    ServerChanges = as_flags(ServerOptions, Group("Server"), make=dict)
    EngineChanges = as_flags(EngineOptions, Group("Engine"), make=dict, hints=NAMED_ADAPTERS)

NO_CHANGES: dict[str, Any] = {}


def listed_models(listed: str, engine: EngineOptions, server: ServerOptions) -> list[ServedModel]:
    """`listed` is JSON. The options that are given for the whole server are each one's defaults."""
    try:
        entries = json.loads(listed)
    except ValueError:
        entries = None
    if not (entries and isinstance(entries, list)):
        raise OptionError("models must be a list, with a name or a map of settings for each model.")
    models = []
    for number, entry in enumerate(entries, 1):
        try:
            models.append(
                _read(entry if isinstance(entry, dict) else {"model": entry}, engine, server)
            )
        except (OptionError, CycloptsError) as error:
            raise OptionError(f"Entry {number} of models: {error}") from None
    if sum(model.engine.ranks > 1 for model in models) > 1:
        raise OptionError("Only one of a server's models can have several ranks (tp, pp, dp).")
    return models


def _read(entry: dict[str, Any], engine: EngineOptions, server: ServerOptions) -> ServedModel:
    def read(
        model: Model, *, ours: ServerChanges = NO_CHANGES, its: EngineChanges = NO_CHANGES
    ) -> ServedModel:
        if shared := sorted(ours.keys() - {*MODEL_SETTINGS}):
            raise OptionError(f"{shared[0]} is a setting of the whole server. Move it to the top.")
        return ServedModel(model, replace(engine, **its), replace(server, **ours))

    app = App(
        default_command=read,
        default_parameter=Parameter(negative=()),
        help_flags=(),
        version_flags=(),
    )
    flags = flags_of(entry.items(), "it")
    words = respell([flag if value is None else f"{flag}={value}" for flag, value in flags])
    _, bound, _ = app.parse_args(words, print_error=False, exit_on_error=False)
    return read(*bound.args, **bound.kwargs)
