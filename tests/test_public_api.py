"""public_api.txt only gains lines. A signature that grows gets a new one, beside the old."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest
import typer

import shardload
import shardload.dcp
import shardload.lightning
import shardload.train
import shardload.transformers
from shardload._cli.app import app

# The other attributes of these are plumbing between the stages.
PUBLIC_ATTRIBUTES = {"Manifest": ["uri", "format", "byteorder", "tensors", "nbytes", "checksums"]}
MADE_BY_USERS = {"Config", "TensorCache", "LoadCallback", "Reader", "CheckpointIO"}


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def surface():
    adapters = shardload.dcp, shardload.lightning, shardload.train, shardload.transformers
    for module in (shardload, *adapters):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if not inspect.isclass(value):
                yield path + signature(value)
            elif issubclass(value, Exception):
                yield f"{path}: {value.__base__.__name__}"
            else:
                yield path + (signature(value) if name in MADE_BY_USERS else "")
                yield from members(name, path, value)
    for name, command in typer.main.get_command(app).commands.items():
        yield f"shardload {name} {' '.join(flag for p in command.params for flag in p.opts)}"


def members(name, path, kind):
    fields = [f.name for f in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    for member in PUBLIC_ATTRIBUTES.get(name) or dict.fromkeys([*fields, *vars(kind)]):
        value = getattr(kind, member, None)
        if not member.startswith(("_", "after_")) and (name != "Config" or callable(value)):
            yield f"{path}.{member}" + (signature(value) if callable(value) else "")


def parameters(line):
    _, _, listed = line.partition("(")
    return inspect.signature(eval(f"lambda {listed[:-1]}: None")).parameters


def is_honoured_by(old, new):
    """Every call that fits the old line fits the new one, and means the same."""
    if "(" not in old or "(" not in new:  # a command, which may gain flags
        return old == new or (old.startswith("shardload ") and set(old.split()) <= set(new.split()))
    if old.partition("(")[0] != new.partition("(")[0]:
        return False
    before, now = parameters(old), parameters(new)
    positional = [name for name, p in before.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    return (
        list(now)[: len(positional)] == positional
        and all(name in now and now[name].kind is p.kind for name, p in before.items())
        and all(p.default is p.empty or p.default == now[n].default for n, p in before.items())
        and all(p.default is not p.empty for name, p in now.items() if name not in before)
    )


LISTED = Path(__file__).with_name("public_api.txt").read_text().splitlines()


def test_all_that_is_public_is_listed():
    assert [line for line in surface() if line not in LISTED] == []


def test_all_that_was_ever_listed_still_works():
    today = list(surface())
    assert [old for old in LISTED if not any(is_honoured_by(old, new) for new in today)] == []


@pytest.mark.parametrize("new", ["f(a, *, b=2)", "f(z, a, *, b=1)", "f(a)", "f(a, *, b=1, c)"])
def test_a_break_would_be_noticed(new):
    assert is_honoured_by("f(a, *, b=1)", "f(a=None, *, b=1, c=3)")
    assert not is_honoured_by("f(a, *, b=1)", new)


@pytest.mark.parametrize("name", [n for n in shardload.__all__ if n.islower()])
def test_a_docstring_explains_each_argument(name):
    function = getattr(shardload, name)
    explained = re.findall(r"^    (\w+): \S", inspect.getdoc(function), re.MULTILINE)
    assert explained == list(inspect.signature(function).parameters)
