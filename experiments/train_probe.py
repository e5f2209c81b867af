"""A script to copy: train a probe on your own labels, save it, and watch new traces with it.

python experiments/train_probe.py OUT.safetensors [MODEL]

The label here is whether an arithmetic chain ends above 4. Put your own prompts and labels in.
"""

import sys

import cotinterp as ci

out, name = [*sys.argv[1:], "HuggingFaceTB/SmolLM2-135M-Instruct"][:2]
model = ci.load(name)
prompts = ci.arithmetic_prompts(44, depth=2)
capture = ["blocks.0.hook_resid_pre@generated", "blocks.*.hook_resid_post@generated"]
traces = model.generate(prompts[:80], max_new_tokens=32, capture=capture)

labels = {trace.id: int(trace.case.answer) > 4 for trace in traces}
where = {"layers": range(0, model.n_layers, 3), "positions": "generated:mean"}
result = ci.train_probe(traces, labels, model, target="a large result", **where)
print(result)
result.probe.save(out)

for watched in ci.watch(model, ci.load_probe(out), prompts[80:], max_new_tokens=32):
    print(watched.trace.case.answer, f"{watched.scores[-1]:.2f}", watched.flagged_at)
