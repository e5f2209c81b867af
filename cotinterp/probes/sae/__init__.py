"""Sparse autoencoders: loading and training them, their fit, and what their features do."""
