"""Finds the built-in or plugin family for a config, and builds its model without weights."""

import logging
from collections.abc import Mapping
from importlib.metadata import EntryPoint, entry_points

import pluggy
import torch

from polyrail.errors import ModelError, first_line
from polyrail.models.config import Config
from polyrail.models.decoder import Decoder
from polyrail.models.families import FAMILIES
from polyrail.models.multimodal import WRAPPERS, beside_towers, text_config

logger = logging.getLogger(__name__)

GROUP = "polyrail.families"

hookspec = pluggy.HookspecMarker("polyrail")
hookimpl = pluggy.HookimplMarker("polyrail")


class Hooks:
    """A module named in the entry-point group `polyrail.families` implements this."""

    @hookspec
    def polyrail_families(self) -> Mapping[str, type[Decoder]]:  # type: ignore[empty-body]
        """The plugin's families, by the `model_type` of their configs."""


def skeleton(config: Config) -> Decoder:
    """The model on the meta device: its parameters have shapes, but no values yet."""
    if (family := _family(config)) is None:
        model = skeleton(text_config(config, WRAPPERS[config.values["model_type"]]))
        model.names = beside_towers(model.names)
        return model
    with torch.device("meta"):
        return family(config.read_in(family.dialect))  # type: ignore[call-arg]


def _family(config: Config) -> type[Decoder] | None:
    """Returns None for a type that only wraps a language model.

    A plugin wins over a built-in family, so it keeps working if Polyrail adds the same one.
    """
    model_type = str(config.values.get("model_type"))
    plugins = {_label(entry): _offered_by(entry) for entry in entry_points(group=GROUP)}
    claims = {name: offer[model_type] for name, offer in plugins.items() if model_type in offer}
    if len(claims) > 1:
        raise ModelError(
            f"The plugins {' and '.join(sorted(claims))} all add the model_type {model_type!r}. "
            "Uninstall all but one."
        )
    if family := next(iter(claims.values()), FAMILIES.get(model_type)):
        return family
    if model_type in WRAPPERS:
        return None
    known = sorted(set(FAMILIES).union(WRAPPERS, *plugins.values()))
    raise ModelError(
        f"{config.source}: the architecture with model_type {config.values.get('model_type')!r} "
        f"is not supported. Polyrail runs: {', '.join(known)}."
    )


def _label(entry: EntryPoint) -> str:
    """Names the package too, since two plugins for one family are likely to have the same name."""
    return f"{entry.name} (from {entry.dist.name})" if entry.dist else entry.name


def _offered_by(entry: EntryPoint) -> Mapping[str, type[Decoder]]:
    # One manager for each plugin, so that a failure can be attributed and stops no other.
    manager = pluggy.PluginManager("polyrail")
    manager.add_hookspecs(Hooks)
    try:
        manager.register(entry.load(), entry.name)
        answers = manager.hook.polyrail_families()
        if not (answers and all(issubclass(family, Decoder) for family in answers[0].values())):
            raise TypeError("it has no polyrail_families hook that gives subclasses of Decoder")
    except Exception as error:
        logger.warning("The family plugin %s failed (%s).", _label(entry), first_line(error))
        return {}
    return dict(answers[0])
