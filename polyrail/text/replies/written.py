"""The call formats that no chat template shows, so that they cannot be learnt."""

from dataclasses import replace

from polyrail.text.replies.format import (
    JSON_TYPES,
    CallSyntax,
    Delimiters,
    KeywordSyntax,
    ReplyFormat,
)
from polyrail.text.replies.patterns import NAME

HERMES = CallSyntax(
    head=f'<tool_call>\n{{"name": "{NAME}", "arguments": ', tail="}\n</tool_call>", separator="\n"
)

PYTHON_TAG = "<|python_tag|>"
LLAMA3 = CallSyntax(head=f'{{"name": "{NAME}", "parameters": ', tail="}", after_text=PYTHON_TAG)

GLM_TURN = "<|assistant|>"
GLM4 = CallSyntax(head=f"{NAME}\n", after_text=GLM_TURN, separator=GLM_TURN)
"""Each call is an assistant turn whose first line is the function's name."""

PYTHON_KEYWORDS = KeywordSyntax(
    first="",
    next=", ",
    values=dict.fromkeys(JSON_TYPES, Delimiters("=", "")) | {"string": Delimiters('="', '"')},
    other_strings=(Delimiters("='", "'"),),
)
CHATGLM3 = (
    # A forced call unpacks a JSON object, so that the whole schema can be enforced.
    replace(GLM4, head=f"{NAME}\n ```python\ntool_call(**", tail=")\n```"),
    replace(GLM4, head=f"{NAME}\n```python\ntool_call(", tail=")\n```", keywords=PYTHON_KEYWORDS),
    replace(GLM4, head=f"{NAME}\ntool_call(", tail=")", keywords=PYTHON_KEYWORDS),
)

GRANITE3 = CallSyntax(
    opening="<|tool_call|>[",
    head=f'{{"name": "{NAME}", "arguments": ',
    tail="}",
    separator=", ",
    closing="]",
)
LFM2 = CallSyntax(
    opening="<|tool_call_start|>[",
    head=f"{NAME}(",
    tail=")",
    separator=", ",
    closing="]<|tool_call_end|>",
    keywords=PYTHON_KEYWORDS,
)

WRITTEN_FORMATS = {
    "hermes": ReplyFormat(calls=(HERMES,)),
    "llama3": ReplyFormat(calls=(LLAMA3,), ignored=(PYTHON_TAG,)),
    "glm4": ReplyFormat(calls=(GLM4,), ignored=(GLM_TURN,), has_header=True),
    "chatglm3": ReplyFormat(calls=CHATGLM3, ignored=(GLM_TURN,), has_header=True),
    "granite3": ReplyFormat(calls=(GRANITE3,)),
    "lfm2": ReplyFormat(calls=(LFM2,)),
}

HARMONY_TURN, HARMONY_ASIDE = "<|end|><|start|>assistant", "<|channel|>commentary<|message|>"
HARMONY = ReplyFormat(
    calls=tuple(
        CallSyntax(head=f"{head} {content_type}<|message|>", after_text=HARMONY_TURN)
        for head in (
            f"<|channel|>commentary to=functions.{NAME}",
            f"<|channel|>analysis to=functions.{NAME}",
            f" to=functions.{NAME}<|channel|>commentary",
        )
        for content_type in ("<|constrain|>json", "json", "")
    ),
    ignored=(HARMONY_TURN, HARMONY_ASIDE, "<|channel|>final<|message|>"),
)

BEYOND_THE_TEMPLATE = {
    PYTHON_TAG: WRITTEN_FORMATS["llama3"],
    " to=functions.": HARMONY,
    "<tool_call>": WRITTEN_FORMATS["hermes"],
}
"""Llama 3 and gpt-oss also write calls in ways that their templates do not, and a model with
Hermes's tags may put Hermes's JSON in them. The keys identify those templates."""

TELLTALES = {
    "<tool_call>": "hermes",
    PYTHON_TAG: "llama3",
    "ipython": "llama3",
    "<sop>": "glm4",
    "[gMASK]": "chatglm3",
    "<|tool_call|>": "granite3",
    "<|tool_list_start|>": "lfm2",
}


def with_calls_of(reply_format: ReplyFormat, name: str) -> ReplyFormat:
    """Replace a format's calls with a written format's. Its thoughts and text stay as they are."""
    written = WRITTEN_FORMATS[name]
    return replace(
        reply_format, calls=written.calls, ignored=written.ignored, has_header=written.has_header
    )


def guess_written_format(template: str) -> str | None:
    """For a template that shows no call: the format whose markers appear in its source."""
    return next((name for marker, name in TELLTALES.items() if marker in template), None)
