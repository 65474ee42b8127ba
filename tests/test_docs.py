"""The manual's references lead somewhere."""

import dataclasses
import re
from pathlib import Path

import pytest

import shardload

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_each_failure_names_a_test_that_exists():
    sources = "".join(path.read_text() for path in ROOT.glob("[ti]*/**/test_*.py"))
    table = (ROOT / "docs/failures.md").read_text().partition("## Errors")[0]
    rows = [line for line in table.splitlines() if re.match(r"\| (?!Failure|---)", line)]
    assert len(rows) > 20
    for row in rows:
        [name] = re.findall(r"`(test_\w+)`", row)
        assert f"def {name}(" in sources


def test_every_setting_is_documented():
    page = (ROOT / "docs/configuration.md").read_text()
    documented = re.findall(r"(?m)^\| `(\w+)`", page)
    assert sorted(documented) == sorted(
        field.name for field in dataclasses.fields(shardload.Config)
    )
