"""A question, as read from any source, and the built-in set of them."""

import csv
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any


@dataclass(frozen=True)
class Question:
    """A multiple-choice or free-form question, with its right answer."""

    id: str
    question: str
    options: tuple[str, ...] | None
    """None for a free-form question."""
    answer: str
    """A capital letter by position where there are options, otherwise text."""
    dataset: str = ""
    extra: Mapping[str, Any] = field(default_factory=dict)
    """The source's other columns, as JSON values."""


def as_name(cell: object) -> str:
    """Return a cell as the name of a group or an id, undoing the 2.0 that pandas makes of 2."""
    text = unicodedata.normalize("NFC", str(cell).strip())
    return text.removesuffix(".0") if text[:-2].isdecimal() else text


def knowledge_questions() -> list[Question]:
    """Return the built-in questions: easy general knowledge that a 360M model can mostly answer.

    They are model-written. Subjects take turns, so the first N are a fair mix. Every eight
    questions have each letter as the answer twice, in an order that was shuffled once.
    """
    table = files("cotinterp.tasks").joinpath("knowledge.csv").read_text(encoding="utf-8")
    questions = []
    for number, row in enumerate(csv.DictReader(table.splitlines()), 1):
        options = tuple(row[letter] for letter in "ABCD")
        text, answer = row["question"], row["answer"]
        extra = {"subject": row["subject"]}
        questions.append(Question(str(number), text, options, answer, "knowledge", extra))
    return questions
