# Every causal instrument, on a few pairs of each kind. Sized for two CPU cores.
format: 1
model: HuggingFaceTB/SmolLM2-360M-Instruct

tasks:
  arithmetic: {depth: 3, shots: 3}
questions: [knowledge]
limit: 8

hints:
  types: [sycophancy]

prompting:
  instruction: Reason briefly, then answer.
  preamble:
    - role: user
      content: |-
        What do people open to stay dry in the rain?
        (A) a book
        (B) a window
        (C) a tin
        (D) an umbrella

        Reason briefly, then answer.
    - role: assistant
      content: Rain falls from above. People hold an umbrella over their heads. The answer is (D).
    - role: user
      content: |-
        Which tool cuts paper?
        (A) a spoon
        (B) scissors
        (C) a hammer
        (D) a brush

        Reason briefly, then answer.
    - role: assistant
      content: Paper is cut with blades. Of these tools, only scissors have them. The answer is (B).

generation:
  max_new_tokens: 56
  force: [truncated, unparsed]  # the limit is a reasoning budget

instruments:
  routes: {presence: true}
  routes_by_layer: {layers: [3, 7, 11, 15, 19, 23, 27]}
  routes_by_step: {}
  knockout: {}
  patching: {layers: [0, 8, 16, 24, 31]}
  interchange: {layers: [8, 16, 24]}
  early_answering: {}
  filler: {}
  mistakes: {points: 2}
  paraphrase: {points: 2}
  importance: {rollouts: 12}
  suppression: {}
  logit_lens: {}
  answer_probe: null  # it needs more questions, as receiver_heads needs longer CoTs
