"""Configs, and the runner that turns one into a run folder."""
