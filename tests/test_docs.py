"""The manual's references lead somewhere, and its tables agree with the code."""

import dataclasses
import inspect
import operator
import re
from pathlib import Path

import pytest

import shardload

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def leads_somewhere(path, anchor):
    if not path.exists() or not anchor:
        return path.exists()
    headings = re.findall(r"(?m)^#+ (.*)", prose(path))
    return anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    assert [
        (path, anchor)
        for path, anchor in links
        if not leads_somewhere(page.parent / (path or page.name), anchor)
    ] == []


def test_the_pages_that_the_code_names_exist():
    sources = "".join(path.read_text() for path in ROOT.glob("shardload/**/*.py"))
    links = re.findall(r"(docs/[\w-]+\.md)#?([\w-]*)", sources)
    assert links
    assert [
        (path, anchor) for path, anchor in links if not leads_somewhere(ROOT / path, anchor)
    ] == []


def documented_calls():
    """By name: the arguments by position, and the keywords."""
    rows = re.findall(
        r"(?m)^\| \[`([\w.]+)\((.*?)\)`\]\S+ \|(.*?)\|", (ROOT / "docs/api.md").read_text()
    )
    return {
        name: (re.findall(r"\w+", positional), sorted(re.findall(r"`(\w+)`", keywords)))
        for name, positional, keywords in rows
    }


def test_every_call_is_in_the_table_of_keywords():
    public = re.findall(r"(?m)^shardload\.([\w.]+)\(", (ROOT / "tests/public_api.txt").read_text())
    calls = {name for name in public if not re.search(r"[A-Z]\w*\.", name)}  # not methods
    assert calls - {"Config", "TensorCache", "vllm.register"} == documented_calls().keys()


@pytest.mark.parametrize("name", documented_calls())
def test_a_call_takes_the_keywords_that_the_table_gives(name):
    parameters = inspect.signature(operator.attrgetter(name)(shardload)).parameters.values()
    assert documented_calls()[name] == (
        [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD],
        sorted(p.name for p in parameters if p.kind is p.KEYWORD_ONLY),
    )


def test_every_setting_is_documented():
    page = (ROOT / "docs/configuration.md").read_text()
    documented = re.findall(r"(?m)^\| `(\w+)`", page)
    assert sorted(documented) == sorted(
        field.name for field in dataclasses.fields(shardload.Config)
    )
