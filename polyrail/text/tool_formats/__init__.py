"""The formats in which models call tools. Each format's class both writes and parses its calls."""

from polyrail.text.tool_formats.base import ToolFormat
from polyrail.text.tool_formats.glm import ChatGlm3, Glm4
from polyrail.text.tool_formats.hermes import Hermes
from polyrail.text.tool_formats.llama3 import Llama3

__all__ = ["FORMATS", "ToolFormat", "detect_tool_format"]

FORMATS = {"hermes": Hermes(), "llama3": Llama3(), "glm4": Glm4(), "chatglm3": ChatGlm3()}


def detect_tool_format(template: str) -> str | None:
    """Return the name of the format whose markers appear in a chat template's source."""
    if "<tool_call>" in template:
        return "hermes"
    if "<|python_tag|>" in template or "ipython" in template:
        return "llama3"
    if "[gMASK]" in template:
        return "glm4" if "<sop>" in template else "chatglm3"
    return None
