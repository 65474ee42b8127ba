"""The public surface is frozen: public_api.txt may gain entries, but never lose or change one."""

import dataclasses
import inspect
from pathlib import Path

import typer

import shardload
import shardload.train
from shardload._cli.app import app

# The other attributes of these are plumbing between the stages.
PUBLIC_ATTRIBUTES = {"Manifest": ["uri", "format", "byteorder", "tensors", "nbytes"]}
MADE_BY_USERS = {"Config", "TensorCache", "LoadCallback"}


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def surface():
    for module in (shardload, shardload.train):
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


def test_names_and_signatures():
    assert list(surface()) == Path(__file__).with_name("public_api.txt").read_text().splitlines()
