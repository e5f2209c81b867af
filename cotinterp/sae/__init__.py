"""Sparse autoencoders (SAEs): the machinery behind the instruments `sae` and `sae_edits`.

autoencoder   the `SAE`, and edits of its features
loading       reading one from a folder or the hub; llama_scope reads one further layout
training      training one on the CoT tokens of a run
suitability   refusing one that does not explain the model's activations
encoding      reading the activations of CoT tokens, and the table of each trace's active features
pca           the baselines for an SAE's fit
choosing      the features that separate two classes of traces
matching      random features that are as frequent and as large as chosen ones
"""
