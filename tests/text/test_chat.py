import copy

import pytest
from transformers import AutoTokenizer

from polyrail.errors import RequestError
from polyrail.text.spec import Encoded
from polyrail.text.tokenizer import Tokenizer
from tests.support import edit_json

SYSTEM = {"role": "system", "content": "Be brief."}
QUESTION = {"role": "user", "content": "Why is the sky blue?"}
ANSWER = {"role": "assistant", "content": "The sky is "}
TOOLS = [{"type": "function", "function": {"name": "<é>", "description": "Looks up & down."}}]

EVERY_HELPER = """
{{ bos_token }}{{ strftime_now('%%') }}{{ mood }}
{% if tools is not none %}
    {{ tools | tojson }}{{ tools | tojson(indent=2, sort_keys=true) }}
{% endif %}
{% for message in messages %}
    {% if not message.content %}{% continue %}{% endif %}
    {% generation %}[{{ message.content | trim }}]{% endgeneration %}
    {% if loop.index == 6 %}{% break %}{% endif %}
{% endfor %}
"""


def reference_ids(reference, messages, **options):
    continues = messages[-1]["role"] == "assistant"
    return reference.apply_chat_template(
        messages, add_generation_prompt=not continues, continue_final_message=continues, **options
    )["input_ids"]


def with_template(folder, source):
    (folder / "chat_template.jinja").write_text(source)
    return Tokenizer.load(folder)


def text_parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize(
    "messages",
    [[QUESTION], [SYSTEM, QUESTION, ANSWER, QUESTION], [SYSTEM, QUESTION, ANSWER]],
    ids=["one turn", "many turns", "continued"],
)
def test_ids_equal_those_of_transformers_for_strings_and_for_parts(chat_pair, messages):
    ours, reference = chat_pair
    expected = Encoded(reference_ids(reference, messages), truncated=False)
    whole = [one | {"content": text_parts(one["content"])} for one in messages]
    split = [
        one | {"content": text_parts(one["content"][:5], one["content"][5:])} for one in messages
    ]
    assert [ours.encode_chat(form) for form in (messages, whole)] == [expected] * 2
    lines = [one | {"content": f"{one['content'][:5]}\n{one['content'][5:]}"} for one in messages]
    assert ours.encode_chat(split).ids == reference_ids(reference, lines)


def test_a_template_that_writes_bos_gets_no_second_one(pieces):
    bos = pieces.encode("").ids
    assert pieces.encode_chat([QUESTION]).ids.count(*bos) == 1


def test_the_conversation_is_left_as_it_was(pieces):
    messages = [{"role": "user", "content": text_parts("The sky " * 50)}, dict(ANSWER)]
    before = copy.deepcopy(messages)
    assert pieces.encode_chat(messages, 30, "left").truncated
    assert messages == before


@pytest.mark.parametrize(
    "messages", [[SYSTEM, QUESTION, ANSWER], [SYSTEM, *[QUESTION] * 4, QUESTION | {"content": ""}]]
)
@pytest.mark.parametrize("options", [{}, {"tools": TOOLS, "mood": "calm"}])
def test_template_helpers_act_as_in_transformers(folder, messages, options):
    ours = with_template(folder, EVERY_HELPER)
    expected = reference_ids(AutoTokenizer.from_pretrained(folder), messages, **options)
    assert ours.encode_chat(messages, template_kwargs=options).ids == expected


def test_an_empty_open_turn_keeps_the_whitespace_of_its_header(folder):
    ours = with_template(folder, "assistant:\n\n{{ messages[-1].content | trim }}.")
    assert ours.decode(ours.encode_chat([ANSWER | {"content": ""}]).ids) == "assistant:\n\n"


def test_a_turn_that_calls_a_tool_is_closed(folder):
    ours = with_template(
        folder, "{{ messages[-1].tool_calls[0].name }} {{ add_generation_prompt }}"
    )
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "sky"}]}
    assert ours.decode(ours.encode_chat([QUESTION, call]).ids) == "sky True"


def test_named_templates_are_picked_by_whether_there_are_tools(folder):
    named = [{"name": "tool_use", "template": "sea"}, {"name": "default", "template": "sky"}]
    edit_json(folder / "tokenizer_config.json", chat_template=named)
    ours = Tokenizer.load(folder)
    assert ours.decode(ours.encode_chat([QUESTION]).ids) == "sky"
    assert ours.decode(ours.encode_chat([QUESTION], template_kwargs={"tools": TOOLS}).ids) == "sea"


def test_named_templates_with_no_default_still_serve_tools(folder):
    named = [{"name": "tool_use", "template": "sea"}]
    edit_json(folder / "tokenizer_config.json", chat_template=named)
    ours = Tokenizer.load(folder)
    assert ours.decode(ours.encode_chat([QUESTION], template_kwargs={"tools": TOOLS}).ids) == "sea"
    with pytest.raises(RequestError, match="no default chat template, only tool_use"):
        ours.encode_chat([QUESTION])


def test_a_model_without_a_template_says_so(gpt2):
    assert not gpt2.has_chat_template
    with pytest.raises(RequestError, match=r"no chat template.*plain prompt"):
        gpt2.encode_chat([QUESTION])


@pytest.mark.parametrize(
    ("conversation", "complaint"),
    [
        ([], "one or more messages"),
        ("Hello", "one or more messages"),
        (QUESTION, "one or more messages"),
        ([QUESTION, "Hello\nthere"], r"messages\[1\] must look like"),
        ([{"content": "Hello"}], "needs a role"),
        ([{"role": "user"}], "needs content"),
        ([{"role": "user", "content": 7}], "needs content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "has no URL"),
        ([{"role": "user", "content": text_parts(None)}], "Each part"),
        ([{"role": "user", "content": "a\ud83d"}], r"lone surrogate \(U\+D83D\)"),
    ],
)
def test_a_malformed_conversation_is_refused_in_one_line(pieces, conversation, complaint):
    with pytest.raises(RequestError, match=complaint) as caught:
        pieces.encode_chat(conversation)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("options", [{"messages": []}, ["tools"]])
def test_bad_template_arguments_are_refused(pieces, options):
    with pytest.raises(RequestError, match="Template arguments"):
        pieces.encode_chat([QUESTION], template_kwargs=options)


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("{{ raise_exception('Roles must alternate\\nand so on') }}", r"\(Roles must alternate\)"),
        ("{{ messages[0].content + 1 }}", "refused this conversation"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{% for %}", "not valid Jinja"),
        ("{{ messages[0].content }}", "cannot be continued"),
    ],
)
def test_a_failing_template_spoils_only_chats(folder, pieces, source, complaint):
    ours = with_template(folder, source)
    with pytest.raises(RequestError, match=complaint):
        ours.encode_chat([QUESTION, ANSWER])
    assert ours.encode("The sky") == pieces.encode("The sky")


def test_a_plain_prompt_with_a_lone_surrogate_is_refused(pieces):
    with pytest.raises(RequestError, match="lone surrogate"):
        pieces.encode("The \udcff sky")
