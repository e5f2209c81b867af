"""This module has become part of routes.py."""

from cotinterp.instruments.causal.routes import summarize_routes

__all__ = ["summarize_routes"]
