"""Fast paths, and the trials that hold them against a plain pass when a model loads."""
