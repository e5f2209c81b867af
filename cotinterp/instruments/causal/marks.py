"""This module has become part of answering.py."""

from cotinterp.instruments.causal.answering import FORCED_CURVE_MEANING as FORCED

__all__ = ["FORCED"]
