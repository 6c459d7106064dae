"""Reads a command's settings from a JSON or YAML file."""

import json
from pathlib import Path
from typing import Any

from polyrail.errors import OptionError, first_line
from polyrail.text.lines import read_whole

Pairs = list[tuple[Any, Any]]


def read_settings(path: Path, example: str) -> Pairs:
    """Return the top level's keys and values as pairs, so that a repeated key can be refused."""
    import yaml

    text = read_whole(path)
    try:
        if path.suffix.lower() == ".json":
            pairs = _json_pairs(text)
        else:
            top = (loader := yaml.SafeLoader(text)).get_single_node()
            pairs = (
                loader.construct_pairs(top, deep=True) if isinstance(top, yaml.MappingNode) else []
            )
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        cause = (
            " ".join(str(error).split()) if isinstance(error, yaml.YAMLError) else first_line(error)
        )
        raise OptionError(f"{path} is not valid JSON or YAML ({cause}). Correct it.") from None
    if not pairs:
        raise OptionError(f"{path} must map settings to values, as in {example}.")
    return pairs


def _json_pairs(text: str) -> Pairs:
    objects: list[Pairs] = []

    def remember(pairs: Pairs) -> dict[Any, Any]:
        objects.append(pairs)
        return dict(pairs)

    # The outermost object is the last to be closed.
    return objects[-1] if isinstance(json.loads(text, object_pairs_hook=remember), dict) else []
