"""The README's table of ratios is made from the benchmark's trials."""

import pytest

from benchmarks import headline
from benchmarks.one_process import LATER, RUNAI


def _trials(seconds, count=3):
    return [{"seconds": seconds, "cpu_s": seconds}] * count


def test_a_ratio_on_under_three_trials_is_left_out(capsys):
    trials = {"shardload": _trials(1), "torch.load": _trials(5, count=2), RUNAI: _trials(1.5)}
    [row] = headline.rows({"disk": trials})
    assert (row["Against `torch.load`"], row[f"Against {RUNAI}"]) == ("", "1.50x")
    assert "against torch.load: each side needs 3 trials" in capsys.readouterr().err


def test_a_model_comes_first_and_a_later_load_is_set_against_a_later_load():
    first = {"shardload": _trials(1), RUNAI: _trials(1.5)}
    later = {"shardload" + LATER: _trials(1), RUNAI + LATER: _trials(1.1)}
    rows = headline.rows({"https": first | later, "into-cold": first})
    assert rows[0]["1 GB, checksums on"].startswith("Into a model")
    assert [row[f"Against {RUNAI}"] for row in rows[1:]] == ["1.50x", "1.10x"]


def test_only_the_text_between_the_markers_is_replaced():
    readme = "a\n<!-- make bench writes this table -->\n\nold\n\n<!-- end of the table -->\nz"
    assert headline.replaced(readme, "new") == readme.replace("old", "new")
    with pytest.raises(ValueError, match="needs the lines"):
        headline.replaced("no markers", "new")
