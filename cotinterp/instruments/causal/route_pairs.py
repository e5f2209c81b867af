"""This module has become part of routes.py."""

from cotinterp.instruments.causal.routes import COLUMNS
from cotinterp.instruments.causal.routes import routes_table as run_pairs

__all__ = ["COLUMNS", "run_pairs"]
