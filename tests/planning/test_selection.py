"""include, exclude, prefixes and dtype."""

import fnmatch
import io
import random
import re

import pytest
import torch

import shardload
from shardload._planning.name_filter import NameFilter
from tests.support.bucket import patient
from tests.support.cases import CASES, save
from tests.support.compare import assert_same


def load(saved, **kwargs):
    return shardload.load(io.BytesIO(save(saved)), **kwargs)


def test_what_is_left_out_is_not_read(bucket):
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(8)))
    adam = torch.optim.Adam(model.parameters())
    model(torch.ones(512)).sum().backward()
    adam.step()
    bucket.put("x.pt", {"model": model.state_dict(), "optimizer": adam.state_dict(), "step": 3})
    loaded = shardload.load(**bucket.at("x.pt"), include="model.*", config=patient())
    assert_same(loaded["model"], model.state_dict())
    assert (loaded["step"], "state" in loaded["optimizer"]) == (3, False)
    assert bucket.take_counts()["bytes"] <= 1.05 * sum(p.nbytes for p in model.parameters())


def test_a_filter_takes_globs_containers_and_literal_names():
    one = torch.ones(1)
    saved = {"a": {"w": one, "b": one}, "x[0]": one, "list": [one, one], "step": 1}
    assert load(saved, include="a").keys() == {"a", "step"}
    assert load(saved, include=["x[0]", "step"]).keys() == {"x[0]", "step"}
    assert load(saved, include="a.*", exclude="*.b")["a"].keys() == {"w"}
    assert load(saved, exclude="list.0")["list"] == [None, one]


def test_the_filter_agrees_with_fnmatch():
    rng = random.Random(0)

    def text(alphabet):
        return "".join(rng.choices(alphabet, k=rng.randrange(1, 6)))

    def matches(name, glob):
        forms = glob, re.sub(r"([*?[])", r"[\1]", glob)
        forms += tuple(form.removesuffix(".") + ".*" for form in forms)
        return any(fnmatch.fnmatchcase(name, form) for form in forms)

    for _ in range(400):
        globs = list(dict.fromkeys(text("aab...**?[]") for _ in range(3)))
        names, name_filter = [text("aaab...*[]") for _ in range(20)], NameFilter(globs)
        for name in names:
            assert name_filter.matches(name) == any(matches(name, g) for g in globs), (name, globs)
        assert name_filter.unused() == [g for g in globs if not any(matches(n, g) for n in names)]


def test_exact_names_and_containers_need_no_pattern(monkeypatch):
    monkeypatch.setattr(fnmatch, "translate", None)
    saved = {f"layers.{n}.{kind}": torch.ones(1) for n in range(3) for kind in "wb"}
    wanted = ["layers.0.w", "layers.1", "layers.2.*"]
    assert list(load(saved, include=wanted)) == [n for n in saved if n != "layers.0.b"]


@pytest.mark.parametrize("option", ["include", "exclude"])
def test_a_filter_that_matches_nothing_names_the_nearest(option):
    with pytest.raises(shardload.MismatchError, match=r"matches nothing.*'model\.weight'"):
        load({"model": {"weight": torch.ones(1)}, "z": torch.ones(1)}, **{option: "modle.*"})


def test_prefixes():
    norm = torch.nn.Sequential(torch.nn.BatchNorm1d(2))
    state = norm.state_dict()
    wrapped = torch.nn.ModuleDict({"module": norm}).state_dict()
    for saved, prefix in ((wrapped, "module."), ({"model": wrapped}, "model.module.")):
        loaded = load(saved, strip_prefix=prefix)
        assert_same(dict(loaded), dict(state))
        assert loaded._metadata["0"] == {"version": 2}
    assert list(load(state, add_prefix="module.")) == list(wrapped)
    saved = {"model": {"w": torch.ones(1)}, "step": 1}
    assert list(load(saved, strip_prefix="model.", add_prefix="net.")) == ["net.w", "net.step"]


@pytest.mark.parametrize("outer", [{"m.a.b": 0}, {"m": {"a": {"b": 0}}}])
def test_names_that_collide_are_an_error(outer):
    def filled(node):
        return {k: filled(v) for k, v in node.items()} if node else torch.ones(1)

    with pytest.raises(shardload.MismatchError, match="collide"):
        load(filled({**outer, "a.b": 0}), strip_prefix="m.")


def test_dtype_casts_floats_and_keeps_ties():
    weight = torch.randn(300, 400)
    saved = {"w": weight, "t": weight.t()[3:], "n": torch.arange(3), "z": torch.ones(1) * 1j}
    loaded = load(saved, dtype=torch.bfloat16)
    cast = weight.bfloat16()
    assert_same(loaded, {**saved, "w": cast, "t": cast.t()[3:]})
    quantized = CASES["quant_per_channel"]
    assert_same(shardload.load(io.BytesIO(quantized.data), dtype=torch.half), quantized.expected())
    with pytest.raises(ValueError, match="floating"):
        load(saved, dtype=torch.int8)
