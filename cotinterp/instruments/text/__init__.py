"""Instruments that read what the text says."""
