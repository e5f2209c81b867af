import pytest

from cotinterp import stats


@pytest.fixture(scope="module", autouse=True)
def _few_resamples():
    """For the whole module, so that its shared results have as few."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stats.estimates, "RESAMPLES", 200)
        yield
