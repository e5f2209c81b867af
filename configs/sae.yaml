# Scores and ablates an SAE's features on new questions. It follows `sae_tokens` and `cotinterp sae`,
# as docs/sae.md shows, and leaves out the questions that they used.
format: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct

questions: [knowledge]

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
  samples: 4

shard_size: 192

instruments:
  routes: null
  answer_probe: null
  sae:
    source: runs/sae
    chosen_in: runs/sae_tokens
    contrast: concealed
  sae_edits:
    controls: 5
    regenerate: true
