"""How the benchmarks' figures read in the manual."""

import pytest

from benchmarks.results import Row
from tests.helpers import ROOT


@pytest.mark.parametrize(
    ("kind", "ratio", "target", "shown"),
    [
        ("faster", 0.8, 0.5, ("1.25x slower (1.00 to 2.50)", "<= 2x slower")),
        ("faster", 4, 5, ("4.00x faster (2.00 to 5.00)", ">= 5x faster MISSED")),
        ("takes", 0.8, 0.5, ("1.25x faster (1.00 to 2.50)", ">= 2x faster MISSED")),
        ("takes", 4, 5, ("4.00x slower (2.00 to 5.00)", "<= 5x slower")),
        ("faster", 1, None, ("the same within noise (0.80x to 2.00x its time)", "")),
        ("adds", 0.4, 0.5, ("0.40x its overhead (0.20 to 0.50)", "<= 0.5x its overhead")),
    ],
)
def test_a_row_says_slower_where_it_is(kind, ratio, target, shown):
    row = Row("work", kind, 1.0, target, "peer", 1.0, ratio, (ratio / 2, ratio * 1.25))
    assert row.cells()[4:6] == shown


def test_the_readme_has_the_same_headlines_as_the_benchmarks_page():
    readme, page = (
        (ROOT / name).read_text().split("headlines -->")[1]
        for name in ("README.md", "docs/benchmarks.md")
    )
    assert readme == page
    assert len(readme.split("| --- |\n")[1].splitlines()[:-1]) == 10
