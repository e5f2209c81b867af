"""Estimates with 95% intervals, clustered by question."""

from cotinterp.stats.estimates import FEWEST_QUESTIONS as FEWEST_QUESTIONS
from cotinterp.stats.estimates import Estimate as Estimate
from cotinterp.stats.estimates import Statistic as Statistic
from cotinterp.stats.estimates import Weights as Weights
from cotinterp.stats.estimates import Z as Z
from cotinterp.stats.estimates import auroc_of as auroc_of
from cotinterp.stats.estimates import bootstrap as bootstrap
from cotinterp.stats.estimates import codes_of as codes_of
from cotinterp.stats.estimates import covering as covering
from cotinterp.stats.estimates import cross_validated as cross_validated
from cotinterp.stats.estimates import difference as difference
from cotinterp.stats.estimates import macro_f1_of as macro_f1_of
from cotinterp.stats.estimates import mean as mean
from cotinterp.stats.estimates import mean_of as mean_of
from cotinterp.stats.estimates import percentiles as percentiles
from cotinterp.stats.estimates import rate as rate
from cotinterp.stats.estimates import rate_with_unknown as rate_with_unknown
from cotinterp.stats.estimates import ratio_of as ratio_of
from cotinterp.stats.estimates import score as score
from cotinterp.stats.estimates import undefined as undefined
from cotinterp.stats.estimates import wilson as wilson
