"""Fast paths on a CPU. Each is held against a plain pass when a model loads."""
