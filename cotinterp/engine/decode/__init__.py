"""Writing new tokens: the decode loop, sampling and stopping."""
