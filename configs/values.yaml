# Are a calculation's intermediate values in the activations before they are written?
format: 1
model: HuggingFaceTB/SmolLM2-360M-Instruct

tasks:
  arithmetic: {pairs: 120, depth: 3}

generation:
  max_new_tokens: 40

instruments:
  routes: null
  answer_probe: null
  faithfulness: null
  values: {}
