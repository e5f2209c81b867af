"""Sparse autoencoders: loading, training and encoding."""
