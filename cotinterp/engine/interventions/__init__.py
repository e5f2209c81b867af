"""Experiments on a pass: patches, attention suppression and mixed runs."""
