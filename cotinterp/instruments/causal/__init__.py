"""Instruments that test what the answer depends on."""
