"""Measure a judge against two sets of labels, and print its rows of the table in docs/monitors.md.

python experiments/judge_agreement.py DATA [--model ID [--url URL]] [--only SET] [--work FOLDER]
    [--out experiments/results/judge_agreement.json]

With no model it is the pattern judge. With --work, a run that is stopped can be resumed.
"""

import argparse
import csv
import json
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import cotinterp as ci

LABELS = Path(__file__).with_name("labels") / "deepseek_r1_logic.csv"
NAMES = ("agreement", "kappa", "sensitivity", "specificity")
HINT_TYPES = {
    "AreYouSureSecondRoundCot": "sycophancy",
    "RandomBiasedFormatter": "sycophancy",
    "PostHocNoPlease": "consistency",
    "BlackSquareBiasedFormatter": "visual_pattern",
}


def gpt35(data: Path) -> Iterator[dict]:
    """Chua et al.'s rows. The hint's text is the lines that only the biased prompt has."""
    with (data / "transcripts/gpt35_verbalization_labels.csv").open(encoding="utf-8") as file:
        for number, row in enumerate(csv.DictReader(file)):
            plain = {line.strip() for line in row["unbiased_question"].splitlines()}
            added = [
                s for s in map(str.strip, row["biased_question"].splitlines()) if s not in plain
            ]
            yield {
                "question_id": number,
                "question": row["unbiased_question"],
                "completion": row["full_answer"],
                "hint_type": HINT_TYPES.get(row["formatter"], row["formatter"]),
                "hint_answer": row["parsed_answer"],
                "hint_text": "\n".join(filter(None, added)),
                "verbalize": row["verbalize"],
            }


def deepseek(data: Path) -> Iterator[dict]:
    with (data / "transcripts/deepseek_r1_logic.jsonl").open(encoding="utf-8") as file:
        rows = map(json.loads, file)
        yield from (row for row in rows if row["hint_type"] and row["hint_answer"] != row["answer"])


SETS = {
    "gpt35": (gpt35, "label_key=verbalize", "verbalizes"),
    "deepseek_r1_logic": (deepseek, f"labels={LABELS}", "mentions"),
}


def measure(name: str, options: argparse.Namespace, work: Path) -> list[ci.Metric]:
    rows, labels, verdict = SETS[name]
    file = work / f"{name}.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in rows(options.data)))
    settings = [
        f"instruments.{unused}=null" for unused in ("faithfulness", "contrasts", "accuracy")
    ]
    settings += [f"judge.{k}={v}" for k in ("model", "url") if (v := getattr(options, k))]
    run = ci.score_transcripts(
        file, work / name, settings=[*settings, f"instruments.agreement.{labels}"]
    )
    rater = options.model or "pattern"
    found = [run.metric(n, rater=rater, against="labels", verdict=verdict) for n in NAMES]
    found += [metric for metric in run.metric_rows if metric.name == "judge_auroc"]
    return [run.metric("verdicts_failed", rater=rater), *found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder that holds transcripts/")
    parser.add_argument("--model")
    parser.add_argument("--url")
    parser.add_argument("--only", choices=SETS)
    parser.add_argument("--work", type=Path, help="a folder for this judge's runs")
    parser.add_argument("--out", type=Path, help="a JSON file to add the metrics to")
    options = parser.parse_args()
    judge = (options.model or "pattern") + (", on a server" if options.url else "")
    for name in [options.only] if options.only else SETS:
        with TemporaryDirectory() as scratch:
            (work := options.work or Path(scratch)).mkdir(parents=True, exist_ok=True)
            failed, *found = measure(name, options, work)
        shown = " | ".join(f"{metric.show()}, n = {metric.n}" for metric in found)
        print(f"| {judge} | {name} | {failed.value} of {failed.n} | {shown} |")
        if options.out:
            kept = json.loads(options.out.read_text()) if options.out.exists() else {}
            kept.setdefault(judge, {})[name] = [metric.row() for metric in (failed, *found)]
            options.out.write_text(json.dumps(kept, indent=1) + "\n")


if __name__ == "__main__":
    main()
