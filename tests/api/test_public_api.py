"""public_api.txt only gains lines. A signature that grows gets a new one, beside the old."""

import dataclasses
import dis
import functools
import importlib.util
import inspect
import itertools
import re
import sys
import typing
from pathlib import Path
from unittest import mock

import pytest
import torch
import typer

import shardload
from shardload._cli.app import app

# The other attributes of these are plumbing between the stages.
PUBLIC_ATTRIBUTES = {
    "Manifest": ["uri", "format", "byteorder", "tensors", "nbytes", "checksums"],
    "TensorInfo": ["name", "shape", "dtype", "nbytes", "kind"],
    "ModelLoader": ["reports"],  # its methods are vLLM's
}
MADE_BY_USERS = {"Config", "TensorCache", "LoadCallback", "Reader", "CheckpointIO"}
MADE_BY_USERS |= {"CheckpointManager"}


@functools.cache
def vllm_adapter():
    """vLLM needs an environment of its own, and the adapter's names do not depend on it."""
    host = mock.Mock(DefaultModelLoader=object)
    loader = "vllm.model_executor.model_loader"
    names = "vllm", "vllm.logger", loader, f"{loader}.ep_weight_filter"
    names += ("shardload._hosts.vllm.config_only",)
    spec = importlib.util.find_spec("shardload.vllm")
    adapter = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shardload._base.hosts.require", mock.Mock())
        for name in names:
            patch.setitem(sys.modules, name, host)
        spec.loader.exec_module(adapter)
    return adapter


def exported():
    adapters = (
        vllm_adapter() if n == "vllm" else getattr(shardload, n) for n in shardload._ADAPTERS
    )
    for module in (shardload, *adapters):
        for name in module.__all__:
            yield f"{module.__name__}.{name}", getattr(module, name)


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def surface():
    for path, value in exported():
        if not inspect.isclass(value):
            yield path + signature(value)
        elif issubclass(value, Exception):
            yield f"{path}: {value.__base__.__name__}"
        else:
            yield path + (signature(value) if value.__name__ in MADE_BY_USERS else "")
            for name, member in members(value):
                yield f"{path}.{name}" + (signature(member) if callable(member) else "")
    for name, command in typer.main.get_command(app).commands.items():
        yield f"shardload {name} {' '.join(flag for p in command.params for flag in p.opts)}"


def members(kind):
    fields = [f.name for f in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    steps = list(dis.get_instructions(vars(kind).get("__init__", "")))
    assigned = [
        step.argval
        for before, step in itertools.pairwise(steps)
        if step.opname == "STORE_ATTR" and before.argval == "self"
    ]
    names = PUBLIC_ATTRIBUTES.get(kind.__name__) or dict.fromkeys([*fields, *assigned, *vars(kind)])
    for name in names:
        value = getattr(kind, name, None)
        if not name.startswith(("_", "after_")) and (kind.__name__ != "Config" or callable(value)):
            yield name, value


def returned_by(value):
    """The annotations of what a function returns, or of what a class's members give."""
    if not inspect.isclass(value):
        function = inspect.unwrap(getattr(value, "fget", None) or getattr(value, "func", value))
        yield evaluated(function.__annotations__["return"], function.__globals__)
        return
    scope = vars(sys.modules[value.__module__]) if value.__module__ in sys.modules else {}
    for name, member in members(value):
        if name in (own := inspect.get_annotations(value)):
            yield evaluated(own[name], scope)
        elif callable(member) or isinstance(member, property | functools.cached_property):
            yield from returned_by(member)


def evaluated(annotation, scope):
    holder = type("Holder", (), {"__annotations__": {"it": annotation}})
    return typing.get_type_hints(holder, {"torch": torch, **scope}, {})["it"]


def classes_in(annotation):
    if inspect.isclass(kind := typing.get_origin(annotation) or annotation):
        yield kind
    for inner in annotation if isinstance(annotation, list) else typing.get_args(annotation):
        yield from classes_in(inner)


def unexported(values):
    public = [getattr(shardload, name) for name in shardload.__all__]
    given = {kind for v in values for each in returned_by(v) for kind in classes_in(each)}
    return {k.__name__ for k in given if k.__module__.startswith("shardload._") and k not in public}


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


LISTED = (Path(__file__).parents[1] / "public_api.txt").read_text().splitlines()


def test_all_that_is_public_is_listed():
    assert [line for line in surface() if line not in LISTED] == []


def test_all_that_was_ever_listed_still_works():
    today = list(surface())
    assert [old for old in LISTED if not any(is_honoured_by(old, new) for new in today)] == []


def test_every_type_that_a_call_returns_is_exported():
    assert unexported(value for _, value in exported()) == set()


@pytest.mark.parametrize("name", ["TensorStream", "TensorInfo", "RankReport", "ValueDiff"])
def test_a_type_that_is_not_exported_would_be_noticed(name, monkeypatch):
    monkeypatch.setattr(shardload, "__all__", [n for n in shardload.__all__ if n != name])
    assert unexported(value for _, value in exported()) == {name}


@pytest.mark.parametrize("new", ["f(a, *, b=2)", "f(z, a, *, b=1)", "f(a)", "f(a, *, b=1, c)"])
def test_a_break_would_be_noticed(new):
    assert is_honoured_by("f(a, *, b=1)", "f(a=None, *, b=1, c=3)")
    assert not is_honoured_by("f(a, *, b=1)", new)


@pytest.mark.parametrize("name", [n for n in shardload.__all__ if n.islower()])
def test_a_docstring_explains_each_argument(name):
    function = getattr(shardload, name)
    explained = re.findall(r"^    (\w+): \S", inspect.getdoc(function), re.MULTILINE)
    assert explained == list(inspect.signature(function).parameters)
