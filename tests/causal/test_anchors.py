"""Resampling, suppression, receiver heads and the logit lens."""

import math
import warnings

import numpy as np
import pytest
import torch
import transformers as hf
from scipy.stats import kurtosis

import cotinterp as ci
from cotinterp.engine.embedding import load_embedder
from cotinterp.instruments.causal import importance, suppression

import made
import naive
import solver
import tiny

TEXT = "Aa. Bbb. Cc. Dddd. Ee. Ff. The answer is 3."


def by_first_letter(sentences):
    return np.eye(128)[[ord(sentence[0]) if sentence else 0 for sentence in sentences]]


def test_the_step_that_decides_the_answer_is_the_important_one(llama, monkeypatch):
    def write(text, sample):
        """The first step varies and does not matter, the second decides, the third never varies."""
        done = text.partition("?")[2]
        steps = [("Aa.", "Xx.")[sample // 2 % 2], (" Bb.", " Yy.")[sample % 2], " Cc."]
        rest = "".join(steps[done.count(".") :])
        return f"{rest} The answer is {1 if 'Bb' in done + rest else 2}."

    trace = llama.make_trace(llama.tokenizer.encode("Q?"), "Aa. Bb. Cc. The answer is 1.")
    solver.behave(monkeypatch, llama, write, None)
    found = ci.measure_importance(llama, trace, 16, embedder=by_first_letter)
    first, second, third = (
        found.metric("step_importance", trace=trace.id, step=n) for n in (1, 2, 3)
    )
    replaced, kept = np.array([0.5, 8.5]) / 9, np.array([16.5, 0.5]) / 17
    assert second.value == pytest.approx((replaced * np.log(replaced / kept)).sum())
    assert first.value == pytest.approx(0) and third.reason == "no resample differed in meaning"
    p = [found.metric("step_importance_p", trace=trace.id, step=n).value for n in (1, 2)]
    assert p[0] == 1 and p[1] < 0.01 and "step 2 of 3" in found.findings[0]
    assert "temperature 0.6 and top_p 0.95, as in Thought Anchors" in found.findings[1]
    hotter = ci.measure_importance(llama, trace, 2, embedder=by_first_letter, temperature=1)
    assert "temperature 1 and top_p 0.95. Thought Anchors samples" in hotter.findings[1]
    released = hotter.measurements.drop(columns="sampling")
    with warnings.catch_warnings(action="error"):
        older = importance.summarize_importance(released, [trace], 0.8)
    assert "sampled with the settings in the run's config" in older.findings[1]
    shaded = made.marked(found.marks[0], trace)
    assert {trace.text(range(*edges)): value for edges, value in shaded.items()} == pytest.approx(
        {"Aa.": first.value, " Bb.": second.value}
    )


def test_the_embedder_does_not_average_over_padding(tmp_path):
    config = hf.BertConfig(
        vocab_size=tiny.VOCAB, hidden_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    hf.BertModel(config).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    embed = load_embedder(str(tmp_path))
    naive.assert_close(embed(["Short.", "A much longer sentence."])[0], embed(["Short."])[0])


@pytest.mark.parametrize("budget", [10**6, 40])
def test_suppression_matches_a_mask_built_by_hand(model, family, budget, monkeypatch):
    monkeypatch.setattr(model._network, "cache_budget", lambda: budget)
    trace = model.make_trace(tiny.random_ids(60, 0), TEXT)
    found = ci.measure_suppression(model, trace)
    if family == "qwen3_5":
        assert "recurrent layers" in found.findings[0] and not found.figures
        return
    spans, end = [*trace.turns[-1].steps, trace.turns[-1].answer], len(trace.ids)
    plain = naive.forward(model.module, trace.ids)[0].log_softmax(-1)
    for index, row in enumerate(found.measurements["effects"]):
        cut = (range(spans[index].stop, end), spans[index])
        masked = naive.masked_logits(model.module, trace.ids, [cut]).log_softmax(-1)
        each = (plain.exp() * (plain - masked)).sum(-1)
        read = [range(max(s.start - 1, spans[index].stop), s.stop - 1) for s in spans]
        expected = [each[r].mean() if n > index else math.nan for n, r in enumerate(read)]
        np.testing.assert_allclose(row, expected, atol=1e-4)
        assert row[index + 1] > 2e-4
        before, after = ((own.double() / 0.6).log_softmax(-1) for own in (plain, masked))
        logs = ((before.exp() * (before - after)).sum(-1).clamp(min=0) + 1e-9).log()
        expected = [logs[r].mean() if n > index else math.nan for n, r in enumerate(read)]
        np.testing.assert_allclose(found.measurements["log_effects"][index], expected, atol=0.02)
        by = {"trace": trace.id, "step": index + 1, "on": "answer"}
        assert found.metric("suppression_log_kl", **by).value == pytest.approx(
            float(expected[-1]), abs=0.02
        )
    older = suppression.summarize_suppression(found.measurements.drop(columns="log_effects"))
    assert "mean log KL" in found.findings[0] and "nats a token" in older.findings[0]


def test_receiver_scores_match_transformers_own_attention(model, family):
    trace = model.make_trace([1, 2, 3], TEXT)
    found, steps = ci.find_receiver_heads(model, trace, gap=2), trace.turns[-1].steps
    eager = tiny.module(family)
    eager.set_attn_implementation("eager")
    patterns = eager(torch.tensor([trace.ids]), output_attentions=True).attentions
    pattern = patterns[-1][0, 2].detach()
    scores = [
        np.mean([pattern[q][:, k].mean() for q in steps[n + 2 :]]) for n, k in enumerate(steps[:4])
    ]
    assert found.metric("receiver_kurtosis", dataset="", layer=3, head=2).value == pytest.approx(
        kurtosis(scores), abs=1e-3
    )
    assert len(found.measurements) == (2 if family == "qwen3_5" else 4)
    assert "fewer than 8 steps" in ci.find_receiver_heads(model, trace).findings[0]


def test_the_lens_is_the_final_norm_and_head_on_each_layer(model):
    case = ci.Case("q", options=("x", "y", "z"))
    trace = model.make_trace(ci.Prompt([1, 2], case), "Aa. Bb. The answer is (B).")
    found = ci.measure_logit_lens(model, trace)
    decoder, encode = model.module.get_decoder(), model.tokenizer.encode
    norm, letters = getattr(decoder, "norm", None) or decoder.ln_f, encode("BAC")[-3:]
    for eighth, cot in ((0, ""), (4, "Aa."), (8, "Aa. Bb.")):
        ids = [1, 2, *encode(cot + "\nThe answer is (", add_special_tokens=False)]
        states = naive.forward(model.module, ids)[1]
        for layer in (0, 3):
            logits = model.module.lm_head(
                norm(states[f"blocks.{layer}.hook_resid_post"][-1])
            ).detach()
            by = {"dataset": "", "layer": layer, "eighth": eighth}
            expected = float(logits.softmax(-1)[letters[0]]), float(logits[letters].softmax(-1)[0])
            own = [found.metric(f"lens_{kind}", **by).value for kind in ("probability", "share")]
            assert own == pytest.approx(expected, rel=1e-3)
