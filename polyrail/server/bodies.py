"""The bodies of requests. Types are strict, null means unset, and unknown fields are ignored."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, SkipValidation, WrapValidator, create_model
from pydantic import ValidationError as Invalid
from pydantic_core import PydanticCustomError

from polyrail import SamplingParams
from polyrail.errors import RequestError
from polyrail.server import options as limits
from polyrail.server.errors import ApiError
from polyrail.server.replies import schema_of

UNSUPPORTED_FIELDS = {
    "suffix": "Leave it out.",
    "audio": "Leave it out.",
    "functions": "Use tools.",
    "function_call": "Use tool_choice.",
    "use_beam_search": "Use num_beams.",
    "prompt_logprobs": "Use echo and logprobs, on /v1/completions.",
    "structured_outputs": "Use response_format.",
    "guided_json": "Use response_format.",
    "guided_regex": "Use response_format.",
    "guided_choice": "Use response_format.",
    "guided_grammar": "Use response_format.",
}
"""These are refused with advice, because ignoring one would change the answer silently."""


def _expecting(wanted: str) -> WrapValidator:
    """Report one error for a union type, instead of one for each of the union's members."""

    def validate(value: object, handler: Any) -> object:
        try:
            return handler(value)
        except Invalid:
            raise PydanticCustomError("union", f"Input should be {wanted}") from None

    return WrapValidator(validate)


NOT_EMPTY = Field(min_length=1, fail_fast=True)
Ids = Annotated[list[int], Field(fail_fast=True)]
Object = dict[str, Any]
Prompts = Annotated[
    str
    | Annotated[list[int], NOT_EMPTY]
    | Annotated[list[str], NOT_EMPTY]
    | Annotated[list[Ids], NOT_EMPTY],
    _expecting("a string, a list of token ids, or a list of either, and not empty"),
]
Stop = Annotated[str, Field(max_length=limits.MAX_STOP_LENGTH)]
Stops = Annotated[
    Stop | Annotated[list[Stop], Field(max_length=limits.MAX_STOP_STRINGS, fail_fast=True)],
    _expecting(
        f"up to {limits.MAX_STOP_STRINGS} strings of up to {limits.MAX_STOP_LENGTH} characters"
    ),
]
Biases = dict[Annotated[str, Field(pattern=r"^[0-9]{1,10}$")], float]
NumLogprobs = Annotated[int, Field(ge=0, le=limits.MAX_LOGPROBS)]


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")


class Body(Strict):
    model: str | None = None

    @property
    def has_grammar(self) -> bool:
        """Whether the request may need a grammar, which can take seconds to compile."""
        given = vars(self)
        return (
            given.get("json_schema") is not None
            or given.get("response_format") not in (None, {"type": "text"})
            or given.get("tool_choice") not in (None, "auto", "none")
        )


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool", "ipython", "observation"]
    content: Annotated[str | list[Object] | None, _expecting("a string or a list of parts")] = None
    tool_calls: Annotated[list[Object], Field(fail_fast=True)] | None = None

    def plain(self) -> Object:
        """Return a dict. The `developer` role becomes `system`, which chat templates know."""
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude_none=True) | {"role": role}


Messages = Annotated[list[Message], NOT_EMPTY]


class WithTools(Body):
    tools: Annotated[list[Object], Field(fail_fast=True)] | None = None
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | Object | None,
        _expecting("auto, none, required, or an object that names a function"),
    ] = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Object | None = None


class StreamOptions(Strict):
    include_usage: bool | None = None


SAMPLING = [field.name for field in fields(SamplingParams) if field.name != "prompt_logprobs"]

if TYPE_CHECKING:
    Sampling = Body
else:  # The body has every field of SamplingParams, which validates them itself.
    _hints = get_type_hints(SamplingParams)
    Sampling = create_model(
        "Sampling",
        __base__=Body,
        **{name: (SkipValidation[_hints[name] | None], None) for name in SAMPLING},
    )


class GenerationBody(Sampling):
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: Object | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    n: Annotated[int, Field(ge=1, le=limits.MAX_CHOICES)] | None = None
    best_of: int | None = None
    num_beams: Annotated[int, Field(ge=1, le=limits.MAX_BEAMS)] | None = None
    stop: Stops | None = None
    stop_token_ids: Annotated[Ids, Field(max_length=limits.MAX_LISTED_TOKENS)] | None = None
    logit_bias: Annotated[Biases, Field(max_length=limits.MAX_LISTED_TOKENS)] | None = None

    def params(self, **translated: Any) -> SamplingParams:
        """`translated` has the parameters that this route names or types differently."""
        for name, advice in UNSUPPORTED_FIELDS.items():
            if (self.model_extra or {}).get(name):
                raise ApiError(400, f"{name} is not supported. {advice}", name)
        if self.best_of not in (None, self.n or 1):
            raise ApiError(400, "best_of can only equal n. For a search, use num_beams.", "best_of")
        given = {name: getattr(self, name) for name in SAMPLING} | translated
        with _errors_about("response_format"):
            if (schema := schema_of(self.response_format)) is not None:
                if given["json_schema"] is not None:
                    raise RequestError("Give response_format or json_schema, not both.")
                given["json_schema"] = schema
        if self.stop is not None:  # Web forms send an empty string for a blank field.
            strings = [self.stop] if isinstance(self.stop, str) else self.stop
            given["stop"] = list(filter(None, strings))
        given = {name: value for name, value in given.items() if value is not None}
        try:
            return SamplingParams(**given)
        except RequestError:
            for name, value in given.items():  # Find a field that is invalid by itself, to name it.
                with _errors_about(name):
                    SamplingParams(**{name: value})
            raise


class ChatBody(GenerationBody, WithTools):
    messages: Messages
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool | None = None
    top_logprobs: NumLogprobs | None = None


class CompletionBody(GenerationBody):
    prompt: Prompts
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    echo: bool | None = None
    logprobs: NumLogprobs | None = None

    @property
    def prompts(self) -> list[Any]:
        if isinstance(self.prompt, str) or isinstance(self.prompt[0], int):
            return [self.prompt]
        return self.prompt


class TokenizeBody(WithTools):
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None


class DetokenizeBody(Body):
    tokens: Ids


@contextmanager
def _errors_about(param: str) -> Iterator[None]:
    """Turn a RequestError into a 400 response whose `param` names the field."""
    try:
        yield
    except RequestError as error:
        raise ApiError(400, str(error), param) from None
