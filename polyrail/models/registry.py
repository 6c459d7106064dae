"""Finds the built-in or plugin family for a config, and builds its model without weights."""

import logging
from collections.abc import Mapping
from importlib.metadata import EntryPoint, entry_points

import pluggy
import torch

from polyrail.errors import ModelError, first_line
from polyrail.models.config import Config
from polyrail.models.decoder import Decoder
from polyrail.models.families import ENCODERS, FAMILIES
from polyrail.models.general.decoder import GeneralDecoder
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


def skeleton(config: Config, model_impl: str = "native", may_pool: bool = False) -> Decoder:
    """The model on the meta device: its parameters have shapes, but no values yet.

    Only an engine can run a model on the general backend, or an encoder, so other callers leave
    `model_impl` and `may_pool`.
    """
    config = _with_model_type(config)
    if model_impl == "transformers":
        return GeneralDecoder(config)
    plugins = {_label(entry): _offered_by(entry) for entry in entry_points(group=GROUP)}
    text, wrapper = config, None
    family = _family(config, plugins)
    if not family and may_pool and not config.flag("is_decoder"):
        family = ENCODERS.get(str(config.values.get("model_type")))
    if not family and (wrapper := WRAPPERS.get(str(config.values.get("model_type")))):
        family = _family(text := text_config(config, wrapper), plugins)
    if family:
        with torch.device("meta"):
            model = family(text.read_in(family.dialect))  # type: ignore[call-arg]
        if wrapper:
            model.names = beside_towers(model.names, wrapper)
        return model
    known = f"Polyrail has families for: {', '.join(sorted({*FAMILIES}.union(*plugins.values())))}."
    if model_impl == "native":
        raise ModelError(
            f"{text.source}: the model_type {text.values.get('model_type')!r} is not supported "
            "here, because it has no family in Polyrail. Training, calibration and model_impl "
            f"native need one, and cannot use the general backend. {known}"
        )
    try:
        return GeneralDecoder(config)
    except ModelError as error:
        raise ModelError(f"{error} {known}") from error.__cause__


def _with_model_type(config: Config) -> Config:
    """Some of MiniCPM's configs leave their type to the checkpoint's own code."""
    if "model_type" not in config.values and config.values.get("architectures") == [
        "MiniCPMForCausalLM"
    ]:
        return config.changed(model_type="minicpm")
    return config


def _family(
    config: Config, plugins: Mapping[str, Mapping[str, type[Decoder]]]
) -> type[Decoder] | None:
    """A plugin wins over a built-in family, so it keeps working if Polyrail adds the same one."""
    model_type = str(config.values.get("model_type"))
    claims = {name: offer[model_type] for name, offer in plugins.items() if model_type in offer}
    if len(claims) > 1:
        raise ModelError(
            f"The plugins {' and '.join(sorted(claims))} all add the model_type {model_type!r}. "
            "Uninstall all but one."
        )
    return next(iter(claims.values()), FAMILIES.get(model_type))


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
