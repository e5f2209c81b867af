"""Changing a pass: edits, patches, attention masks and mixed runs."""
