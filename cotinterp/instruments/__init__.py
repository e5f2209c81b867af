"""Instruments: each is a function from traces to a `Result`, in a file of its own."""
