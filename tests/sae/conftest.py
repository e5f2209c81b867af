import pytest

from cotinterp import stats


@pytest.fixture(autouse=True)
def _few_resamples(monkeypatch):
    monkeypatch.setattr(stats.estimates, "RESAMPLES", 200)
