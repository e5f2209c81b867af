"""Reading the answer that a text states, and grading it."""
