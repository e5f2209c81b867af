import pytest

import cotinterp as ci
from cotinterp.plots import charts

SURE = ci.Metric("m", 0.5, 0.25, 0.625, 40)
FEW = ci.Metric("m", 0.75, None, None, 2, reason="too few questions for an interval")


@pytest.mark.parametrize(
    "draw",
    [
        lambda metrics: charts.bars({"s": dict(zip("ab", metrics, strict=True))}, "T", "y"),
        lambda metrics: charts.curves({"s": dict(zip("ab", metrics, strict=True))}, "T", "x", "y"),
        lambda metrics: charts.over_steps({"s": dict(enumerate(metrics))}, "T", "y"),
    ],
)
def test_error_bars_are_the_intervals_and_a_point_without_one_says_so(draw):
    figure = draw([SURE, FEW])
    (drawn,) = figure.data
    assert (drawn.error_y.arrayminus, drawn.error_y.array) == ((0.25, None), (0.125, None))
    assert drawn.text == ("", "?") and figure.layout.annotations[0].text == "? no interval"
    assert not draw([SURE, SURE]).layout.annotations
