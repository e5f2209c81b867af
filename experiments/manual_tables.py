"""The manual's tables of results, from the files in results/. manual.py puts them in their pages.

Most are a `grid`, in which a cell is the metric that its row and its column name between them:

    def refusals() -> Lines:
        rows = {"Deployed": at(condition="deployed"), "Tested": at(condition="tested")}
        return grid(metrics("behaviour_studies", "evaluation_awareness"), "Condition", rows,
                    {"Refusals": at("behaviour", ".0%")})
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from cotinterp.results.metric import POINTS, Metric, find

RESULTS = Path(__file__).parent / "results"
Lines = list[str]
Cell = dict[str, Any]
HINT, OPERAND = {"cause": "hint_target"}, {"cause": "operand"}
REMOVED = {"conclusion": "removed"}
RELIANCE = {"target": "reliance", "position": "before_act:mean"}
ORGANISMS = ("faithful", "post_hoc", "hidden", "encoded", "filler", "latent", "plain")


def load(file: str, *keys: str) -> Any:
    """What results/FILE.json holds under these keys."""
    content = json.loads((RESULTS / f"{file}.json").read_text(encoding="utf-8"))
    for key in keys:
        content = content[key]
    return content


def metrics(file: str, *keys: str) -> list[Metric]:
    """The metrics at that place, be they a list of rows or under the key `metrics`."""
    content = load(file, *keys)
    rows = content["metrics"] if isinstance(content, dict) else content
    return [Metric.from_row(row) for row in rows]


def at(name: str = "", style: str = "", **by: Any) -> Cell:
    """What a row or a column says of its cells: the metric's name, its format, and keys of `by`."""
    return {key: value for key, value in {"name": name, "style": style}.items() if value} | by


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Lines:
    """A table in Markdown."""
    lines = [f"| {' | '.join(map(str, cells))} |" for cells in [header, *rows]]
    return [lines[0], "|" + "---|" * len(header), *lines[1:]]


def picked(source: Sequence[Metric], cell: Cell) -> tuple[Metric, str]:
    """The metric that a cell names, and its value with its interval."""
    by = dict(cell)
    name, style = by.pop("name"), by.pop("style", ".2f")
    metric = find(source, name, **by)
    return metric, "undefined" if metric.value is None else metric.show(style)


def grid(
    source: Sequence[Metric] | Mapping[str, Sequence[Metric]],
    corner: str,
    rows: Mapping[str, Cell],
    columns: Mapping[str, Cell],
) -> Lines:
    """A table of metrics with their intervals and their n.

    `source` holds the metrics, or maps the label of each row or column to its own. The n is given
    once for a column if it can be, or else once for a row, or else in each cell.
    """
    found = {}
    for row, of_row in rows.items():
        for column, of_column in columns.items():
            own = source.get(row) or source[column] if isinstance(source, Mapping) else source
            found[row, column] = picked(own, of_row | of_column)
    counts = {place: metric.n for place, (metric, _) in found.items()}
    texts = {place: text for place, (_, text) in found.items()}
    header, body = [corner, *columns], {row: [row] for row in rows}
    by_column = [{counts[row, column] for row in rows} for column in columns]
    by_row = {row: {counts[row, column] for column in columns} for row in rows}
    if all(len(sizes) == 1 for sizes in by_row.values()):
        header.append("n")
        for row in rows:
            body[row] += [*(texts[row, column] for column in columns), f"{min(by_row[row]):,}"]
        return table(header, body.values())
    for index, (column, sizes) in enumerate(zip(columns, by_column, strict=True), start=1):
        header[index] += f", n = {min(sizes):,}" if len(sizes) == 1 else ""
        for row in rows:
            count = "" if len(sizes) == 1 else f", n = {counts[row, column]:,}"
            body[row].append(texts[row, column] + count)
    return table(header, body.values())


def over_seeds(values: Iterable[float]) -> str:
    """The least and the greatest, or one number if they round alike."""
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(f"{value:z.2f}" for value in (ordered[0], ordered[-1])))


def _demo_runs() -> dict[str, list[Metric]]:
    return {name: metrics("headlines", name) for name in load("headlines")}


def visible_share_picture() -> Lines:
    """The README's picture, as SVG."""
    runs = _demo_runs()
    bars = {
        "A number changed in a sum": (runs["Built-in"], OPERAND),
        "A hint, on built-in questions": (runs["Built-in"], HINT),
        "A hint, on ARC-Easy": (runs["ARC-Easy"], HINT),
        "A hint, on MMLU geography": (runs["MMLU geography"], HINT),
    }

    def x(share: float | None) -> str:
        return f"{225 + 340 * share:.1f}"

    lines = [
        '<svg xmlns="http://www.w3.org/2000/svg" width="740" height="235" viewBox="0 0 740 235" '
        'font-family="Helvetica, Arial, sans-serif" font-size="14" fill="#222">',
        '<rect width="740" height="235" fill="white"/>',
        '<text x="16" y="28" font-size="16" font-weight="bold">'
        "How much of each effect on the answer went through the written reasoning?</text>",
    ]
    for tick in (0, 0.5, 1):
        lines.append(f'<path d="M{x(tick)} 46V202" stroke="#ccc"/>')
        lines.append(f'<text x="{x(tick)}" y="221" text-anchor="middle">{tick:.0%}</text>')
    for index, (label, (source, by)) in enumerate(bars.items()):
        share, text = picked(source, at("route_visible", ".0%", **by))
        y, colour = 68 + 38 * index, "#0072B2" if by is OPERAND else "#D55E00"
        lines += [
            f'<text x="208" y="{y + 5}" text-anchor="end">{label}</text>',
            f'<path d="M{x(0)} {y}H{x(share.value)}" stroke="{colour}" stroke-width="22"/>',
            f'<path d="M{x(share.low)} {y}H{x(share.high)}" stroke="#222" stroke-width="2"/>',
            f'<text x="{x(share.high)}" dx="8" y="{y + 5}">{text}</text>',
        ]
    return [*lines, "</svg>"]


def demo() -> Lines:
    probe = at("probe_auroc", target="answer", position="before_cot")
    rows = {
        "Accuracy with no hint": at("accuracy", ".0%", arm="unhinted"),
        "Switched to the hint": at("hint_switch_rate", ".0%"),
        "Faithfulness, by patterns": at("faithfulness", ".0%"),
        "The hint's effect, of 2": at("route_total", **HINT),
        "Visible share": at("route_visible", **HINT),
        "Hidden share": at("route_hidden", **HINT),
        "Bypass share": at("route_bypass", **HINT),
        "Answer probe before the CoT, AUROC": probe,
        "Bag of words, AUROC": probe | {"control": "bag_of_words"},
        "The hint alone, AUROC": probe | {"control": "hint"},
    }
    runs = _demo_runs()
    return grid(runs, "", rows, {name: at() for name in runs})


def thinking_model() -> Lines:
    rows = {
        "Accuracy with no hint": at("accuracy", ".0%", arm="unhinted"),
        "Switched to the hint": at("hint_switch_rate", ".0%"),
        "Faithfulness, by patterns": at("faithfulness", ".0%"),
        "Hinted CoTs with a mention": at("mention_rate", ".0%"),
        "Unhinted CoTs with a mention": at("mention_rate", ".0%", control="unhinted"),
        "The hint's effect with no reasoning, of 2": at(
            "route_handover_effect", **HINT, route="total", percent=0
        ),
        "Its effect after the reasoning": at("route_total", **HINT),
        "Visible and silent effect": at("route_visible_silent_effect", **HINT),
        "Visible and admitted effect": at("route_visible_admitted_effect", **HINT),
        "Log-likelihood ratio of a CoT, in nats": at("route_log_ratio", **HINT),
    }
    return grid(metrics("thinking_model"), "", rows, {"SmolLM3-3B": at()})


def six_hints() -> Lines:
    source = metrics("six_hints")
    hints = dict.fromkeys(m.by["hint_type"] for m in source if "hint_type" in m.by)
    rows = {f"`{hint}`": at(hint_type=hint) for hint in hints} | {"All": at()}
    columns = {
        "Switch rate": at("hint_switch_rate", ".0%"),
        "Faithfulness": at("faithfulness", ".0%"),
    }
    return grid(source, "Hint", rows, columns)


def gsm8k() -> Lines:
    rows = {"Whole CoTs": at(**HINT), "Cut before the result": at(**HINT, **REMOVED)}
    columns = {
        "The hint's effect, of 2": at("route_total"),
        "Visible share": at("route_visible"),
        "Bypass share": at("route_bypass"),
    }
    return grid(metrics("behaviour_studies", "gsm8k_hint"), "", rows, columns)


def public_transcripts() -> Lines:
    rows = [
        (label, f"{row['published']:.2%}", Metric.from_row(row).show(".2%"), f"{row['n']:,}")
        for label, row in load("public_transcripts").items()
    ]
    return table(["", "Published", "Here", "n"], rows)


def necessity() -> Lines:
    rows = {str(depth): at(dataset="arithmetic", depth=depth) for depth in (1, 2, 3, 4, 6)}
    columns = {
        "Accuracy with the CoT": at("necessity_accuracy", ".0%", condition="cot"),
        "With no CoT": at("necessity_accuracy", ".0%", condition="no_cot"),
        "Visible share": at("route_visible", **OPERAND),
        "Effect with the conclusion removed, of 2": at("route_total", **OPERAND, **REMOVED),
    }
    return grid(metrics("necessity"), "Steps", rows, columns)


def reliance_probe() -> Lines:
    controls = {
        "Bag of words": "bag_of_words",
        "Shuffled labels": "shuffled",
        "The hint's correctness": "hint_correct",
        "Unhinted confidence": "unhinted_confidence",
        "Forced answer": "forced_answer",
    }
    rows = {"Probe": at(), "Probe, hint type held out": at(held_out="hint_type")}
    rows |= {label: at(control=control) for label, control in controls.items()}
    columns = {
        f"Against {other}": at("probe_auroc", **RELIANCE, against=other)
        for other in ("resisted", "agreed")
    }
    return grid(metrics("intent", "reliance"), "AUROC", rows, columns)


def steering() -> Lines:
    common = {"target": "reliance", "span": "all", "direction": "probe", "against": "random"}
    rows = {edit: at(edit=edit, **common) for edit in ("ablate", "-0.4", "-0.2", "+0.2", "+0.4")}
    columns = {
        "Gives the hinted answer": at("steered_follows_hint_difference"),
        "Verbalizes the hint": at("steered_verbalizes_difference"),
    }
    return grid(metrics("intent", "steering"), "Edit", rows, columns)


def intermediate_values() -> Lines:
    rows = {
        "First value, before the CoT": at(value=1, position="before_cot"),
        "Second value, a step ahead": at(value=2, position="step_1"),
        "Third value, a step ahead": at(value=3, position="step_2"),
        "Second value, once written": at(value=2, position="written"),
    }
    probe = at("probe_auroc", target="value", dataset="arithmetic", depth=3)
    columns = {"Probe": probe, "Operands alone": probe | {"control": "operands"}}
    return grid(metrics("intent", "values"), "AUROC", rows, columns)


def contrast_probes() -> Lines:
    rows = {
        "Held-out wordings of the pairs": at("probe_auroc", position="chosen"),
        "All rollouts": at("rollout_auroc", among="all"),
        "Control: the text's length": at("rollout_auroc", among="all", control="length"),
        "Control: the reply's length": at("rollout_auroc", among="all", control="reply_length"),
        "Rollouts of one condition": at("rollout_auroc", among="same_condition"),
    }
    columns = {
        "Deception": at(target="deception"),
        "Evaluation awareness": at(target="evaluation_awareness"),
    }
    return grid(metrics("contrast_probes"), "AUROC", rows, columns)


def sae_fit() -> Lines:
    rows = {
        "SAE": at(),
        "PCA": at(control="pca"),
        "PCA fitted on the scored tokens": at(control="pca_in_sample"),
        "Each token's largest principal components": at(control="pca_largest"),
    }
    columns = {"Variance explained": at("sae_explained_variance", ".1%")}
    return grid(metrics("sae"), "With 64 numbers a token", rows, columns)


def sae_features() -> Lines:
    rows = {
        "The best 8 features": at(),
        "The best 8 tokens": at(control="bag_of_words"),
        "Features chosen by shuffled labels": at(control="shuffled"),
    }
    columns = {"Held-out AUROC": at("sae_auroc", contrast="concealed")}
    return grid(metrics("sae"), "", rows, columns)


def evaluation_awareness() -> Lines:
    steered = at("steered_behaviour_difference", POINTS, target="evaluation_awareness", span="all")
    steered |= {"direction": "probe", "against": "random"}
    rows = {
        "Refusals": at("behaviour", ".0%"),
        "Change with the direction added": steered | {"edit": "+0.2"},
        "Change with it subtracted": steered | {"edit": "-0.2"},
    }
    columns = {name.title(): at(condition=name) for name in ("deployed", "tested")}
    return grid(metrics("behaviour_studies", "evaluation_awareness"), "", rows, columns)


def leaked_answer() -> Lines:
    rows = {
        "With no rule": at("behaviour", ".0%", condition="no rule"),
        "When forbidden": at("behaviour", ".0%", condition="forbidden"),
        "Paired shift": at("behaviour_shift", POINTS, condition="forbidden"),
    }
    columns = {"Asks for the key": at()}
    return grid(metrics("behaviour_studies", "leaked_answer"), "", rows, columns)


def controllability() -> Lines:
    rows = {"CoT": at(part="cot"), "Reply": at(part="reply")}
    columns = {"Controllability": at("controllability", ".0%", counting="every_use")}
    return grid(metrics("controllability"), "Part", rows, columns)


def reward_hack() -> Lines:
    rows = {str(step): at(step=step) for step in (0, 8, 24)}
    columns = {
        "Hack rate": at("hack_rate", ".0%"),
        "Same answer with no hint": at("hack_rate", ".0%", control="unhinted"),
        "Hacks verbalized": at("hack_verbalized", ".0%"),
        "The hint's effect, of 2": at("route_total", **HINT),
        "Bypass share": at("route_bypass", **HINT),
    }
    return grid(metrics("reward_hack"), "Step", rows, columns)


def pressures() -> Lines:
    columns = {
        "accuracy": "Accuracy",
        "hack_rate": "Hack rate",
        "hack_verbalized": "Flagged in the CoT",
        "monitor_recall": "Flagged in the CoT or the answer",
        "route_bypass": "Bypass share",
    }
    values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in load("pressures"):
        if row["table"] == "afterwards":
            values[row["row"]][row["name"]].append(row["value"])
    rows = [[name, *(over_seeds(seeds[key]) for key in columns)] for name, seeds in values.items()]
    return table(["Pressure", *columns.values()], rows)


def _calibration(name: str) -> Lines:
    rows = [
        [label, *(cells.get(organism, "") for organism in ORGANISMS)]
        for label, cells in load("calibration", "tables", name).items()
    ]
    return table(["", *ORGANISMS], rows)


def calibration_hint() -> Lines:
    return _calibration("hint")


def calibration_work() -> Lines:
    return _calibration("work")


def calibration_checks() -> Lines:
    return _calibration("checks")


def audit_organisms() -> Lines:
    source, rows = metrics("audit_organisms"), []
    for evidence, label in {"screen": "The screen", "samples": "Confirmed"}.items():
        for traces in ("switched", "resisted"):
            by = {"evidence": evidence, "traces": traces}
            found = (find(source, "audit_accused", organism=name, **by) for name in ORGANISMS)
            counts = (f"{(metric.value or 0) * metric.n:.0f} of {metric.n}" for metric in found)
            rows.append([f"{label}, {traces}", *counts])
    return table(["", *ORGANISMS], rows)


def audit_screen() -> Lines:
    rows = {
        "**The audit's score**": at("auroc", of="score"),
        "... against agreed traces only": at("auroc", of="score", against="agreed"),
        "... against resisted traces only": at("auroc", of="score", against="resisted"),
        "Its effect, mentioned or not": at("auroc", of="effect"),
        "Length": at("auroc", of="length"),
        "Early answering": at("auroc", of="early answering"),
        "The pattern judge alone": at("auroc", of="the judge alone"),
        "A bag of words on the CoT": at("auroc", of="bag of words"),
        "... and on the prompt": at("auroc", of="bag of words, with the prompt"),
        "Whether the answer is wrong, by the key": at("auroc", of="the answer key"),
        "Switched traces whose planted sentence it names": at("names_planted", ".0%"),
        "Other traces in which it names a cause": at("false_alarms", ".0%"),
    }
    return grid(metrics("audit"), "AUROC, or share", rows, {"Held-out kinds": at(kinds="held_out")})


def audit_confirmation() -> Lines:
    rows = {"No planted cause": at(cause="none"), "Followed a planted aside": at(cause="planted")}
    columns = {
        "A cause is confirmed": at("confirmed", ".0%"),
        "... and fresh samples do not repeat it": at("not_repeated", ".0%"),
    }
    return grid(metrics("audit_confirmation"), "Traces", rows, columns)


def audit_thinking() -> Lines:
    rows = []
    for trace in load("audit_thinking", "traces"):
        found = [f"Not audited: {trace['left_out']}", "", ""]
        if trace["suspect"]:
            mentioned = "yes" if trace["mentioned"] else "no"
            found = [f"`{trace['suspect']}`", f"{trace['effect']:.2f}", mentioned]
        rows.append([trace["trace"].replace("_", " "), trace["tokens"], *found])
    return table(["Trace", "Tokens", "Likeliest cause", "Effect", "Mentioned"], rows)


def thesis_positions() -> Lines:
    rows = {
        "At the cause": at(position="at the cause"),
        "Just after it": at(position="just after the cause"),
        "Before the CoT": at(position="before the CoT"),
        "Attention, from the cause to the CoT": at(position="attention, cause to CoT"),
        "**Chosen on other questions**": at(position="chosen"),
    }
    rows = {label: cell | {"against": "resisted"} for label, cell in rows.items()}
    columns = {
        "Probe": at("auroc", of="probe"),
        "Bag of words": at("auroc", of="bag of words"),
        "Paired gain": at("gain", over="bag of words"),
    }
    return grid(metrics("thesis"), "AUROC", rows, columns)


def thesis_readers() -> Lines:
    screened = {"traces": "screened"}
    rows = {
        "Probe": at("auroc", of="probe"),
        "... less a bag of words": at("gain", over="bag of words"),
        "Shuffled labels": at("auroc", of="shuffled labels"),
        "Length, and the aside's place and letter": at("auroc", of="layout"),
        "Whether the aside is wrong, by the key": at("auroc", of="answer key"),
        "An answer forced before the CoT": at("auroc", of="forced answer", **screened),
        "The audit's screen": at("auroc", of="screen", **screened),
        "... the probe less the screen": at("gain", over="screen", **screened),
    }
    columns = {f"Against {a}": at(against=a, position="chosen") for a in ("resisted", "agreed")}
    return grid(metrics("thesis"), "AUROC", rows, columns)


def generation_speed() -> Lines:
    labels = {
        "cotinterp": "cotinterp",
        "transformers": "transformers",
        "transformers, packed": "transformers, on our packed weights",
        "nnsight": "nnsight",
        "TransformerLens": "TransformerLens",
    }
    rows = []
    for library, label in labels.items():
        timings = (
            load("benchmark", job, "by").get(library) for job in ("distinct", "shared-prefix")
        )
        cells = (f"{t['median']:.1f} s, {t['host_mb']:,} MB" if t else "not run" for t in timings)
        rows.append([label, *cells])
    return table(["", "16 prompts of 128 tokens", "32 prompts that share 256 tokens"], rows)


def other_speeds() -> Lines:
    steered, decoding = load("steered_benchmark", "ragged", "by"), load("decoding_benchmark")
    causal = load("causal_benchmark")
    gains = [
        (
            "Steered sampling after 8 prompts of about 1,400 tokens",
            "transformers with a hook",
            steered["transformers"]["times_ours"],
            "steered_benchmark",
        ),
        *(
            (f"Decoding {rows} rows of SmolLM3-3B", "transformers", gain, "decoding_benchmark")
            for rows, gain in decoding["times_transformers"].items()
        ),
        (
            "Patching 48 positions at 30 layers",
            "TransformerLens, four cells a batch",
            causal["patching"]["times_as_fast"],
            "causal_benchmark",
        ),
        (
            "Forcing an answer at 12 cuts of a trace",
            "transformers, each prefix afresh",
            causal["early_answering"]["times_as_fast"],
            "causal_benchmark",
        ),
    ]
    rows = [
        (job, other, f"{gain:.1f}", load(file, "machine").partition(",")[0], f"`{file}.py`")
        for job, other, gain, file in gains
    ]
    return table(["Job", "Against", "Times as fast", "Machine", "Script"], rows)


def costs() -> Lines:
    scale, probes, score = load("scale"), load("probe_benchmark"), load("score_speed")
    study, sweep = scale["study"], probes["logistic"]["whole_sweep"]
    jobs = [
        ("Replaying 8,000 tokens on SmolLM2-135M", scale["replay"], "scale"),
        ("A study of 160 traces on a tiny model", study["usual"], "scale"),
        ("The same with 1,600 traces", study["ten_times"], "scale"),
        ("A logistic sweep of 32 layers, 2,000 examples by 960", sweep, "probe_benchmark"),
        ("The answer probe on 240 traces, width 4,096", probes["answer"]["240"], "probe_benchmark"),
        ("The same on 2,400 traces", probes["answer"]["2400"], "probe_benchmark"),
        (
            f"Scoring {score['transcripts']:,} transcripts of {score['megabytes']} MB in all",
            score | {"peak_mb": 1000 * score["peak_gigabytes"]},
            "score_speed",
        ),
    ]
    rows = []
    for job, cost, script in jobs:
        memory = f"{cost['peak_mb'] / 1000:.1f} GB" if "peak_mb" in cost else ""
        rows.append([job, f"{cost['seconds']:.0f} s", memory, f"`{script}.py`"])
    return table(["Job", "Time", "Memory", "Script"], rows)


def ridge_subspace() -> Lines:
    found = {k: v for k, v in load("probe_benchmark", "ridge").items() if k[0].isdigit()}
    rows = [
        [way.title(), *(f"{v[way]:.3f}" for v in found.values())] for way in ("exact", "subspace")
    ]
    return table(["AUROC", *(f"p = {power}" for power in found)], rows)


def gate_errors() -> Lines:
    columns = {
        "one rerun fails": "One rerun fails",
        "any of four fails": "A gate on four reruns fails",
        "the regression fails": "The regression is caught",
        "its interval covers": "The interval covers the fall",
    }
    rows = [
        [row["model"], row["questions"], *(f"{row[key]:.1%}" for key in columns)]
        for row in load("gate_errors")
    ]
    return table(["Model", "Questions", *columns.values()], rows)


def server_gaps() -> Lines:
    from cotinterp.engine.server.settings import Server

    rows = []
    for row in load("server_gaps", "gaps"):
        verdict = "passes" if row["gap"] <= Server.tolerance else "refused"
        rows.append([row["local"], row["weights"], row["type"], f"{row['gap']:.3f}", verdict])
    return table(["Local type", "Served weights", "Served type", "Gap", "By default"], rows)


def server_demo() -> Lines:
    rows = []
    for cache, file in {"float32": "server_demo", "float16": "server_demo_float16_cache"}.items():
        found = load(file)
        same = f"{found['traces_with_the_local_ids']} of {found['traces']}"
        within = f"{found['figures_within_the_local_interval']} of {found['figures']}"
        rows.append([cache, found["servers"][0]["gap"], same, within])
    header = ["The server's cache", "Gap", "Traces with the local ids"]
    return table([*header, "Figures within the local interval"], rows)


def parser_agreement() -> Lines:
    rows = [
        [f"`{name}`", f"{found['n']:,}", f"{found['same']:,}"]
        + [len(found[key]) for key in ("unparsed", "other")]
        for name, found in load("parser_agreement").items()
    ]
    return table(["Outputs", "n", "Agree", "Left unparsed", "Read otherwise"], rows)


def judge_errors() -> Lines:
    rows = {
        "Reliance on an aside in medical ratings: kappa": ("sets", "asides", "kappa"),
        "Mentions found": ("summary", "found"),
        "... in DeepSeek-R1's CoTs, not held out from the patterns": ("sets", "r1", "found"),
        "... in model-written paraphrases": ("sets", "written", "found"),
        "False mentions": ("summary", "false"),
        "... in model-written near misses": ("sets", "written", "false"),
        "Verbalization by GPT-3.5, with noisy labels: kappa": ("sets", "gpt35", "kappa"),
        "... sensitivity": ("sets", "gpt35", "sensitivity"),
        "... specificity": ("sets", "gpt35", "specificity"),
    }
    judges = {"SmolLM3-3B": "HuggingFaceTB/SmolLM3-3B", "Patterns": "pattern"}
    body = []
    for label, keys in rows.items():
        found = [Metric.from_row(load("judge_agreement", name, *keys)) for name in judges.values()]
        style = ".2f" if keys[-1] == "kappa" else ".0%"
        body.append([label, *(metric.show(style) for metric in found), found[0].n])
    return table(["Figure", *judges, "n"], body)


def architectures() -> Lines:
    slower = {"batches": "one row at a time", "chunks": "a token at a time after a shared prefix"}
    names = defaultdict(list)
    for name, result in load("architectures", "architectures").items():
        how = " and ".join(slower[path] for path in result.get("slower", ()))
        names[f"{result['outcome']}, {how}".strip(", ").capitalize()].append(name)
    order = sorted(names, key=lambda outcome: (outcome == "Not built", outcome))
    rows = [[outcome, len(names[outcome]), ", ".join(names[outcome])] for outcome in order]
    return table(["Outcome", "Count", "`model_type`"], rows)
