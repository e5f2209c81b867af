"""The machinery of probes: activations, learners, cross-validation and the stored probe."""
