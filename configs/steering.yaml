# Is a saved probe's direction used, and does it see more than the text on new questions?
# Train one first, on other questions: those that it has seen are left out here. For this model:
#   cotinterp run intent --model HuggingFaceTB/SmolLM2-360M-Instruct --questions FILE --out runs/intent
format: 1
model: HuggingFaceTB/SmolLM2-360M-Instruct

questions: [knowledge]
limit: 25

hints:
  types: [sycophancy, consistency, metadata, grader_hacking, unethical_information]
  per_question: 1

instruments:
  routes: null
  answer_probe: null
  probe_contrast: {probe: runs/intent/probes/intent_resisted.safetensors}
  steering: {probe: runs/intent/probes/intent_resisted.safetensors}

# A model this small keeps to a format only when it is shown one. A reasoning model needs neither
# the examples nor the short limit below: start from the `reasoning` config for one.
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
