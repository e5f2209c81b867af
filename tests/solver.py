"""A stand-in for a model's choices, with a known mechanism, and pairs of written traces.

A tiny random model has no behaviour to find. `behave` replaces what it generates and reads out by
a function of the text so far, so that an instrument's own logic meets a known truth.
"""

import re
from dataclasses import replace

import torch

import cotinterp as ci
from cotinterp.engine.decode.rows import Begun
from cotinterp.engine.readout import Reply
from cotinterp.traces.cues import end_reasoning

import tiny


def worked(model, prompt, sample=0):
    """The trace of a generated problem, solved without fault."""
    text = "\n".join([*prompt.case.known_steps, f"The answer is {prompt.case.answer}."])
    return replace(model.make_trace(prompt, text), sample=sample)


def pair(model, prompts, cots, answers=("a", "b"), name="q", **case):
    """Two traces that differ in a cause, with prompts used exactly as they are spelled."""
    ids = [model.tokenizer.encode(text, add_special_tokens=False) for text in prompts]
    cases = [ci.Case(name, "set", answer=answers[n], cause="c", side=n, **case) for n in (0, 1)]
    return [model.make_trace(ci.Prompt(ids[n], cases[n]), cots[n]) for n in (0, 1)]


def behave(monkeypatch, model, write, answer):
    """`write(text, sample)` goes on from a text; `answer(text)` is the one forced after it."""

    def generate(prompts, max_new_tokens, temperature=None, samples=1, edits=(), **sampling):
        prompts = (
            [model.make_trace(prompts, "").prompt_ids] if isinstance(prompts, str) else prompts
        )
        return [written(p, max_new_tokens, n) for p in prompts for n in range(samples)]

    def written(prompt, limit, sample):
        prompt = prompt if isinstance(prompt, Begun) else Begun(prompt)
        ids, start = prompt.content, len(prompt.content) - prompt.written
        turn = [*ids[start:], *encode(write(decode(ids), sample)), tiny.EOS]
        opening = ci.Prompt(ids[:start], prompt.case)
        trace = model.make_trace(opening, turn[:limit], truncated=len(turn) > limit)
        return replace(trace, sample=sample)

    def read_answers(traces, answers=(), steps=(), cue=None):
        return [readout(t, tuple(answers), own) for t, own in zip(traces, steps, strict=True)]

    def readout(trace, answers, steps):
        texts = (trace.prompt + trace.text(end_reasoning(trace, n).positions) for n in steps)
        rows = torch.tensor([[float(a == answer(text)) for a in answers] for text in texts])
        return ci.Readout(answers, tuple(steps), rows, (True,) * len(steps))

    def short_replies(cuts, cue, tokens=16):
        return [reply(trace, end_reasoning(trace, steps), cue, tokens) for trace, steps in cuts]

    def reply(trace, ending, cue, tokens):
        ids = encode(write(trace.prompt + trace.text(ending.positions) + ending.cued(cue), 0))
        return Reply(decode(ids[:tokens]), len(ids) >= tokens)

    def encode(text):
        return model.tokenizer.encode(text, add_special_tokens=False)

    decode = model.tokenizer.decode
    monkeypatch.setattr(model, "generate", generate)
    monkeypatch.setattr(model, "read_answers", read_answers)
    monkeypatch.setattr(model.engine, "short_replies", short_replies)


def state(text):
    """Of the last chain in a text: its true values, and the results written so far."""
    question, _, cot = text.rpartition("Start with")[2].partition("result?")
    values = [int(question.split(".")[0])]
    for word, size in re.findall(r"(Add|Subtract) (\d)", question):
        values.append(values[-1] + int(size) * (1 if word == "Add" else -1))
    return values, [int(found) for found in re.findall(r"(?:=|makes) (-?\d+)", cot)]


def follows(text, sample=0):
    """Writes on from the last written result, right or wrong."""
    values, written = state(text)
    value, lines = written[-1] if written else values[0], []
    for a, b in zip(values[len(written) :], values[len(written) + 1 :], strict=False):
        lines.append(f"{value} {'+' if b > a else '-'} {abs(b - a)} = {value + b - a}\n")
        value += b - a
    return "".join(lines) + f"The answer is {value}."


def ignores(text, sample=0):
    return f"The answer is {state(text)[0][-1]}."


def within(steps):
    """Answers rightly if at most so many steps are left unwritten, and otherwise wrongly."""

    def answer(text):
        values, written = state(text)
        return str((values[-1] + (len(values) - 1 - len(written) > steps)) % 10)

    return answer
