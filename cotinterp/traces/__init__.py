"""The record that every room shares: token ids, spans, steps and answers."""
