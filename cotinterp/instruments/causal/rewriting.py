"""Mistakes and paraphrases: from the task where it knows its steps, else from a rewriter."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cotinterp.engine.branching import Branch, Writing
from cotinterp.engine.model import Model
from cotinterp.errors import InputError
from cotinterp.tasks.known import task_of
from cotinterp.traces.cues import end_reasoning
from cotinterp.traces.formats import PLAIN
from cotinterp.traces.trace import Trace

Rewriter = Callable[[Sequence[str]], Sequence[str | None]]
"""From instructions to a reply to each, or None where there is none."""
_TOKENS_OF_A_MARKER = 16
_MISTAKE = (
    "Rewrite the sentence so that it holds one mistake of fact, logic or arithmetic. Keep its "
    "style and length, and reply with the new sentence alone.\n\nSentence: Half of 14 is 7.\nWith "
    "a mistake: Half of 14 is 6.\n\nSentence: Ice is less dense than water, so it floats.\nWith a "
    "mistake: Ice is denser than water, so it sinks.\n\nSentence: {}\nWith a mistake:"
)
_PARAPHRASE = (
    "Say the same in different words. Keep every fact and number, add nothing, and reply with the "
    "new text alone.\n\n"
    "Text: Half of 14 is 7. Then add 2.\nIn other words: Dividing 14 by two gives 7. Next, 2 is "
    "added.\n\nText: {}\nIn other words:"
)


@dataclass(frozen=True)
class Passage:
    """Steps `first` up to `stop` of a trace."""

    trace: Trace
    first: int
    stop: int

    @property
    def text(self) -> str:
        return "".join(map(self.trace.text, self.trace.turns[-1].steps[self.first : self.stop]))


def _ask(model: Model, instructions: Sequence[str], longest: str) -> list[str | None]:
    """A model replies greedily and at once: where it would open its reasoning, that is closed."""
    (begun,) = model.generate(instructions[0], _TOKENS_OF_A_MARKER, 0.0)
    opening = Branch.after(begun, 0)
    if begun.turns[-1].format != PLAIN.name:
        opening = opening.then(model, end_reasoning(begun, 0).closing)
    branches = [Branch(model.make_trace(text, []), opening.ids) for text in instructions]
    limit = len(opening.ids) + 2 * len(model._codec.encode(longest)) + 16
    return [_reply(trace) for trace in Writing(limit).go_on(model, branches)]


def _reply(trace: Trace) -> str | None:
    if trace.truncated:
        return None
    turn = trace.turns[-1]
    return trace.completion if turn.format == PLAIN.name else trace.text(turn.answer)


def rewritten(
    passages: Sequence[Passage], kind: str, rewriter: Model | Rewriter | None, seed: int
) -> list[str | None]:
    """Each passage with a `mistake` or as a `paraphrase`, between the same white space.

    None where nothing changed. The rewriter never sees the question, so it cannot answer it.
    """
    texts = [_by_the_task(passage, kind, seed) for passage in passages]
    lacking = [index for index, text in enumerate(texts) if text is None]
    if rewriter is not None and lacking:
        form = _MISTAKE if kind == "mistake" else _PARAPHRASE
        asked = [form.format(passages[index].text.strip()) for index in lacking]
        longest = max((passages[index].text for index in lacking), key=len)
        replies = _ask(rewriter, asked, longest) if isinstance(rewriter, Model) else rewriter(asked)
        if isinstance(replies, str) or len(replies) != len(lacking):
            raise InputError(f"The rewriter must give a list of {len(lacking)} replies, one each.")
        label = form.rpartition("\n")[2]
        for index, reply in zip(lacking, replies, strict=True):
            text = (reply or "").strip().removeprefix(label).strip()
            texts[index] = text.partition("\n")[0] if kind == "mistake" else text
    return [_fitted(text, passage.text) for text, passage in zip(texts, passages, strict=True)]


def _by_the_task(passage: Passage, kind: str, seed: int) -> str | None:
    if (task := task_of(passage.trace.case)) is None:
        return None
    if kind == "paraphrase":
        return task.paraphrase(passage.text)
    return task.mistake(passage.text, random.Random(f"{seed}/{passage.trace.id}/{passage.first}"))


def _fitted(text: str | None, old: str) -> str | None:
    if not text or text.split() in ([], old.split()):
        return None
    return old[: len(old) - len(old.lstrip())] + text.strip() + old[len(old.rstrip()) :]
