"""Writes tools, calls and results as the text of messages, for a format with no place for them."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from polyrail.text.messages import Message
from polyrail.text.replies.format import Call, CallSyntax, ReplyFormat, to_json
from polyrail.text.replies.written import CHATGLM3, GLM4

Function = Mapping[str, Any]


class ToolsAsText:
    def __init__(self, syntax: CallSyntax) -> None:
        self._syntax = syntax

    def with_tools(self, messages: list[Message], tools: Sequence[Function]) -> list[Message]:
        """Describe the tools in the first message, since some templates refuse a system message."""
        first, *others = messages
        example = {"PARAMETER": "VALUE"} if self._syntax.keywords else {}
        form = self._syntax.write([("NAME", example)]).replace("{}", "ARGUMENTS")
        offer = (
            "These functions are available:\n"
            + "".join(f"{to_json(tool['function'])}\n" for tool in tools)
            + f"\nTo call one, reply in this form:\n{form}"
        )
        texts = [offer, first["content"]] if first["role"] == "user" else [first["content"], offer]
        return [first | {"content": "\n\n".join(filter(None, texts))}, *others]

    def with_calls(self, messages: list[Message]) -> list[Message]:
        """Rewrite earlier calls and their results as ordinary messages."""
        written: list[Message] = []
        for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
            if are_results:
                written += self._write_results([message["content"] for message in run])
                continue
            for message in run:
                functions = [call["function"] for call in message.get("tool_calls", ())]
                calls = [(function["name"], function["arguments"]) for function in functions]
                written += self._write_calls(message, calls) if calls else [message]
        return written

    def _write_calls(self, message: Message, calls: list[Call]) -> list[Message]:
        text = "\n".join(filter(None, [message["content"], self._syntax.write(calls)]))
        kept = {key: value for key, value in message.items() if key != "tool_calls"}
        return [kept | {"content": text}]

    def _write_results(self, texts: list[str]) -> list[Message]:
        """All results go in one message, because many templates require roles to alternate."""
        tagged = [f"<tool_response>\n{text}\n</tool_response>" for text in texts]
        return [{"role": "user", "content": "\n".join(tagged)}]


class Glm4ToolsAsText(ToolsAsText):
    """The system prompts here and in ChatGLM3's class are those that the models were trained on."""

    def with_tools(self, messages: list[Message], tools: Sequence[Function]) -> list[Message]:
        prompt = self._system_prompt([tool["function"] for tool in tools])
        return [{"role": "system", "content": prompt}, *messages]

    def _system_prompt(self, functions: Sequence[Function]) -> str:
        preface = (
            "你是一个名为 GLM-4 的人工智能助手。你是基于智谱AI训练的语言模型 GLM-4 模型开发的，"  # noqa: RUF001
            "你的任务是针对用户的问题和要求提供适当的答复和支持。\n\n# 可用工具"
        )
        hint = "在调用上述函数时，请使用 Json 格式表示调用的参数。"  # noqa: RUF001
        sections = [f"## {one['name']}\n\n{to_json(one, indent=4)}\n{hint}" for one in functions]
        return "\n\n".join([preface, *sections])

    def _write_calls(self, message: Message, calls: list[Call]) -> list[Message]:
        turns = [("", message["content"])] if message["content"] else []
        turns += [(name, self._write_arguments(arguments)) for name, arguments in calls]
        return [{"role": "assistant", "metadata": name, "content": body} for name, body in turns]

    def _write_arguments(self, arguments: Mapping[str, Any]) -> str:
        return to_json(arguments)

    def _write_results(self, texts: list[str]) -> list[Message]:
        return [{"role": "observation", "metadata": "", "content": text} for text in texts]


class ChatGlm3ToolsAsText(Glm4ToolsAsText):
    def _system_prompt(self, functions: Sequence[Function]) -> str:
        return (
            "Answer the following questions as best as you can. "
            f"You have access to the following tools:\n{to_json(functions, indent=4)}"
        )

    def _write_arguments(self, arguments: Mapping[str, Any]) -> str:
        keywords = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
        return f"```python\ntool_call({keywords})\n```"


def tools_as_text(reply_format: ReplyFormat) -> ToolsAsText:
    syntax = reply_format.calls[0]
    if syntax is GLM4:
        return Glm4ToolsAsText(syntax)
    return ChatGlm3ToolsAsText(syntax) if syntax is CHATGLM3[0] else ToolsAsText(syntax)
