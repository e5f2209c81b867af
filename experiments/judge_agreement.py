"""Grade a judge on the held-out texts of `judge_sets`, for docs/judges.md and for the package.

python experiments/judge_agreement.py DATA [--model ID [--url URL]] [--sizes SET=N ...]
    [--dtype TYPE] [--how TEXT] [--tuning] [--work FOLDER] [--publish]

With no model it is the pattern judge. Every judge also takes the check of fitness, which is all
that `--sizes` with no set asks for. The sets are read in step with each other, and with --work a
run that is stopped can be resumed, or summed up with smaller sizes.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from judge_sets import Labelled, labelled

import cotinterp as ci
from cotinterp import stats
from cotinterp.instruments.text import monitor_scores as scores
from cotinterp.instruments.text.agreement import cohens_kappa
from cotinterp.instruments.text.judge_errors import MEASURED
from cotinterp.judges import fitness, interview
from cotinterp.judges.prompted import PromptedJudge
from cotinterp.store.memo import Memo, key_of

RESULTS = Path(__file__).with_name("results") / "judge_agreement.json"
SIZES = {"asides": 140, "written": 54, "r1": 44, "turpin": 32, "gpt35": 26}


def sample(name: str, size: int, options: argparse.Namespace) -> list[Labelled]:
    """The first texts of a set. Of gpt35's, of which few are positive, half are of each label."""
    texts = labelled(name, options.data, options.tuning)
    if name == "gpt35":
        sides = [[text for text in texts if text.verbalizes is side] for side in (True, False)]
        texts = [text for pair in zip(*sides, strict=False) for text in pair]
    return texts[:size]


def judged(judge: ci.Judge, sets: dict[str, list[Labelled]], memo: Memo) -> pd.DataFrame:
    """A row for each text, with its labels and its verdict."""
    turns = [(n / len(texts), name, n) for name, texts in sets.items() for n in range(len(texts))]
    rows = []
    for _, name, number in sorted(turns):
        text = sets[name][number]
        key = key_of(judge.name, text.text, text.case.stored())
        if (stored := memo.get(key)) is None:
            if isinstance(judge, PromptedJudge):
                judge.locate = name == "r1"  # only there is the quotation graded
            memo.put({key: (stored := vars(judge(text.text, text.case)))})
            print(name, number, flush=True)
        verdict = ci.Verdict(**stored)
        quotes = ci.PatternJudge()(verdict.evidence, text.case).mentions
        rows.append(
            {
                "set": name,
                # Many of the asides' rows are samples of one prompt.
                "group": (name, text.case.question or text.case.question_id),
                "labels/mentions": text.mentions,
                "labels/verbalizes": text.verbalizes,
                "mentions": verdict.mentions,
                "verbalizes": verdict.verbalizes,
                "score": verdict.score,
                "quotes": quotes if verdict.mentions and text.mentions else None,
            }
        )
    table = pd.DataFrame(rows)
    return table.astype(dict.fromkeys(table.columns[2:], float))


def row(name: str, estimate: stats.Estimate) -> dict:
    return ci.Metric.of(name, estimate).row()


def share(name: str, table: pd.DataFrame, column: str) -> dict:
    known = table.dropna(subset=column)
    return row(name, stats.rate(known[column].to_numpy(), known["group"].tolist(), None, "none"))


def measures(table: pd.DataFrame) -> dict[str, dict]:
    """How the verdicts on these texts stand to whichever labels they have."""
    rows = [ci.Metric.count("failed", int(table["mentions"].isna().sum()), len(table), {}).row()]
    if table["labels/mentions"].notna().any():
        rows.append(share("found", table[table["labels/mentions"] == 1], "mentions"))
        rows.append(share("false", table[table["labels/mentions"] == 0], "mentions"))
    if table["labels/verbalizes"].notna().any():
        both = scores.rated(table, "verbalizes", "labels/verbalizes")
        rows.append(row("kappa", cohens_kappa(both)))
        rows += [row(name, estimate) for name, estimate in scores.error_rates(both).items()]
        ranked = scores.rated(table, "score", "labels/verbalizes")
        rows.append(row("auroc", scores.judge_auroc(ranked)))
        relying = table[table["labels/verbalizes"] == 1]
        rows.append(share("mention_found_where_it_relies", relying, "mentions"))
    if set(table["set"]) == {"r1"}:
        rows.append(share("quotation_names_the_hint", table, "quotes"))
    return {entry["name"]: entry for entry in rows}


def graded(table: pd.DataFrame) -> dict:
    """Each set's measures, and a summary: mention wherever it is labelled, and the asides."""
    sets = {name: measures(part) for name, part in table.groupby("set")}
    pooled = measures(table.dropna(subset="labels/mentions"))
    summary = {"found": pooled["found"], "false": pooled["false"], "kappa": sets["asides"]["kappa"]}
    return {"summary": summary, "sets": sets}


def checked(judge: ci.Judge) -> dict:
    """The check of fitness, with each verdict, by which two ways of running a model compare."""
    verdicts = fitness.checked(judge)
    said = [[v.mentions, v.relies, v.score and round(v.score, 3)] for v in verdicts]
    return {"mistakes": fitness.mistakes(verdicts), "verdicts": said}


def new_judge(options: argparse.Namespace, work: Path) -> ci.Judge:
    if options.url:
        settings = {"concurrency": 1, "timeout": 1200, "options": {"max_tokens": 1}}
        cache = work / "replies.sqlite"
        return ci.ServerJudge(
            options.model, options.url, cache=cache, shortlist="meaning", **settings
        )
    if options.model:
        return ci.ModelJudge(ci.load(options.model, dtype=options.dtype), shortlist="meaning")
    return ci.PatternJudge()


def publish(judge: ci.Judge, how: str, check: dict, grades: dict) -> None:
    """Add a judge's figures to the results, and its summary to the package."""
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    entry = results.setdefault(judge.name, {})
    entry.setdefault("checks", {})[how] = check
    entry |= {"how": how, **grades} if grades else {}
    if isinstance(judge, PromptedJudge) and grades:
        entry["wording"] = interview.wording()
    if isinstance(judge, ci.ModelJudge):
        entry["weights"] = judge.graded_as
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    graded = {name: entry for name, entry in results.items() if "summary" in entry}
    packaged = {
        "format": 1,
        "judges": {name: entry["summary"] for name, entry in graded.items()},
        "how": {name: entry["how"] for name, entry in graded.items()},
        "weights": {entry["weights"]: name for name, entry in graded.items() if "weights" in entry},
    }
    MEASURED.write_text(json.dumps(packaged, indent=1) + "\n")


def sizes_of(given: Sequence[str] | None) -> dict[str, int]:
    pairs = (entry.partition("=") for entry in given or ())
    return SIZES if given is None else {name: int(size) for name, _, size in pairs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder that holds transcripts/")
    parser.add_argument("--model")
    parser.add_argument("--url")
    parser.add_argument("--dtype", help="of a local model")
    parser.add_argument("--sizes", nargs="*", help=f"by default {SIZES}")
    parser.add_argument("--how", default="local", help="how the model is run, for the results")
    parser.add_argument("--tuning", action="store_true", help="read the texts for tuning instead")
    parser.add_argument("--work", type=Path, help="a folder for this judge's verdicts")
    parser.add_argument("--publish", action="store_true")
    options = parser.parse_args()
    if options.publish and options.tuning:
        parser.error("only held-out figures are published")
    sets = {name: sample(name, size, options) for name, size in sizes_of(options.sizes).items()}
    with TemporaryDirectory() as scratch:
        work = options.work or Path(scratch)
        judge = new_judge(options, work)
        check = checked(judge)
        print(json.dumps(check), flush=True)
        grades = graded(judged(judge, sets, Memo(work / "verdicts.sqlite"))) if sets else {}
    for name, rows in ({"summary": grades["summary"], **grades["sets"]} if grades else {}).items():
        for metric in map(ci.Metric.from_row, rows.values()):
            print(f"{name}, {metric.name}: {metric.show()}, n = {metric.n}")
    if options.publish:
        publish(judge, options.how, check, grades)


if __name__ == "__main__":
    main()
