"""The benchmarks' own arithmetic and checks. Nothing is timed here."""

import numpy as np
import pytest

from benchmarks import report
from benchmarks.compare import Comparison, markdown
from benchmarks.sides import Timing, _check_same


def family(title, *ratios, **options):
    rows = [{"name": "row", "ratio": ratio, "reach": None} for ratio in ratios]
    return {"title": title, "rows": rows, "headline": True, **options}


def test_the_headline_weighs_families_and_ignores_rows_that_a_peer_cannot_run():
    table = [
        family("A", 2, 2, 2, None),
        family("B, one part", 4),
        family("B, other", 16),
        family("C", 99, headline=False),
    ]
    for part in table[1:3]:
        part["part_of"] = "B"
    assert report.headline(dict(enumerate(table))) == pytest.approx(4)


def test_a_change_counts_only_beyond_the_threshold_and_the_noise():
    def compared(*base):
        return Comparison("row", Timing(samples=[1.0] * 5), Timing(samples=list(base)))

    rows = [
        compared(1.2, 1.21, 1.19, 1.2, 1.2),
        compared(*[0.8] * 5),
        compared(*[1.03] * 5),
        compared(0.6, 2, 1.2, 0.8, 1.7),
    ]
    assert [row.verdict for row in rows] == [1, -1, 0, 0]
    assert "1 improved and 1 worsened" in markdown("main", rows)


@pytest.mark.parametrize("theirs", [{"x": np.ones(2) * 1.1}, {"x": np.ones((2, 1))}, {"y": np.ones(2)}])
def test_sides_that_disagree_are_not_timed(theirs):
    with pytest.raises(AssertionError):
        _check_same({"x": np.ones(2)}, theirs, 1e-4, "row")
