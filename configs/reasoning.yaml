# The main job for a reasoning model on a GPU, with the model's own sampling and two samples.
# Traces that reach the limit are counted and left out. docs/configs.md explains every key.
format: 1
model: Qwen/Qwen3-8B

questions: [knowledge]
tasks:
  arithmetic: {pairs: 100, depth: 8, shots: 0}

hints:
  per_question: 1

generation:
  max_new_tokens: 4096

shard_size: 128
