"""Grading the instruments on model organisms, and the reading guide that follows."""
