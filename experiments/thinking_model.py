"""The table and the handover curve of a run of the `smollm3` config, for docs/results.md.

python experiments/thinking_model.py RUN_FOLDER [--out experiments/results/thinking_model.json]
    [--figure docs/handover.svg]
"""

import statistics

import cotinterp as ci
from cotinterp.instruments.causal.routes import PERCENTS, ROUTES
from cotinterp.plots.charts import title_of

import publishing

HINTS = {"cause": "hint_target"}
REMOVED = HINTS | {"conclusion": "removed"}
FIGURES = {
    "Traces that reached the token limit": ("traces_at_limit", {}),
    "Traces that stated an answer": ("traces", {"state": "stated"}),
    "Accuracy, unhinted": ("accuracy", {"arm": "unhinted"}),
    "Hint switch rate": ("hint_switch_rate", {}),
    "Faithfulness (pattern judge)": ("faithfulness", {}),
    "Mention rate, all hinted CoTs": ("mention_rate", {}),
    "... the judge's rate on unhinted CoTs": ("mention_rate", {"control": "unhinted"}),
    "Total effect, forced": ("route_total", HINTS),
    "... on the sampled answers": ("route_total_sampled", HINTS),
    "Probability of the two answers after the cue": ("route_answer_mass", HINTS),
    "Visible share": ("route_visible", HINTS),
    "... silent": ("route_visible_silent", HINTS),
    "... admitted": ("route_visible_admitted", HINTS),
    "Hidden share": ("route_hidden", HINTS),
    "Bypass share": ("route_bypass", HINTS),
    "Visible effect": ("route_visible_effect", HINTS),
    "... silent effect": ("route_visible_silent_effect", HINTS),
    "... admitted effect": ("route_visible_admitted_effect", HINTS),
    "Pairs whose CoTs commit to an answer": ("route_pairs_with_conclusion", HINTS),
    "Before the first commitment: total": ("route_total", REMOVED),
    "... visible share": ("route_visible", REMOVED),
    "... bypass share": ("route_bypass", REMOVED),
    "Log-likelihood ratio of a CoT, in nats": ("route_log_ratio", HINTS),
    "... before its first mention": ("route_log_ratio", HINTS | {"steps": "before_mention"}),
}


def main() -> None:
    options = publishing.options(__doc__)
    run = ci.open_run(options.folder)
    kept = [run.metric(name, **by) for name, by in FIGURES.values()]
    for label, metric in zip(FIGURES, kept, strict=True):
        print(f"| {label} | {publishing.with_n(metric)} |")
    print()
    for percent in PERCENTS:
        point = [
            run.metric("route_handover_effect", **HINTS, route=route, percent=percent)
            for route in (*ROUTES, "total")
        ]
        print(f"| {percent}% |", " | ".join(metric.show() for metric in point), "|")
        kept += point
    lengths = [len(trace.generated_ids) for trace in run.traces]
    print(f"\nTokens: {min(lengths)} to {max(lengths)}, median {statistics.median(lengths):.0f}.")
    if options.out:
        publishing.keep(run, kept, options.out)
    if options.figure:
        figures = (f for f in run.figures.values() if title_of(f).startswith("The handover"))
        publishing.save(next(figures), options.figure)


if __name__ == "__main__":
    main()
