"""Running given tokens: the pass, its cache, the prefix tree and captures."""
