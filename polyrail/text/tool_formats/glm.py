"""GLM models write each call as an assistant turn whose first line is the function's name.

The system prompts are the ones that the models were trained with.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from polyrail.text.markers import find_unquoted
from polyrail.text.messages import Message
from polyrail.text.tool_formats.arguments import dump_arguments, from_json, from_python
from polyrail.text.tool_formats.base import Call, Function, ParsedCall, ToolFormat, to_json

NEW_TURN = "<|assistant|>"


class Glm4(ToolFormat):
    opening, closing = "NAME\n", ""
    between = NEW_TURN
    markers, has_header = (NEW_TURN,), True
    quotes = '"'

    def with_tools(self, messages: list[Message], functions: Sequence[Function]) -> list[Message]:
        return [{"role": "system", "content": self._system_prompt(functions)}, *messages]

    def _system_prompt(self, functions: Sequence[Function]) -> str:
        preface = (
            "你是一个名为 GLM-4 的人工智能助手。你是基于智谱AI训练的语言模型 GLM-4 模型开发的，"  # noqa: RUF001
            "你的任务是针对用户的问题和要求提供适当的答复和支持。\n\n# 可用工具"
        )
        hint = "在调用上述函数时，请使用 Json 格式表示调用的参数。"  # noqa: RUF001
        sections = [f"## {one['name']}\n\n{to_json(one, indent=4)}\n{hint}" for one in functions]
        return "\n\n".join([preface, *sections])

    def _write_calls(self, text: str, calls: list[Call]) -> list[Message]:
        turns = [("", text)] if text else []
        turns += [(name, self._write_arguments(arguments)) for name, arguments in calls]
        return [{"role": "assistant", "metadata": name, "content": body} for name, body in turns]

    def _write_arguments(self, arguments: Mapping[str, Any]) -> str:
        return to_json(arguments)

    def _write_results(self, texts: list[str]) -> list[Message]:
        return [{"role": "observation", "metadata": "", "content": text} for text in texts]

    def may_be_call(self, text: str, names: Collection[str]) -> bool:
        line, is_whole, _ = text.lstrip().partition("\n")
        if is_whole:
            return line.rstrip() in names
        return any(name.startswith(line.rstrip()) for name in names)

    def find_end(self, text: str) -> int | None:
        return find_unquoted(text, NEW_TURN, self.quotes)

    def parse(self, text: str, names: Collection[str]) -> list[ParsedCall]:
        line, _, body = text.lstrip().partition("\n")
        name, arguments = line.rstrip(), dump_arguments(self._parse_arguments(body))
        return [(name, arguments)] if name in names and arguments else []

    def _parse_arguments(self, body: str) -> object:
        return from_json(body)


class ChatGlm3(Glm4):
    """Arguments are Python keywords. A forced call is `**{...}`, so that a JSON schema applies."""

    opening, closing = "NAME\n ```python\ntool_call(**", ")\n```"
    quotes = "\"'"

    def _system_prompt(self, functions: Sequence[Function]) -> str:
        return (
            "Answer the following questions as best as you can. "
            f"You have access to the following tools:\n{to_json(functions, indent=4)}"
        )

    def _write_arguments(self, arguments: Mapping[str, Any]) -> str:
        keywords = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
        return f"```python\ntool_call({keywords})\n```"

    def _parse_arguments(self, body: str) -> object:
        code = body.strip()
        if code.startswith("```"):
            code = code.partition("\n")[2].removesuffix("```")
        return from_python(code.strip())
