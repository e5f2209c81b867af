"""Traces and activations on disk."""
