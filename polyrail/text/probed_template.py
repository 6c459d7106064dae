"""One chat template, with what rendering samples has shown about it."""

from collections.abc import Collection, Mapping, Sequence
from itertools import combinations
from typing import Any

from polyrail.errors import RequestError
from polyrail.text import spellings
from polyrail.text.messages import Message, TextParts
from polyrail.text.replies import samples
from polyrail.text.replies.learning import learn_reply_format
from polyrail.text.replies.samples import THINKING_OFF, THINKING_ON
from polyrail.text.templates import render
from polyrail.text.tracers import Tracers

QUESTION: Message = {"role": "user", "content": samples.QUESTION}
ANSWERED = [QUESTION, samples.reply(samples.ANSWER), QUESTION]
CALL = samples.reply("", samples.SIMPLE_CALLS[0])["tool_calls"][0] | {"id": "call_as_clients_write"}
CALLED = [
    QUESTION,
    samples.reply() | {"tool_calls": [CALL]},
    {"role": "tool", "content": "", "tool_call_id": CALL["id"], "name": samples.FUNCTIONS[0]},
]
TWO_PARTS = ["zqparta", "zqpartb"]


class ProbedTemplate:
    def __init__(self, source: str, variables: Mapping[str, Any], stops: Collection[str]) -> None:
        """`variables` has `bos_token` and the like, and `stops` the text of the stop tokens."""
        self.source, self._variables = source, {"tools": None, "documents": None, **variables}
        self._spellings: list[spellings.Spelling] = []
        self._thought_field: str | None = None
        self._roles_with_parts: Collection[str] = ()

        if self.sample([QUESTION], {}) is None and self.sample([QUESTION], {"tools": []}):
            self._variables["tools"] = []  # It was written only for chats with tools.
        # A template may mention tools and yet ignore or fail on those that it is given.
        offered = self.sample([QUESTION], {"tools": samples.TOOLS}) if "tools" in source else None
        self.takes_tools = samples.FUNCTIONS[0] in (offered or "")
        self._sample_tools = {"tools": samples.TOOLS} if self.takes_tools else {}
        self._find_spellings(ANSWERED, spellings.FOR_TEXT)
        self.mentions_calls = "tool_calls" in source
        if self.mentions_calls:
            self._find_spellings(CALLED, spellings.FOR_CALLS)
            if self._takes_null_content():
                self._spellings.insert(0, spellings.null_content_as_given)
        self._roles_with_parts = list(
            filter(self._joins_parts, ("system", "user", "assistant", "tool"))
        )
        self.learnt = learn_reply_format(self.render_reply, source, stops)
        self._thought_field = self.learnt.thoughts.field if self.learnt.thoughts else None
        on, off = (self.sample([QUESTION], switch) for switch in (THINKING_ON, THINKING_OFF))
        self.can_switch_thinking = on != off

    def render(
        self, messages: list[Message], variables: Mapping[str, Any], starts_turn: bool
    ) -> str:
        if self._thought_field:
            messages = spellings.with_thoughts_in(self._thought_field, messages)
        messages = spellings.with_parts_for(self._roles_with_parts, messages)
        for spell in self._spellings:
            messages = spell(messages)
        fixed = {"messages": messages, "add_generation_prompt": starts_turn}
        return render(self.source, {**self._variables, **variables, **fixed})

    def render_reply(self, reply: Message | None, variables: Mapping[str, Any]) -> str | None:
        """As `samples.Render` describes."""
        messages = [QUESTION, reply] if reply else [QUESTION]
        text = self.sample(messages, {**self._sample_tools, **variables}, starts_turn=not reply)
        return text and text.rpartition(samples.QUESTION)[2]

    def sample(
        self, messages: list[Message], variables: Mapping[str, Any], starts_turn: bool = True
    ) -> str | None:
        try:
            return self.render(messages, variables, starts_turn)
        except RequestError:
            return None

    def _find_spellings(self, sample: list[Message], options: Sequence[spellings.Spelling]) -> None:
        """Adopt the fewest spellings with which all of the sample is rendered, if any do that."""
        tracers, known = Tracers(sample), self._spellings
        for chosen in (one for count in range(3) for one in combinations(options, count)):
            self._spellings = [*chosen, *known]
            text = self.sample(tracers.messages, self._sample_tools)
            if text and not tracers.missing_from(text) and "'text':" not in text:
                return
        self._spellings = known

    def _takes_null_content(self) -> bool:
        """Others fail on it, or print it."""
        with_null = spellings.null_content_beside_calls(CALLED)
        null, empty = (self.sample(one, self._sample_tools) for one in (with_null, CALLED))
        return null is not None and empty is not None and len(null) <= len(empty)

    def _joins_parts(self, role: str) -> bool:
        conversations = {"system": [{"role": role}, QUESTION], "tool": CALLED}
        self._roles_with_parts = (role,)
        messages = [
            message | {"content": TextParts.of(TWO_PARTS)} if message["role"] == role else message
            for message in conversations.get(role, ANSWERED)
        ]
        text = self.sample(messages, {}) or ""
        between = text.partition(TWO_PARTS[0])[2].partition(TWO_PARTS[1])
        # A template that expects a string prints the list, with its quotation marks.
        return bool(between[1]) and not any(quote in between[0] for quote in "'\"")
