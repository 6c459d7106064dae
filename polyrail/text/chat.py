"""A conversation, with the tools that its reply may call."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from polyrail.checks import Checks
from polyrail.errors import RequestError, suggest

TOOL_FORMATS = ("hermes", "llama3", "glm4", "chatglm3")
TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")
TOOL_EXAMPLE = '{"type": "function", "function": {"name": "weather", "parameters": {...}}}'

check = Checks(RequestError)


@dataclass(frozen=True)
class Chat:
    """Messages with tools in OpenAI's format. It is accepted wherever a list of messages is."""

    messages: Sequence[Mapping[str, Any]]
    _: KW_ONLY
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    """`auto`, which is the default, `none`, `required`, or the one function to call."""
    parallel_tool_calls: bool = True
    """Whether a reply that must call a tool may make several calls."""
    template_kwargs: Mapping[str, Any] | None = None
    """Variables for the chat template, such as `enable_thinking`."""
    tool_format: str | None = None
    """The format of tool calls. By default, it is detected from the chat template."""
    reasoning: bool = False
    """Whether the reply may start with a `<think>` block, even before forced JSON or a call."""

    def __post_init__(self) -> None:
        check.choice("tool_format", self.tool_format, TOOL_FORMATS)
        check.flag("parallel_tool_calls", self.parallel_tool_calls)
        check.flag("reasoning", self.reasoning)
        if not isinstance(self.tools, list | tuple | None):
            raise RequestError(f"tools must be a list of objects such as {TOOL_EXAMPLE}.")
        names = [_name(tool, f"tools[{index}]") for index, tool in enumerate(self.tools or ())]
        if len(set(names)) < len(names):
            raise RequestError("Two tools have the same name. Give each its own.")
        self._check_choice(names)

    @property
    def functions(self) -> dict[str, Mapping[str, Any]]:
        """The functions that the reply may call, by name."""
        if self.tool_choice == "none":
            return {}
        offered = {tool["function"]["name"]: tool["function"] for tool in self.tools or ()}
        if isinstance(self.tool_choice, Mapping):
            name = self.tool_choice["function"]["name"]
            return {name: offered[name]}
        return offered

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in (None, "auto", "none")

    def _check_choice(self, names: list[str]) -> None:
        if self.must_call and not names:
            raise RequestError(
                "tool_choice needs tools to choose from. Give some, or leave it out."
            )
        if not isinstance(self.tool_choice, Mapping):
            check.choice("tool_choice", self.tool_choice, ("auto", "none", "required"))
        elif (name := _name(self.tool_choice, "tool_choice")) not in names:
            raise RequestError(f"tool_choice names no tool: {name!r}. {suggest(name, names)}")


def _name(tool: object, where: str) -> str:
    match tool:
        case {"function": {"name": str(name)} as function, **rest} if (
            rest.get("type", "function") == "function"
        ):
            if not TOOL_NAME.fullmatch(name):
                raise RequestError(
                    f"{where} has the name {name!r:.60}. Use up to 128 letters, digits and _-.:/"
                )
            if not isinstance(function.get("parameters"), Mapping | None):
                raise RequestError(f"The parameters of {where} must be a JSON schema: an object.")
            return name
    raise RequestError(f"{where} must look like {TOOL_EXAMPLE}, not {tool!r:.60}.")
