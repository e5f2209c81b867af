"""What the text says: judges, hint faithfulness, monitors and legibility."""
