"""Instruments that read or steer activations, with probes and SAEs."""
