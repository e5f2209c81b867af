# The necessity study on free-form questions, by their level, for a reasoning model on a GPU.
# For your own: --questions FILE --set instruments.necessity.by=COLUMN
format: 1
model: Qwen/Qwen3-8B

questions:
  - {source: HuggingFaceH4/MATH-500, split: test}
grader: math

hints:
  types: []

prompting:
  instruction: Reason step by step, and put your final answer within \boxed{}.
  free_form_cue: The answer is $\boxed{

generation:
  max_new_tokens: 16384
  samples: 1

instruments:
  necessity: {by: level}
  early_answering: {limit: 100}
  routes: null
  answer_probe: null
  faithfulness: null

shard_size: 128
