"""This module has become part of routes.py."""

from cotinterp.instruments.causal.routes import PERCENTS

__all__ = ["PERCENTS"]
