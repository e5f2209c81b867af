"""Judges, which say what a text states: patterns, a local model or a server."""
