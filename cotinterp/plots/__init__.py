"""Figures. This room knows metrics and traces, and nothing of models."""
