"""Comparing runs, and gating one against another."""
