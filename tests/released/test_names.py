"""Every released name, argument and flag is still there, and is called in the same way."""

import ast
import dataclasses
import inspect
import re
from collections import defaultdict
from pkgutil import resolve_name

import pytest

from polyrail import Engine
from tests.released.support import RELEASE, STORED

LINES = (RELEASE / "names.txt").read_text().splitlines()
SIGNATURES = (RELEASE / "signatures.txt").read_text().splitlines()
FLAGS = defaultdict(set)
for line in LINES:
    if " --" in line:
        command, _, flag = line.rpartition(" ")
        FLAGS[command].add(flag)

ENGINE_DEFAULTS = {
    "device": "auto",
    "dtype": "auto",
    "quantization": None,
    "model_format": "auto",
    "lora": None,
    "ops": "auto",
    "threads": None,
    "tp": 1,
    "pp": 1,
    "dp": 1,
    "device_ids": (),
    "rank_timeout": 300,
    "max_model_len": None,
    "kv_cache_dtype": "auto",
    "kv_cache_memory": None,
    "num_blocks": None,
    "block_size": None,
    "max_batch_size": 256,
    "max_batch_tokens": 1024,
    "prefix_caching": True,
    "speculate": None,
    "draft_model": None,
    "hub": "huggingface",
    "random_weights": False,
}


def exists(line):
    path, _, argument = line.removesuffix(")").partition("(")
    owner, _, name = path.rpartition(".")
    try:
        owner = resolve_name(owner)
        # A dataclass field with no plain default is an attribute of instances only.
        if not argument and dataclasses.is_dataclass(owner) and name in owner.__dataclass_fields__:
            return True
        found = getattr(owner, name)
    except (ImportError, AttributeError):
        return False
    return not argument or argument in inspect.signature(found).parameters


def test_every_name_and_argument_exists():
    names = [line for line in LINES if line.startswith("polyrail.")]
    assert len(names) + sum(map(len, FLAGS.values())) == len(LINES)
    assert [name for name in names if not exists(name)] == []


def is_required(parameter):
    is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not is_variadic


def incompatibilities(released):
    """The ways in which a call that fits the released signature would now fail or differ."""
    path, _, arguments = released.partition("(")
    then = ast.parse(f"def f({arguments}: pass").body[0].args
    now = dict(inspect.signature(resolve_name(path)).parameters)
    now.pop("self", None)

    order = [argument.arg for argument in then.args]
    positional = [name for name, one in now.items() if one.kind == one.POSITIONAL_OR_KEYWORD]
    if positional[: len(order)] != order:
        yield f"{path} takes {positional} by position, and took {order}"

    defaults = dict(zip(reversed(order), reversed(then.defaults), strict=False))
    defaults |= {one.arg: node for one, node in zip(then.kwonlyargs, then.kw_defaults, strict=True)}
    for name, one in now.items():
        if (node := defaults.get(name)) is not None:
            default = ast.unparse(node)
            if one.default is one.empty or default not in ("...", repr(one.default)):
                yield f"{path}({name}) defaults to {one.default!r}, and defaulted to {default}"
        elif name not in (*order, *defaults) and is_required(one):
            yield f"{path}({name}) is new and has no default"


def test_arguments_keep_their_order_and_their_defaults():
    assert [problem for line in SIGNATURES for problem in incompatibilities(line)] == []


def test_the_engine_takes_every_option():
    with Engine(STORED / "base", **ENGINE_DEFAULTS) as engine:
        assert engine.max_length == 512
        ids = engine.tokenizer.encode("Hi").ids
        assert engine.tokenizer.decode(ids) == "Hi"
        assert len(engine.tokenizer.encode_chat([{"role": "user", "content": "Hi"}]).ids) > len(ids)


@pytest.mark.parametrize("command", FLAGS)
def test_every_flag_is_in_its_commands_help(polyrail, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "300")
    run = polyrail(*command.split(), "--help")
    assert run.status == 0, run.err
    # Descriptions mention flags too, so only those that start a row count.
    rows = re.findall(r"(?m)^\W{0,6}((?:--[\w-]+,? +)+)", run.out)
    assert FLAGS[command] - set(re.findall(r"--[\w-]+", " ".join(rows))) == set()
