"""The flags that commands share, one for each field of `EngineOptions` and `SamplingParams`."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field, fields, make_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_type_hints

from cyclopts import Group, Parameter, Token

from polyrail import EngineOptions, SamplingParams
from polyrail.errors import OptionError
from polyrail.text.lines import read_whole


def _integer(text: str) -> int:
    # cyclopts would round 0.9 to 1.
    try:
        return int(text)
    except ValueError:
        raise OptionError(f"{text!r} is not a whole number.") from None


def _one_integer(_: object, tokens: Sequence[Token]) -> int:
    return _integer(tokens[0].value)


def _integers(_: object, tokens: Sequence[Token]) -> list[int]:
    """Reads `1,2` and `[1, 2]`, and a flag that is repeated."""
    return [_integer(part) for token in tokens for part in token.value.strip("[]").split(",")]


def _numbers(_: object, tokens: Sequence[Token]) -> list[float]:
    return list(map(float, _strings(_, tokens)))


def _strings(_: object, tokens: Sequence[Token]) -> list[str]:
    """Reads `a,b` and `["a", "b"]`, and a flag that is repeated."""
    parts = (
        part
        for token in tokens
        for part in token.value.removeprefix("[").removesuffix("]").split(",")
    )
    return [string for part in parts if (string := part.strip().strip("\"'"))]


def _json(_: object, tokens: Sequence[Token]) -> Any:
    try:
        return json.loads(tokens[0].value)
    except ValueError:
        raise OptionError(f'{tokens[0].value!r} is not JSON such as {{"13": -2.5}}.') from None


def _json_or_file(_: object, tokens: Sequence[Token]) -> str:
    if (given := tokens[0].value).lstrip().startswith(("{", "[")):
        return given
    return read_whole(Path(given))


def _early_stopping(_: object, tokens: Sequence[Token]) -> bool | str:
    word = tokens[0].value.lower()
    return {"true": True, "1": True, "false": False, "0": False}.get(word, word)


def _text_or_integers(hint: object, tokens: Sequence[Token]) -> str | list[int]:
    text = tokens[0].value
    return _integers(hint, tokens) if re.fullmatch(r"\[\d+(, ?\d+)*\]", text) else text


def _adapters(_: object, tokens: Sequence[Token]) -> Any:
    """Reads one adapter to merge, or any number as NAME=PATH, or a config file's map or list."""
    given: list[Any] = []
    for token in tokens:
        listed = _json(_, [token]) if token.value.startswith(("{", "[")) else [token.value]
        given += listed.items() if isinstance(listed, dict) else listed
    if (
        len(given) == 1
        and isinstance(path := given[0], str)
        and ("=" not in path or Path(path).is_dir())
    ):
        return path
    named = {}
    for adapter in given:
        pair = adapter if isinstance(adapter, tuple) else str(adapter).split("=", 1)
        if len(pair) < 2 or pair[0] in named:
            raise OptionError(
                "Each of several adapters needs a name of its own, as in --lora NAME=PATH, "
                f"and {pair[0]!r} has none."
            )
        named[pair[0]] = pair[1]
    return named


INTEGER = Parameter(converter=_one_integer)
INTEGERS = Parameter(converter=_integers, metavar="INT,...", json_list=False)

READERS: dict[object, Parameter] = {
    int: INTEGER,
    int | None: INTEGER,
    Sequence[int]: INTEGERS,
    Sequence[int] | None: INTEGERS,
    Sequence[float]: Parameter(converter=_numbers, metavar="NUMBER,...", json_list=False),
    Sequence[str]: Parameter(converter=_strings, metavar="TEXT,...", json_list=False),
    Mapping[int, float] | None: Parameter(converter=_json, metavar="JSON", n_tokens=1),
    Mapping[str, Any] | str | None: Parameter(
        converter=_json_or_file, metavar="JSON|FILE", n_tokens=1, accepts_keys=False
    ),
    bool | Literal["never"] | None: Parameter(
        converter=_early_stopping, metavar="true|false|never", n_tokens=1, show_choices=False
    ),
    str | Sequence[int] | None: Parameter(
        converter=_text_or_integers, metavar="TEXT|[INT,...]", n_tokens=1, json_list=False
    ),
}
"""How to read the types that cyclopts reads loosely or not at all."""
MERGED_ADAPTER = {"lora": str | None}
NAMED_ADAPTERS = {
    "lora": Annotated[
        list[str] | str | dict[str, Any] | None,
        Parameter(
            converter=_adapters,
            metavar="PATH|NAME=PATH",
            n_tokens=1,
            allow_repeating=True,
            json_list=False,
            json_dict=False,
            accepts_keys=False,
        ),
    ]
}
"""Only a server's requests can choose an adapter."""
NO_CHOICE_OF_ADAPTER = {"lora": Annotated[str | None, Parameter(parse=False)]}


def as_flags(
    record: Any,
    group: Group,
    make: Callable[..., Any] | None = None,
    hints: Mapping[str, Any] | None = None,
) -> Any:
    """Builds a parameter annotation that turns each field of the dataclass `record` into a flag.

    The command receives an instance of `record`. If `make` is given, the command instead receives
    the result of calling `make` with only the flags that the user passed. `hints` replaces the
    types of some fields.
    """
    hints = {**get_type_hints(record), **(hints or {})}
    flags = []
    for one in fields(record):
        hint = hints[one.name]
        switch_off = f"--no-{one.name.replace('_', '-')}" if one.default is True else ()
        display = Parameter(negative=switch_off, show_default=bool(one.default))
        annotated = Annotated[hint, display, READERS.get(hint, Parameter())]  # type: ignore[valid-type]
        flags.append((one.name, annotated, field(default=one.default)))
    # cyclopts reads the flags from this subclass, and their help from its base. Calling the
    # subclass returns the real object.
    subclass = make_dataclass(
        record.__name__,
        flags,
        bases=(record,),
        namespace={
            "__module__": record.__module__,
            "__new__": lambda _, **given: (make or record)(**given),
            # If pydantic is imported, cyclopts validates with it, and it would refuse any
            # object that is not an instance of the subclass.
            "__get_pydantic_core_schema__": staticmethod(lambda *_: {"type": "any"}),
        },
        frozen=True,
        kw_only=True,
    )
    return Annotated[subclass, Parameter(name="*", group=group)]


MODEL = Parameter(
    help="A local folder, or a name on the hub, optionally as NAME@REVISION.", metavar="NAME"
)
Model = Annotated[str, MODEL]
OptionalModel = Annotated[str | None, MODEL]
ColumnNames = Annotated[
    str | None,
    Parameter(
        help="The file's names for columns, where they differ, as in prompt=question,id=key.",
        metavar="NAME=COLUMN,...",
    ),
]
Switch = Annotated[bool, Parameter(show_default=False)]

if TYPE_CHECKING:
    SamplingFlags = SamplingParams
    EngineFlags = EngineOptions
else:
    SamplingFlags = as_flags(
        SamplingParams, Group("Sampling", sort_key=1), hints=NO_CHOICE_OF_ADAPTER
    )
    EngineFlags = as_flags(EngineOptions, Group("Engine", sort_key=2), hints=MERGED_ADAPTER)

DEFAULT_SAMPLING = SamplingParams()
DEFAULT_ENGINE = EngineOptions()


def require_positive(flag: str, *values: int | None) -> None:
    for value in values:
        if value is not None and value < 1:
            raise OptionError(f"{flag} must be at least 1, not {value}.")
