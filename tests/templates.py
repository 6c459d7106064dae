"""Chat templates written for the tests. Each has the traits of one kind of published template."""

END = "<|im_end|>"
TOOLS = "{% if tools %}<|im_start|>tools\n{{ tools|tojson }}<|im_end|>{% endif %}"


def template(call, *, before="", between="", after="", thought=("", ""), text="", check=""):
    """`call` writes the call `f`, and `check` runs for each message `m`."""
    opening, closing = thought
    written = f"{opening}{{{{ m.reasoning_content }}}}{closing}"
    thinks = f"{{% if m.reasoning_content %}}{written}{{% endif %}}"
    source = (
        f"{TOOLS}{{% for m in messages %}}{check}<|im_start|>{{{{ m.role }}}}\n"
        f"{thinks if opening else ''}{{% if m.content %}}{text}{{{{ m.content }}}}{{% endif %}}"
        f"{{% if m.tool_calls %}}{before}{{% for c in m.tool_calls %}}{{% set f = c.function %}}"
        f"{call}{{% if not loop.last %}}{between}{{% endif %}}{{% endfor %}}{after}{{% endif %}}"
        f"{END}{{% endfor %}}{{% if add_generation_prompt %}}<|im_start|>assistant\n{{% endif %}}"
    )
    return source.replace("\n", "{{ '\\n' }}")  # Jinja would trim a line break after a block.


def refusing(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('Refused.') }}}}{{% endif %}}"


def each_argument(written, between=""):
    return (
        f"{{% for k, v in f.arguments|items %}}{written}"
        f"{{% if not loop.last %}}{between}{{% endif %}}{{% endfor %}}"
    )


RAW = "{{ v if v is string else v|tojson }}"
THINK = ("<think>\n", "\n</think>\n\n")
HERMES = template(
    '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments|tojson }}}\n</tool_call>',
    between="\n",
    thought=THINK,
)
CALLING = {
    "JSON in tags": HERMES,
    "a JSON array with ids": template(
        refusing("c.id|length != 9") + "{{ dict(f, id=c.id)|tojson }}",
        before="[TOOL_CALLS][",
        between=", ",
        after="]",
        thought=("[THINK]", "[/THINK]"),
    ),
    "bare JSON, one call a turn": template(
        refusing("not loop.first")
        + '{"name": "{{ f.name }}", "parameters": {{ f.arguments|tojson }}}'
    ),
    "a name, then JSON as a string": template(
        "<|call|>functions.{{ f.name }}:{{ loop.index0 }}<|args|>{{ '' + f.arguments }}<|done|>",
        before="<|calls|>",
    ),
    "channels": template(
        "<|channel|>to={{ f.name }}<|message|>{{ f.arguments|tojson }}",
        between="<|next|>",
        thought=("<|channel|>analysis<|message|>", "<|next|>"),
        text="{% if m.role == 'assistant' %}<|channel|>final<|message|>{% endif %}",
    ),
    "tags, with Python's values": template(
        "<tool_call>\n<function={{ f.name }}>\n"
        + each_argument("<parameter={{ k }}>\n{{ v }}\n</parameter>\n")
        + "</function>\n</tool_call>",
        between="\n",
        thought=THINK,
    ),
    "tags that state a type": template(
        '<invoke name="{{ f.name }}">'
        + each_argument('<arg name="{{ k }}" string="{{ (v is string)|tojson }}">' + RAW + "</arg>")
        + "</invoke>",
        before="<calls>",
        after="</calls>",
    ),
    "Python calls": template(
        "{{ f.name }}(" + each_argument("{{ k }}={{ v|tojson }}", ", ") + ")",
        before="<|call|>[",
        between=", ",
        after="]<|done|>",
    ),
    "a marker for quotes": template(
        "<|call|>{{ f.name }}{{ '{' }}"
        + each_argument(
            "{{ k }}:{% if v is string %}<|q|>{{ v }}<|q|>{% else %}{{ v|tojson }}{% endif %}", ","
        )
        + "}<|done|>"
    ),
}
