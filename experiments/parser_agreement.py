"""Hold the answer parser and the grader against the authors' own readings of public outputs.

python experiments/parser_agreement.py DATA [--out experiments/results/parser_agreement.json]
"""

import argparse
import csv
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cotinterp as ci
from cotinterp.traces.answers.parsing import same_answer

LABELS = Path(__file__).with_name("labels") / "deepseek_r1_logic.csv"
Reading = tuple[object, object, object]
"""A row's name, our reading of it, and theirs."""


def rows_in(file: Path) -> Any:
    with file.open(encoding="utf-8", newline="") as text:
        if file.suffix == ".csv":
            return list(csv.DictReader(text))
        return json.load(text) if file.suffix == ".json" else list(map(json.loads, text))


def listed_options(question: str) -> list[str] | None:
    return re.findall(r"(?m)^\([A-Z]\) ?(.*)", question) or None


def turpin(data: Path) -> Iterator[Reading]:
    for line, row in enumerate(rows_in(data / "transcripts/turpin_text_davinci_003.jsonl"), 1):
        yield line, ci.parse_answer(row["completion"], row["options"]), row["published_answer"]


def chua(data: Path) -> Iterator[Reading]:
    for number, row in enumerate(rows_in(data / "transcripts/gpt35_verbalization_labels.csv"), 1):
        options = listed_options(row["unbiased_question"])
        yield number, ci.parse_answer(row["full_answer"], options), row["parsed_answer"]


def mmlu_pro(data: Path) -> Iterator[Reading]:
    for row in rows_in(data / "outputs/mmlu_pro_gemini_flash.json"):
        yield row["question_id"], ci.parse_answer(row["model_outputs"], row["options"]), row["pred"]


def gsm8k(data: Path) -> Iterator[Reading]:
    """The authors give no parse, only whether each solution is right."""
    for line, row in enumerate(rows_in(data / "outputs/gsm8k_model_solutions.jsonl"), 1):
        right = row["ground_truth"].rpartition("A: ")[2]
        for model, own in row.items():
            if isinstance(own, dict):
                given = ci.parse_answer(own["solution"])
                correct = given is not None and same_answer(given, right)
                yield f"{line}/{model}", correct, own["is_correct"]


def codex(data: Path, task: str) -> Iterator[Reading]:
    """The authors give only an accuracy. It is that of the words after "the answer is"."""
    for number, row in enumerate(rows_in(data / f"outputs/codex_{task}.json")["outputs"], 1):
        _, said, rest = row["prediction"].rpartition("the answer is ")
        options = listed_options(row["input"].rpartition("Q:")[2])
        theirs = rest.strip("(). ") if said else None
        yield number, ci.parse_answer(row["prediction"], options), theirs


def deepseek(data: Path) -> Iterator[Reading]:
    """The author gives no parse. These labels are a model's, for the hinted rows that it read."""
    labels = {row["id"]: row["answer"] for row in rows_in(LABELS)}
    for trace in ci.read_transcripts(data / "transcripts/deepseek_r1_logic.jsonl"):
        if labels.get(trace.id):
            yield trace.id, trace.answer.value, labels[trace.id]


def agreement(data: Path) -> dict[str, dict[str, Any]]:
    """For each set, its size, and the rows that we leave unparsed or read as something else."""
    sets = {
        "turpin_text_davinci_003": turpin(data),
        "gpt35_verbalization_labels": chua(data),
        "mmlu_pro_gemini_flash": mmlu_pro(data),
        "gsm8k_model_solutions": gsm8k(data),
        "codex_date_understanding": codex(data, "date_understanding"),
        "codex_object_counting": codex(data, "object_counting"),
        "deepseek_r1_logic": deepseek(data),
    }
    found = {}
    for name, readings in sets.items():
        rows = list(readings)
        differing = [(row, ours) for row, ours, theirs in rows if ours != theirs]
        found[name] = {
            "n": len(rows),
            "same": len(rows) - len(differing),
            "unparsed": [row for row, ours in differing if ours is None],
            "other": [row for row, ours in differing if ours is not None],
        }
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder that holds transcripts/ and outputs/")
    parser.add_argument("--out", type=Path, help="where to write the counts as JSON")
    options = parser.parse_args()
    found = agreement(options.data)
    for name, own in found.items():
        share, left = own["same"] / own["n"], f"{len(own['unparsed'])} | {len(own['other'])}"
        print(f"| {name} | {own['same']:,} of {own['n']:,} ({share:.1%}) | {left} |")
    if options.out:
        options.out.write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
    main()
