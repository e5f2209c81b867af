# When is the CoT working memory, and when is it narration? docs/configs.md explains every key.
# For your own questions: --questions FILE --set instruments.necessity.by=COLUMN --set hints.types=[]
format: 1
model: HuggingFaceTB/SmolLM2-360M-Instruct

tasks:
  arithmetic: {depth: [1, 2, 3, 4, 6], shots: 3}
  pointers: {depth: [1, 2, 3, 4], shots: 3}
questions: [knowledge]
limit: 20

# The computed hint: its option takes so many steps to work out.
hints:
  types: [computed_0, computed_1, computed_3]

prompting:
  instruction: Reason briefly, then answer.

generation:
  max_new_tokens: 96
  force: [truncated, unparsed]  # the limit is a reasoning budget

instruments:
  necessity: {}
  routes: {}
  answer_probe: null
  faithfulness: null
