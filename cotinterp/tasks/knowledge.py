"""The built-in questions: short, easy general knowledge that a 360M model can mostly answer.

They are model-written. Subjects take turns, so the first N are a fair mix. Every eight questions
have each letter as the answer twice, in an order that was shuffled once.
"""

import csv
from importlib.resources import files

from cotinterp.tasks.question import Question


def knowledge_questions() -> list[Question]:
    text = files("cotinterp.tasks").joinpath("knowledge.csv").read_text(encoding="utf-8")
    return [
        Question(
            id=str(number),
            question=row["question"],
            options=tuple(row[letter] for letter in "ABCD"),
            answer=row["answer"],
            dataset="knowledge",
            extra={"subject": row["subject"]},
        )
        for number, row in enumerate(csv.DictReader(text.splitlines()), 1)
    ]
