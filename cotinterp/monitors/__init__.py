"""What the text says: judges and hint faithfulness."""
