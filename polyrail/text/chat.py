"""A conversation, with the tools that its reply may call."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from polyrail.checks import Checks
from polyrail.errors import RequestError, suggest

TOOL_FORMATS = ("hermes", "llama3", "glm4", "chatglm3", "granite3", "lfm2")
REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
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
    """`auto`, which is the default, `none`, `required`, one function, or `allowed_tools`."""
    parallel_tool_calls: bool = True
    """Whether a reply may make several calls."""
    template_kwargs: Mapping[str, Any] | None = None
    """Variables for the chat template, such as `enable_thinking`."""
    tool_format: str | None = None
    """The format of tool calls. By default, it is learnt from the chat template."""
    reasoning: bool = False
    """Whether the reply may start with a thought, even before forced JSON or a call."""
    reasoning_effort: str | None = None
    """`none` turns thinking off. Any other level turns it on, and is passed to the template."""
    reasoning_budget: int | None = None
    """With `reasoning`: a thought is closed once it has this many tokens."""
    add_generation_prompt: bool | None = None
    """Whether the prompt starts a new turn. By default it does, unless it continues a message."""
    continue_final_message: bool | None = None
    """Whether the last message is left open. By default it is, if it is the assistant's text."""

    def __post_init__(self) -> None:
        check.choice("tool_format", self.tool_format, TOOL_FORMATS)
        check.choice("reasoning_effort", self.reasoning_effort, REASONING_EFFORTS)
        check.integer("reasoning_budget", self.reasoning_budget, low=0)
        check.flag("parallel_tool_calls", self.parallel_tool_calls)
        for name in ("reasoning", "add_generation_prompt", "continue_final_message"):
            check.flag(name, getattr(self, name))
        if self.add_generation_prompt and self.continue_final_message:
            raise RequestError(
                "add_generation_prompt starts a new turn, and continue_final_message does not. "
                "Set only one of them."
            )
        if not isinstance(self.tools, list | tuple | None):
            raise RequestError(f"tools must be a list of objects such as {TOOL_EXAMPLE}.")
        names = [_name(tool, f"tools[{index}]") for index, tool in enumerate(self.tools or ())]
        if len(set(names)) < len(names):
            raise RequestError("Two tools have the same name. Give each its own.")
        self._check_choice(names)

    @property
    def functions(self) -> dict[str, Mapping[str, Any]]:
        """The functions that the reply may call, by name."""
        mode, chosen = self._choice()
        offered = {tool["function"]["name"]: tool["function"] for tool in self.tools or ()}
        if mode == "none":
            return {}
        return offered if chosen is None else {name: offered[name] for name in chosen}

    @property
    def must_call(self) -> bool:
        return self._choice()[0] in ("required", "function")

    @property
    def max_calls(self) -> int | None:
        return 1 if self._choice()[0] == "function" or not self.parallel_tool_calls else None

    @property
    def constrains_calls(self) -> bool:
        """Whether a call's arguments are held to its schema while they are sampled."""
        return self.must_call or any(one.get("strict") for one in self.functions.values())

    def _choice(self) -> tuple[str, list[str] | None]:
        """Return the kind of `tool_choice`, and the names that it lists, if it lists any."""
        match self.tool_choice:
            case {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [*tools]}}:
                check.choice("mode of allowed_tools", str(mode), ("auto", "required"))
                return mode, [_name(tool, "Each of allowed_tools") for tool in tools]
            case {}:
                return "function", [_name(self.tool_choice, "tool_choice")]
        check.choice("tool_choice", self.tool_choice, ("auto", "none", "required"))
        return str(self.tool_choice or "auto"), None

    def _check_choice(self, names: list[str]) -> None:
        chosen = self._choice()[1]
        if self.must_call and (not names or chosen == []):
            raise RequestError(
                "tool_choice needs tools to choose from. Give some, or leave it out."
            )
        if name := min(set(chosen or ()).difference(names), default=None):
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
