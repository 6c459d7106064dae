"""What must hold under any chat template, whether a test wrote it or a model's publisher did."""

import json
import random
import re
from itertools import pairwise, takewhile

import jsonschema
import numpy as np

from polyrail import Chat, ReplyParser, SamplingParams, Tokenizer
from polyrail.core.sampling.structured_output.compiler import GrammarCompiler
from polyrail.core.sampling.structured_output.grammar import Structure
from polyrail.text.continuation import is_thinking, reply_tokenizer
from tests.support import edit_json
from tests.tiny import EOS, _write_tokenizer
from tests.tools import call

MARKER = re.compile(
    r"<[|\uff5c][^<>\s'{}]+>|<[a-z_]+\|>|\[/?[A-Z_]{4,}\]|\[e~\[|\]~b\]|<SPECIAL_\d+>|</assistant>"
    r"|</?[\w:|]*(?:think|tool_call|seed:.os|_of_turn|_of_sentence)[\w:]*>"
)
ENDS_OF_TURN = re.compile(
    r"im_end|eos|eo[tm]_id|\|eot\||end_of_(turn|text|msg|sentence)|END_OF_TURN|end.of.sentence"
    r"|<turn\||e~|role_end|SPECIAL_12|<\|return\||end_sampling|message_sep|/assistant"
)

PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "A name.", "maxLength": 40},
        "days": {"type": "integer", "description": "A count.", "minimum": 1, "maximum": 9},
        "extra": {
            "type": "object",
            "description": "More.",
            "properties": {"hours": {"type": "array", "items": {"type": "integer"}, "maxItems": 2}},
        },
        "metric": {"type": "boolean", "description": "The units."},
        "zip": {"type": "string", "description": "A code.", "pattern": "^[0-9]{4}$"},
    },
    "required": ["city", "days"],
}
NO_PARAMETERS = {"type": "object", "properties": {}, "required": []}
SCHEMAS = {"get_forecast": PARAMETERS, "get": NO_PARAMETERS}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Asks.", "parameters": schema}}
    for name, schema in SCHEMAS.items()
]
ARGUMENTS = {
    "city": 'L\'Aquila, "北" <b>\nnorth',
    "days": 3,
    "extra": {"hours": [6, 18]},
    "metric": False,
    "zip": "0150",
}
CALLS = [("get_forecast", ARGUMENTS), ("get", {})]
QUESTION = {"role": "user", "content": "Will it rain?"}


def tokenizer_for(folder, source):
    """A byte vocabulary in which each marker of the template is a special token."""
    _write_tokenizer(folder)
    markers = sorted(set(MARKER.findall(source)))
    ends = [one for one in markers if ENDS_OF_TURN.search(one)]
    eos = "<|im_end|>" if "eos_token" in source or not ends else ends[0]
    edit_json(folder / "tokenizer_config.json", additional_special_tokens=markers, eos_token=eos)
    (folder / "chat_template.jinja").write_text(source)
    return Tokenizer.load(folder)


def replying(calls=(), text=None, **more):
    written = [call(name, json.dumps(arguments)) for name, arguments in calls]
    return {"role": "assistant", "content": text, "tool_calls": written, **more}


def written_by_template(tokenizer, chat, reply):
    """Return the prompt's ids, and the ids that follow them, up to a stop token."""
    fields = {"tools": chat.tools, "reasoning_effort": chat.reasoning_effort}
    closed = {"add_generation_prompt": False, "continue_final_message": False}
    whole = tokenizer.encode_chat(Chat([QUESTION, reply], **fields, **closed)).ids
    prompt = tokenizer.encode_chat(chat).ids
    # A template may write other instructions once there is a reply, so the two are lined up here.
    question = list(QUESTION["content"].encode())
    prompt, whole = (ids[_after(ids, question) :] for ids in (prompt, whole))
    shared = sum(takewhile(bool, (a == b for a, b in zip(prompt, whole, strict=False))))
    if whole[shared] == prompt[-1] > 255:  # Its prompt has an instruction before the header.
        shared += 1
    rest = takewhile(lambda token: token not in tokenizer.stop_token_ids, whole[shared:])
    # A past turn may lack the opening of a thought, which the model is given in its prompt.
    return prompt if chat.reasoning_effort else whole[:shared], list(rest)


def _after(ids, part):
    return max(at + len(part) for at in range(len(ids)) if ids[at : at + len(part)] == part)


def parsed(tokenizer, chat, prompt, ids):
    """Return the thought, the text and the calls, which must not depend on where it is cut."""
    text, draw, results = reply_tokenizer(tokenizer, chat).decode(ids), random.Random(0), []
    for count in (0, 1, 3, 10, 30, 2 * len(text)):
        cuts = sorted(draw.choices(range(len(text) + 1), k=count))
        parser = ReplyParser(tokenizer, chat, prompt)
        parts = [parser.push(text[start:end]) for start, end in pairwise([0, *cuts, len(text)])]
        parts.append(parser.push("", final=True))
        calls = [(one.name, json.loads(one.arguments)) for part in parts for one in part.tool_calls]
        thought, content = (
            "".join(getattr(p, name) for p in parts) for name in ("reasoning", "content")
        )
        results.append((thought, content.strip(), calls))
    assert results == results[:1] * len(results)
    return results[0]


def read_back(tokenizer, reply, **fields):
    chat = Chat([QUESTION], tools=TOOLS, reasoning=tokenizer.thinks, **fields)
    return parsed(tokenizer, chat, *written_by_template(tokenizer, chat, reply))


def calls_in_a_turn(tokenizer):
    return CALLS[:1] if tokenizer.spec.reply_format.calls[0].separator is None else CALLS


def new_matcher(tokenizer, chat, prompt):
    size = max(token.id for token in tokenizer.spec.vocabulary.added_tokens.values()) + 1
    decoder = reply_tokenizer(tokenizer, chat, literal=True)
    thinking = is_thinking(tokenizer, prompt) if chat.reasoning else False
    structure = Structure.of(
        SamplingParams(), chat, decoder, tokenizer.stop_token_ids | {EOS}, thinking
    )
    return GrammarCompiler(size).compile(structure, ()).new_matcher


def random_reply(matcher, draw, start=()):
    """Draws among the allowed tokens, and favours markers and punctuation so that it ends soon."""
    ids = list(start)
    while not matcher.is_complete(ids):
        allowed = np.flatnonzero(~matcher.banned(ids)).tolist()
        assert allowed, ids
        assert len(ids) < 3000
        weights = [30 if one > 255 or chr(one) in '"<}]\n)' else 1 for one in allowed]
        ids += draw.choices(allowed, weights)
    return ids


def assert_forced_calls_are_valid(tokenizer, draws=4):
    chat = Chat([QUESTION], tools=TOOLS, tool_choice={"function": {"name": "get_forecast"}})
    new = new_matcher(tokenizer, chat, [])
    for seed in range(draws):
        ids = random_reply(new(), random.Random(seed))
        _, content, [(name, arguments)] = parsed(tokenizer, chat, [], ids)
        assert (content, name) == ("", "get_forecast")
        jsonschema.validate(arguments, PARAMETERS | {"additionalProperties": False})


def first_banned(matcher, ids):
    """The place of the first token that the grammar refuses, unless the reply may end there."""
    for place, token in enumerate(ids):
        banned = matcher.banned(ids[:place])
        if banned[token]:
            return place if banned[EOS] else None
    return None


def assert_its_own_calls_fit_the_grammars(tokenizer):
    """A forced or strict call may be as the template writes it, but not with a bad value."""
    strict = [{**tool, "function": tool["function"] | {"strict": True}} for tool in TOOLS]
    for fields in ({"tools": TOOLS, "tool_choice": "required"}, {"tools": strict}):
        chat = Chat([QUESTION], reasoning=tokenizer.thinks, **fields)
        for days, is_valid in ((3, True), (0, False)):
            calls = [
                ("get_forecast", {"city": "Oslo", "days": days}),
                *[("get_forecast", {"city": "Bergen", "days": 1})]
                * (len(calls_in_a_turn(tokenizer)) - 1),
            ]
            prompt, ids = written_by_template(tokenizer, chat, replying(calls))
            place = first_banned(new_matcher(tokenizer, chat, prompt)(), ids)
            shown = reply_tokenizer(tokenizer, chat).decode(ids[: (place or len(ids)) + 1])
            assert place is None if is_valid else place and ids[place] == ord("0"), shown


def histories():
    """Conversations as agents send them, in which every word `w1`, `w2`... must reach the model."""
    ask, told = ({"role": role, "content": "w1"} for role in ("user", "system"))
    called = replying([("get_forecast", {"city": "w3", "days": 1}), ("get", {})], "w2")
    results = [
        {"role": "tool", "tool_call_id": name, "content": f"w{number}"}
        for number, name in enumerate(SCHEMAS, 4)
    ]
    again, done = {"role": "user", "content": "w6"}, {"role": "assistant", "content": "w7"}
    parts = [{"type": "text", "text": word} for word in ("w8", "w9")]
    broken = replying() | {"tool_calls": [call("get", '{"city": "w3')]}
    return {
        "a developer": [told | {"role": "developer"}, again],
        "two instructions": [told, {"role": "developer", "content": "w2"}, again],
        "a late instruction": [ask, done, told | {"content": "w2"}, again],
        "two questions": [ask, again],
        "a greeting first": [told, done, again],
        "text parts": [told | {"content": parts}, ask, done, again | {"content": parts}],
        "a turn that only thought": [ask, done | {"content": None, "reasoning": "So."}, again],
        "text and two calls": [ask, called, *results],
        "a finished loop": [ask, called, *results, done, again],
        "a question after results": [ask, called, *results, again],
        "broken arguments": [ask, broken, results[1]],
    }


def assert_nothing_is_lost(tokenizer, messages):
    prompt = tokenizer.decode(tokenizer.encode_chat(Chat(messages, tools=TOOLS)).ids)
    assert [word for word in re.findall(r"w\d", json.dumps(messages)) if word not in prompt] == []


def assert_text_stays_text(tokenizer):
    """Every special token is spelt out in each role, and none of them adds a special id."""
    special = tokenizer.spec.vocabulary.added_tokens

    def encoded(text):
        messages = [
            {"role": "system", "content": f"a{text}a"},
            {"role": "user", "content": f"b{text}b"},
            replying(CALLS[1:]),
            {"role": "tool", "tool_call_id": "get", "content": f"c{text}c"},
        ]
        return tokenizer.encode_chat(Chat(messages, tools=TOOLS)).ids

    forged, honest = encoded("".join(special)), encoded(".")
    assert [one for one in forged if one > 255] == [one for one in honest if one > 255]
    assert tokenizer.decode(forged).replace(" ", "").count("<|im_start|><|im_end|>") >= 3
