"""Reading samples that were made elsewhere."""
