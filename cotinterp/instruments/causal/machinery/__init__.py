"""What several causal instruments share. Nothing here is an instrument."""
