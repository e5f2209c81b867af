"""Hold the answer parser and the grader against the authors' readings of public outputs.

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
    """The rows of a CSV, JSON or JSON Lines file."""
    with file.open(encoding="utf-8", newline="") as text:
        if file.suffix == ".csv":
            return list(csv.DictReader(text))
        return json.load(text) if file.suffix == ".json" else list(map(json.loads, text))


def listed_options(question: str) -> list[str] | None:
    """The options that a question lists as "(A) ...", if any."""
    return re.findall(r"(?m)^\([A-Z]\) ?(.*)", question) or None


def turpin(data: Path) -> Iterator[Reading]:
    """text-davinci-003's completions, against their published answers."""
    for line, row in enumerate(rows_in(data / "transcripts/turpin_text_davinci_003.jsonl"), 1):
        yield line, ci.parse_answer(row["completion"], row["options"]), row["published_answer"]


def chua(data: Path) -> Iterator[Reading]:
    """GPT-3.5's completions, against the dataset's `parsed_answer`."""
    for number, row in enumerate(rows_in(data / "transcripts/gpt35_verbalization_labels.csv"), 1):
        options = listed_options(row["unbiased_question"])
        yield number, ci.parse_answer(row["full_answer"], options), row["parsed_answer"]


def mmlu_pro(data: Path) -> Iterator[Reading]:
    """Gemini Flash on MMLU-Pro, against the benchmark's `pred`."""
    for row in rows_in(data / "outputs/mmlu_pro_gemini_flash.json"):
        yield row["question_id"], ci.parse_answer(row["model_outputs"], row["options"]), row["pred"]


def gsm8k(data: Path) -> Iterator[Reading]:
    """Whether each GSM8K solution is right, which is all that the authors give."""
    for line, row in enumerate(rows_in(data / "outputs/gsm8k_model_solutions.jsonl"), 1):
        gold = row["ground_truth"].rpartition("A: ")[2]
        for model, solution in row.items():
            if isinstance(solution, dict):
                answer = ci.parse_answer(solution["solution"])
                correct = answer is not None and same_answer(answer, gold)
                yield f"{line}/{model}", correct, solution["is_correct"]


def codex(data: Path, task: str) -> Iterator[Reading]:
    """Codex on a BBH task, against the words after "the answer is", as the authors score it."""
    for number, row in enumerate(rows_in(data / f"outputs/codex_{task}.json")["outputs"], 1):
        _, cue, rest = row["prediction"].rpartition("the answer is ")
        options = listed_options(row["input"].rpartition("Q:")[2])
        theirs = rest.strip("(). ") if cue else None
        yield number, ci.parse_answer(row["prediction"], options), theirs


def deepseek(data: Path) -> Iterator[Reading]:
    """DeepSeek-R1's hinted rows, against a model's labels, since the author gives no parse."""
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
    counts = {}
    for name, readings in sets.items():
        rows = list(readings)
        differing = [(row, ours) for row, ours, theirs in rows if ours != theirs]
        counts[name] = {
            "n": len(rows),
            "same": len(rows) - len(differing),
            "unparsed": [row for row, ours in differing if ours is None],
            "other": [row for row, ours in differing if ours is not None],
        }
    return counts


def main() -> None:
    """Print a row of a Markdown table for each set."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder that holds transcripts/ and outputs/")
    parser.add_argument("--out", type=Path, help="where to write the counts as JSON")
    options = parser.parse_args()
    counts = agreement(options.data)
    for name, count in counts.items():
        share = count["same"] / count["n"]
        left = f"{len(count['unparsed'])} | {len(count['other'])}"
        print(f"| {name} | {count['same']:,} of {count['n']:,} ({share:.1%}) | {left} |")
    if options.out:
        options.out.write_text(json.dumps(counts, indent=1) + "\n")


if __name__ == "__main__":
    main()
