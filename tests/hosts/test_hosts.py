"""An adapter says which version of its framework it needs, and the package imports none."""

import importlib.metadata
import subprocess
import sys

import pytest

from shardload._base import hosts


def test_a_missing_host_is_named():
    with pytest.raises(ImportError, match=r"needs absent-host 2\.0 or.*not installed.*\[mine\]"):
        hosts.require("absent-host", "2.0", extra="mine")


@pytest.mark.parametrize(
    ("found", "is_enough"), [("5.9.0", False), ("5.10.0.dev0", True), ("5.11.0+cpu", True)]
)
def test_versions_compare_as_numbers(found, is_enough, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: found)
    assert hosts.installed("host", "5.10") == is_enough
    if not is_enough:
        with pytest.raises(ImportError, match=r"needs host 5\.10 or later, but 5\.9\.0 is"):
            hosts.require("host", "5.10", extra="mine")


def test_loading_a_model_imports_no_host():
    program = """
import io, sys, torch, shardload
model, file = torch.nn.Linear(1, 1), io.BytesIO()
torch.save(model.state_dict(), file)
shardload.load_into(model, io.BytesIO(file.getvalue()))
print(sorted({"transformers", "lightning", "vllm", "peft"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
