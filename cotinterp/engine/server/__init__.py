"""Rollouts from a server: vLLM, SGLang or llama.cpp writes the ids, and the local model reads."""
