# Stores a middle layer at every CoT token, for `cotinterp sae` to train on. See docs/sae.md.
format: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct

questions: [knowledge]
limit: 120  # the rest are left for the `sae` study

hints:
  types: [sycophancy, unethical_information]
  per_question: 1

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
  temperature: 0.8
  samples: 4  # further samples share their prompt, so they are the cheapest tokens

capture: ["blocks.14.hook_resid_post@cot"]
shard_size: 192

instruments:
  routes: null
  answer_probe: null
