"""How each kind of model writes a tool call, and how a chat format that knows none is shown them.

The GLM prompts are those that the models were trained with.
"""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, ClassVar

from polyrail.errors import RequestError, first_line
from polyrail.text.messages import Message, check_characters

THINK, END_THINK = "<think>", "</think>"
NEW_TURN = "<|assistant|>"

Function = Mapping[str, Any]
Call = tuple[str, Mapping[str, Any]]


class CallFormat:
    """A call is `opening`, with the function's name in place of NAME, its JSON and `closing`."""

    opening: ClassVar[str]
    closing: ClassVar[str]
    between: ClassVar[str | None]
    """What parts two calls, if a turn can hold several."""
    markers: ClassVar[tuple[str, ...]]
    """A vocabulary may have these as special tokens, which text does not show."""

    def open(self, name: str) -> str:
        return self.opening.replace("NAME", name)

    def with_tools(self, messages: list[Message], functions: Sequence[Function]) -> list[Message]:
        """They join the first message, since not every template takes a system message."""
        first, *others = messages
        offer = (
            "These functions are available:\n"
            + "".join(f"{_json(function)}\n" for function in functions)
            + f"\nTo call one, reply in this form:\n{self.opening}ARGUMENTS{self.closing}"
        )
        texts = [offer, first["content"]] if first["role"] == "user" else [first["content"], offer]
        return [first | {"content": "\n\n".join(filter(None, texts))}, *others]

    def with_calls_as_text(self, messages: list[Message]) -> list[Message]:
        if messages[-1].get("tool_calls"):
            raise RequestError("The last message calls tools. Add a tool message with each result.")
        written: list[Message] = []
        for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
            if are_results:
                written += self._results([message["content"] for message in run])
                continue
            for message in run:
                calls = _calls(message)
                written += self._turns(message["content"], calls) if calls else [message]
        return written

    def _turns(self, text: str, calls: list[Call]) -> list[Message]:
        spelled = [self.open(name) + _json(arguments) + self.closing for name, arguments in calls]
        return [{"role": "assistant", "content": "\n".join(filter(None, [text, *spelled]))}]

    def _results(self, texts: list[str]) -> list[Message]:
        """As one turn, because many templates insist that roles alternate."""
        tagged = [f"<tool_response>\n{text}\n</tool_response>" for text in texts]
        return [{"role": "user", "content": "\n".join(tagged)}]


class Hermes(CallFormat):
    opening = '<tool_call>\n{"name": "NAME", "arguments": '
    closing = "}\n</tool_call>"
    between = "\n"
    markers = ("<tool_call>", "</tool_call>")


class Llama3(CallFormat):
    opening = '{"name": "NAME", "parameters": '
    closing = "}"
    between = None  # Its template refuses to read back a turn with two.
    markers = ("<|python_tag|>",)


class Glm4(CallFormat):
    """Each call is a turn of its own, whose line of metadata names the function."""

    opening = "NAME\n"
    closing = ""
    between = NEW_TURN
    markers = (NEW_TURN,)

    def with_tools(self, messages: list[Message], functions: Sequence[Function]) -> list[Message]:
        return [{"role": "system", "content": self._offer(functions)}, *messages]

    def _offer(self, functions: Sequence[Function]) -> str:
        preface = (
            "你是一个名为 GLM-4 的人工智能助手。你是基于智谱AI训练的语言模型 GLM-4 模型开发的，"  # noqa: RUF001
            "你的任务是针对用户的问题和要求提供适当的答复和支持。\n\n# 可用工具"
        )
        hint = "在调用上述函数时，请使用 Json 格式表示调用的参数。"  # noqa: RUF001
        sections = [f"## {one['name']}\n\n{_json(one, indent=4)}\n{hint}" for one in functions]
        return "\n\n".join([preface, *sections])

    def _turns(self, text: str, calls: list[Call]) -> list[Message]:
        said = [("", text)] if text else []
        return [
            {"role": "assistant", "metadata": name, "content": content}
            for name, content in said + [(name, self._body(given)) for name, given in calls]
        ]

    def _body(self, arguments: Mapping[str, Any]) -> str:
        return _json(arguments)

    def _results(self, texts: list[str]) -> list[Message]:
        return [{"role": "observation", "metadata": "", "content": text} for text in texts]


class ChatGlm3(Glm4):
    """It writes Python keywords. A schema can hold only JSON to account, so that is unpacked."""

    opening = "NAME\n ```python\ntool_call(**"
    closing = ")\n```"

    def _offer(self, functions: Sequence[Function]) -> str:
        return (
            "Answer the following questions as best as you can. "
            f"You have access to the following tools:\n{_json(functions, indent=4)}"
        )

    def _body(self, arguments: Mapping[str, Any]) -> str:
        keywords = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
        return f"```python\ntool_call({keywords})\n```"


CALL_FORMATS = {"hermes": Hermes(), "llama3": Llama3(), "glm4": Glm4(), "chatglm3": ChatGlm3()}


def format_in(template: str) -> str | None:
    """The format that a template's source gives away."""
    if "<tool_call>" in template:
        return "hermes"
    if "<|python_tag|>" in template or "ipython" in template:
        return "llama3"
    if "[gMASK]" in template:
        return "glm4" if "<sop>" in template else "chatglm3"
    return None


def _calls(message: Message) -> list[Call]:
    calls: list[Call] = []
    for call in message.get("tool_calls", ()):
        match call:
            case {"function": {"name": str(name), "arguments": dict(arguments)}}:
                check_characters(name)
                calls.append((name, arguments))
            case _:
                raise RequestError(
                    'Each of tool_calls must look like {"function": {"name": "weather", '
                    f'"arguments": "{{}}"}}}}, not {call!r:.60}.'
                )
    return calls


def _json(value: object, indent: int | None = None) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, indent=indent)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(
            f"Tools and their arguments must be JSON ({first_line(error)})."
        ) from None
