"""The sampling settings that a row of a batch job gives for itself."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from polyrail import RequestError, SamplingParams
from polyrail.rows import structured

NOT_COLUMNS = ("lora", "choices")
"""A job has one adapter at most, and many data sets have choices that are not a constraint."""
SAMPLING_KEYS = {
    one.name: one.name for one in fields(SamplingParams) if one.name not in NOT_COLUMNS
}
SAMPLING_KEYS |= {
    "max_completion_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "guided_choice": "choices",
}
"""Maps a column to its field of `SamplingParams`."""
TEXT_FIELDS = ("regex", "grammar", "forced_prefix", "json_schema")


def with_row_fields(flags: SamplingParams, cells: Mapping[str, Any]) -> SamplingParams:
    given = {
        field: _value(field, cell)
        for name, cell in cells.items()
        if (field := SAMPLING_KEYS.get(name)) and cell not in (None, "")
    }
    try:
        return replace(flags, **given) if given else flags
    except RequestError as error:
        raise RequestError(
            f"{error} If a column is not a sampling setting, hide it with --columns NAME=."
        ) from None


def _value(field: str, cell: Any) -> Any:
    value = cell if field in TEXT_FIELDS else structured(cell)
    if field == "stop":
        return value if isinstance(value, list) else [cell]
    # pandas writes a column of integers that has gaps as floats.
    return int(value) if isinstance(value, float) and value.is_integer() else value
