import pytest

from cotinterp import stats


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr(stats.estimates, "RESAMPLES", 200)
