"""The bodies of requests. Types are strict, null means unset, and unknown fields are ignored."""

from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_type_hints

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    SkipValidation,
    WrapValidator,
    create_model,
    model_validator,
)
from pydantic import ValidationError as Invalid
from pydantic_core import PydanticCustomError

from polyrail import SamplingParams
from polyrail.core.params import STRUCTURES
from polyrail.errors import RequestError
from polyrail.server import options as limits
from polyrail.server.errors import ApiError, errors_about
from polyrail.server.foreign_fields import with_our_names
from polyrail.server.replies import schema_of


def expecting(wanted: str) -> WrapValidator:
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
    expecting("a string, a list of token ids, or a list of either, and not empty"),
]
Stop = Annotated[str, Field(max_length=limits.MAX_STOP_LENGTH)]
Stops = Annotated[
    Stop | Annotated[list[Stop], Field(max_length=limits.MAX_STOP_STRINGS, fail_fast=True)],
    expecting(
        f"up to {limits.MAX_STOP_STRINGS} strings of up to {limits.MAX_STOP_LENGTH} characters"
    ),
]
Biases = dict[Annotated[str, Field(pattern=r"^[0-9]{1,10}$")], float]
NumLogprobs = Annotated[int, Field(ge=0, le=limits.MAX_LOGPROBS)]


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")


class Body(Strict):
    model: str | None = None
    _is_large: bool = False

    @property
    def is_large(self) -> bool:
        return self._is_large

    @property
    def num_outputs(self) -> int:
        """The places that the request takes in the queue."""
        return 1

    @property
    def has_grammar(self) -> bool:
        """Whether the request may need a grammar, which can take seconds to compile."""
        return False


Objects = Annotated[list[Object], Field(fail_fast=True)]
Content = Annotated[str | Objects | None, expecting("a string or a list of parts")]
CONVERSATION = Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool", "ipython", "observation"]
    content: Content = None
    tool_calls: Objects | None = None


Messages = Annotated[list[Message], CONVERSATION]


class ChatFields(Body):
    """What every chat protocol takes, besides its own way to send messages and tools."""

    tools: Objects | None = None
    chat_template_kwargs: Object | None = None
    documents: Objects | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None
    include_reasoning: bool | None = None


class OpenAiChatFields(ChatFields):
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | Object | None,
        expecting("auto, none, required, or an object that names a function"),
    ] = None
    parallel_tool_calls: bool | None = None
    reasoning: Annotated[Object | bool | None, expecting("an object with an effort")] = None


class StreamOptions(Strict):
    include_usage: bool | None = None


SAMPLING = [
    field.name for field in fields(SamplingParams) if field.name not in ("prompt_logprobs", "lora")
]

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
    include_stop_str_in_output: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _translate(cls, given: Any) -> Any:
        return with_our_names(given, cls.model_fields)

    @property
    def has_grammar(self) -> bool:
        given = vars(self)
        return (
            any(given[name] is not None for name in (*STRUCTURES, "bad_words"))
            or self.wanted_format() not in (None, {"type": "text"})
            or given.get("tool_choice") not in (None, "auto", "none")
            or any(_is_strict(tool) for tool in given.get("tools") or ())
        )

    @property
    def num_outputs(self) -> int:
        return self.n or 1

    def wanted_format(self) -> Object | None:
        """The protocol's request for structured output, as a `response_format`."""
        return self.response_format

    def params(self, **translated: Any) -> SamplingParams:
        """`translated` has the parameters that this route names or types differently."""
        if self.best_of not in (None, self.n or 1):
            raise ApiError(400, "best_of can only equal n. For a search, use num_beams.", "best_of")
        given = {name: getattr(self, name) for name in SAMPLING} | translated
        with errors_about("response_format"):
            if (schema := schema_of(self.wanted_format())) is not None:
                if given["json_schema"] is not None:
                    raise RequestError("Give response_format or json_schema, not both.")
                given["json_schema"] = schema
        given["bad_words"] = given["bad_words"] or None
        if (stop := given["stop"]) is not None:  # Web forms send an empty string for a blank field.
            strings = [stop] if isinstance(stop, str) else stop
            given["stop"] = list(filter(None, strings))
        given = {name: value for name, value in given.items() if value is not None}
        try:
            return SamplingParams(**given)
        except RequestError:
            for name, value in given.items():  # Find a field that is invalid by itself, to name it.
                with errors_about(name):
                    SamplingParams(**{name: value})
            raise


class ChatBody(GenerationBody, OpenAiChatFields):
    messages: Messages
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool | None = None
    top_logprobs: NumLogprobs | None = None


class CompletionBody(GenerationBody):
    prompt: Prompts
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    echo: bool | None = None
    add_special_tokens: bool | None = None
    logprobs: NumLogprobs | None = None

    @property
    def prompts(self) -> list[Any]:
        if isinstance(self.prompt, str) or isinstance(self.prompt[0], int):
            return [self.prompt]
        return self.prompt

    @property
    def num_outputs(self) -> int:
        return len(self.prompts) * (self.n or 1)


class TokenizeBody(OpenAiChatFields):
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None


class DetokenizeBody(Body):
    tokens: Ids


def _is_strict(tool: Object) -> bool:
    function = tool.get("function")
    return bool((function if isinstance(function, dict) else tool).get("strict"))
