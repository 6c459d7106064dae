"""A tiny model whose words are scripted: it thinks, calls the weather tool, and then answers."""

from contextlib import contextmanager

import pydantic

from tests.server.servers import on_a_thread
from tests.support import scripted
from tests.templates import CALLING
from tests.tiny import EOS, write_tiny

QUESTION, RESULT, ANSWER = "Is it raining in Oslo?", "Rain, 4 degrees", "Yes, it rains."
THOUGHT = "I should ask."
CALL = (
    "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"
)
ARGUMENTS = {"city": "Oslo", "days": 2}
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city", "days"],
    "additionalProperties": False,
}


class Verdict(pydantic.BaseModel):
    """Every document that fits is short, so that a model with random weights ends one."""

    rains: bool
    degrees: int = pydantic.Field(ge=0, le=9)


@contextmanager
def serving_an_agent(folder, **options):
    write_tiny(folder, max_position_embeddings=32768)
    (folder / "chat_template.jinja").write_text(CALLING["tags, with Python's values"])
    with on_a_thread(folder, {"num_blocks": 4096}, **options) as served:
        yield served


def saying(text):
    return scripted([*text.encode(), EOS])


@contextmanager
def in_a_tool_loop():
    """Yields the text of each prompt that the model has been given."""
    prompts = {}

    def words(prompt):
        text = bytes(token for token in prompt if token < 256).decode()
        prompts[text] = None
        reply = ANSWER if RESULT in text else f"<think>\n{THOUGHT}\n</think>\n\n{CALL}"
        return [*reply.encode(), EOS]

    with scripted(words):
        yield prompts
