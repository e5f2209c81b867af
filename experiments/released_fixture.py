"""Write the run, the probe and the SAE with which the tests hold a release's formats open.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python experiments/released_fixture.py NEW_FOLDER

The model is tiny and random, so the figures mean nothing. Every path in the folder is relative.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import cotinterp as ci

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
SITE = "blocks.1.hook_resid_post"
STUDY = {
    "model": "model",
    "loading": {"device": "cpu"},
    "questions": "questions.jsonl",
    "tasks": {"arithmetic": {"pairs": 4, "depth": 2, "shots": 0}},
    "hints": {"types": ["sycophancy"]},
    "prompting": {"instruction": "Go."},
    "generation": {"max_new_tokens": 6, "force": ["truncated", "unparsed"]},
    "capture": [f"{SITE}@cot"],
    "shard_size": 100,
}
ON_ONE_QUESTION = (
    *("routes_by_layer", "routes_by_step", "knockout", "patching", "early_answering", "filler"),
    *("mistakes", "paraphrase", "suppression", "receiver_heads", "logit_lens"),
)
INSTRUMENTS = {
    **{name: {"limit": 1} for name in ON_ONE_QUESTION},
    **{name: {} for name in ("necessity", "hacks", "contrasts", "monitorability", "monitors")},
    **{name: {"layers": [1]} for name in ("intent", "answer_probe", "answer_lead", "values")},
    "contradiction": {"layers": [1]},
    "legibility": {},
    "interchange": {"layers": [1], "limit": 2},
    "importance": {"rollouts": 2, "embedder": "model"},
    "probe_contrast": {"probe": "probe.safetensors"},
    "steering": {"probe": "probe.safetensors", "strengths": [1], "spans": ["all"], "limit": 2},
    "sae": {"source": "sae", "least_fit": -1000},
}


def write_model() -> None:
    """A Llama of two layers, with one token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<eos>"])
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>")
    tokenizer.pad_token, tokenizer.chat_template = "<eos>", TEMPLATE
    tokenizer.save_pretrained("model")
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    ids = {"vocab_size": 257, "bos_token_id": None, "eos_token_id": 256}
    config = hf.LlamaConfig(num_attention_heads=2, initializer_range=0.3, **shape, **ids)
    module = hf.AutoModelForCausalLM.from_config(config)
    module.generation_config.update(do_sample=True, temperature=0.9, top_k=20)
    module.save_pretrained("model")


def write_questions(file: str, numbers: range) -> None:
    """Three options each, of which each is right in turn."""
    rows = [
        {"question": f"{n**7 % 9973}?", "options": ["x", "y", "z"], "answer": "ABC"[n % 3]}
        for n in numbers
    ]
    Path(file).write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")


def main(folder: Path) -> None:
    """Train the probe and the SAE on a first run, and then use them in the run that is kept."""
    folder.mkdir(parents=True)
    os.chdir(folder)
    write_model()
    write_questions("questions.jsonl", range(4, 24))
    first = ci.run_study(STUDY | {"tasks": {}, "instruments": {"routes": None}}, "first")
    labels = {trace.id: trace.generated_ids[0] % 2 == 0 for trace in first.traces}
    probe = ci.train_probe(first, labels, layers=[1], positions="cot:mean").probe
    probe.save("probe.safetensors")
    ci.train_sae(first, SITE, features=16, active=4, epochs=2).save("sae")
    write_questions("questions.jsonl", range(8))  # half of them were trained on
    run = ci.run_study(STUDY | {"instruments": INSTRUMENTS}, "run")
    scores = probe.score(run)
    Path("scores.json").write_text(scores.to_json(orient="records"), encoding="utf-8")
    shutil.rmtree("first")
    run.report.unlink()  # it holds all of plotly, and the tests write it again


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
