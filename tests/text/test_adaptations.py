"""A conversation is reshaped only as far as its template needs, and loses nothing."""

import pytest

from polyrail import Chat, Engine, OptionError, RequestError
from tests.replies.checks import replying, tokenizer_for
from tests.templates import refusing
from tests.tools import TOOLS, allowing, call

ASK = "{% if add_generation_prompt %}[assistant]{% endif %}"
TURN = "[{{ m.role }}]{{ m.content }};"
CALL = "{% for c in m.tool_calls or [] %}<call>{{ c.function|tojson }}</call>{% endfor %}"
ALTERNATES = refusing("(m.role == 'user') != (loop.index0 is even)")
THINKS = "{% if m.thinking %}<t>{{ m.thinking }}</t>{% endif %}"


def template(turn=TURN, only="true", ask=ASK):
    return f"{{% for m in messages if {only} %}}{turn}{{% endfor %}}{ask}"


def said(*turns):
    return [dict(zip(("role", "content"), one.split(":"), strict=True)) for one in turns]


def result(name):
    return {"role": "tool", "tool_call_id": name, "content": name.upper()}


@pytest.fixture
def prompt(tmp_path):
    def render(source, messages, **fields):
        tokenizer = tokenizer_for(tmp_path, source)
        return tokenizer.decode(tokenizer.encode_chat(Chat(messages, **fields)).ids)

    return render


TWO_CALLS = replying([("f", {}), ("g", {})])
F, G = (f'<call>{{"name": "{name}", "arguments": {{}}}}</call>' for name in "fg")
PARTS = [{"role": "user", "content": [{"type": "text", "text": text} for text in "ab"]}]
JOINS = "{{ m.content if m.content is string else m.content|join('+', 'text') }}"


@pytest.mark.parametrize(
    ("source", "messages", "expected"),
    [
        (template(), said("developer:a", "user:b", "user:c"), "[system]a;[user]b;[user]c;"),
        (template() + "{# developer #}", said("developer:a", "user:b"), "[developer]a;[user]b;"),
        (template(only="m.role != 'system'"), said("system:a", "user:b"), "[user]a\n\nb;"),
        (template(ALTERNATES + TURN), said("user:a", "user:b"), "[user]a\n\nb;"),
        (
            template(ALTERNATES + TURN),
            said("assistant:a", "user:b"),
            "[user];[assistant]a;[user]b;",
        ),
        (
            template(refusing("m.role == 'system' and not loop.first") + TURN),
            said("system:a", "system:b", "user:c", "system:d"),
            "[system]a\n\nb;[user]c;[user]d;",
        ),
        (
            template(refusing("m.tool_calls|length > 1") + TURN + CALL),
            [*said("user:a"), TWO_CALLS, result("g"), result("f")],
            f"[user]a;[assistant];{F}[tool]F;[assistant];{G}[tool]G;",
        ),
        (
            template("[{{ m.role }}]{{ '' if m.tool_calls else m.content }};" + CALL),
            [*said("user:a"), replying([("f", {})], "Wait."), result("f")],
            f"[user]a;[assistant]Wait.;[assistant];{F}[tool]F;",
        ),
        (template(), PARTS, "[user]a\nb;"),
        (template(JOINS), PARTS, "a+b"),
        (template("{% for p in m.content %}({{ p.text }}){% endfor %}"), said("user:ab"), "(ab)"),
        (
            template(),
            [{"role": "assistant", "content": None, "refusal": "No."}, *said("user:a")],
            "[assistant]No.;[user]a;",
        ),
        (
            template("[{{ m.role }}]" + THINKS + "{{ m.content }};"),
            [*said("user:a"), replying(text="c", reasoning_content="b"), *said("user:d")],
            "[user]a;[assistant]<t>b</t>c;[user]d;",
        ),
    ],
)
def test_a_history_is_adapted_to_its_template(prompt, source, messages, expected):
    assert prompt(source, messages) == f"{expected}[assistant]"


@pytest.mark.parametrize("arguments", ['{"city": "Os', "[1]", r'{"city": "\ud83d"}'])
def test_broken_arguments_stay_visible_to_the_model(prompt, arguments):
    past = {"role": "assistant", "tool_calls": [call("f", arguments)]}
    source = template(
        TURN
        + CALL.replace("c.function|tojson", "c.function.name ~ c.function.arguments.values()|join")
    )
    assert f"f{arguments}</call>" in prompt(source, [*said("user:a"), past, result("f")])


def test_ids_get_nine_characters_and_still_match_their_results(prompt):
    ids = "{% for c in m.tool_calls or [] %}" + refusing("c.id|length != 9")
    source = template(ids + "<{{ c.id }}>{% endfor %}{{ m.content }}<{{ m.tool_call_id }}>" + CALL)
    text = prompt(source, [*said("user:a"), TWO_CALLS, result("g"), result("f")])
    first, second = text.removeprefix("a<><")[:20].split("><")
    assert first != second
    assert text.endswith(f"G<{second}>F<{first}>[assistant]")


def test_what_no_shape_gets_through_is_refused_or_reported(prompt, caplog):
    with pytest.raises(RequestError, match=r"no role 'critic'.*messages\[1\]"):
        prompt(template(only="m.role != 'critic'"), said("user:a", "critic:b"))
    assert not caplog.text
    assert prompt("{{ messages[-1].content }}", said("user:a", "assistant:b", "user:c")) == "c"
    assert "leaves out messages[0]" in caplog.text


def test_a_template_may_change_its_lists_but_not_the_callers(prompt):
    source = "{% set _ = extra.append(messages.pop().content) %}{{ extra|join }}"
    messages, variables = said("user:b"), {"extra": ["a"]}
    assert prompt(source, messages, template_kwargs=variables) == "ab"
    assert (messages, variables) == (said("user:b"), {"extra": ["a"]})


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({}, "b"),
        ({"add_generation_prompt": True}, "b;[assistant]"),
        ({"continue_final_message": False}, "b;[assistant]"),
        ({"add_generation_prompt": False, "continue_final_message": False}, "b;"),
    ],
)
def test_a_last_message_is_continued_or_closed_as_asked(prompt, fields, ending):
    assert (
        prompt(template(), said("user:a", "assistant:b"), **fields)
        == f"[user]a;[assistant]{ending}"
    )


@pytest.mark.parametrize(
    ("ask", "effort", "ending"),
    [
        ("{{ '<t></t>' if enable_thinking is false }}", "none", "<t></t>"),
        ("<t>", "none", "<t></t>"),
        ("", "none", "<t></t>"),
        ("{{ reasoning_effort }}{{ enable_thinking }}", "low", "lowTrue"),
    ],
)
def test_an_effort_of_none_closes_the_thought_under_any_template(prompt, ask, effort, ending):
    turn, ask = "[{{ m.role }}]" + THINKS + "{{ m.content }};", ASK.replace("]", f"]{ask}")
    text = prompt(template(turn, ask=ask), said("user:a"), reasoning_effort=effort)
    assert text == f"[user]a;[assistant]{ending}"


def test_only_allowed_tools_are_offered(prompt):
    text = prompt(template(), said("user:a"), tools=TOOLS, tool_choice=allowing("clock"))
    assert ("clock" in text, "weather" in text) == (True, False)


def test_the_engine_takes_another_template_from_a_file_or_a_string(tiny, tmp_path):
    (path := tmp_path / "mine.jinja").write_text(template(), "utf-8-sig")
    for given in (path, template()):
        with Engine(tiny, chat_template=given) as engine:
            assert bytes(engine.prepare(said("user:a")).prompt_token_ids) == b"[user]a;[assistant]"
    path.write_text("\n")
    complaints = {
        "absent.jinja": "existing file",
        "{% for %}": "not valid Jinja",
        path: "empty file",
    }
    for given, complaint in complaints.items():
        with pytest.raises(OptionError, match=complaint):
            Engine(tiny, chat_template=given)
