"""Estimates with 95% intervals, clustered by question.

`estimates` has the rates, means and scores, which are used as `stats.rate` and so on. `differences`
compares two of them.
"""

from cotinterp.stats.estimates import *  # noqa: F403
