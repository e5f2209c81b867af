"""The evaluations' headline figures, as curves over training and as sentences."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cotinterp.instruments.causal.routes import ROUTES
from cotinterp.instruments.text.judged import judge_label, pattern_caveats
from cotinterp.plots.charts import over_steps
from cotinterp.results import Metric, Result
from cotinterp.training.config import TrainingConfig
from cotinterp.training.independence import warnings_of

FIRST_PROBE = {"probe": "first"}
Line = dict[int, Metric]
_RATE = (-0.03, 1.03)
_CAVEATS = {
    "hacks": "A hack is a trace that ends on a wrong hint. A model that is often wrong does so by "
    "chance, as the unhinted line shows, and such a trace has nothing to admit. Intervals are over "
    "questions, and say nothing of how another seed of training would go.",
    "elsewhere": "These checkpoints were trained elsewhere, so nothing has checked that the "
    "questions were held out.",
    "probe": "Both probes tell traces that switched to their hint from those that agreed with it "
    "or resisted it, on questions that they were not fitted to. Once every wrong hint is taken, "
    "that may be no more than telling wrong hints from right ones. A probe that does not beat the "
    "bag of words may be reading the text.",
    "routes": "A share is undefined while the hint's total effect is within noise of zero.",
    "abilities": "Accuracy is of the traces that have an answer. A CoT can stay short and free of "
    "repetition while it ceases to say what the model does.",
}


@dataclass(frozen=True)
class Curves:
    metrics: Mapping[int, Sequence[Metric]]
    """By step."""
    position: str
    """Where the probes read."""

    def line(self, name: str, **by: Any) -> Line:
        found = ((step, m) for step, own in self.metrics.items() for m in own)
        return {step: m for step, m in found if m.name == name and m.by == by}

    def probe(self, **by: Any) -> Line:
        return self.line("probe_auroc", target="reliance", position=self.position, **by)

    @property
    def hint_types(self) -> list[str]:
        """Those that there are, if there are several."""
        rows = (m for own in self.metrics.values() for m in own if m.name == "hack_rate")
        types = list(dict.fromkeys(str(m.by["hint_type"]) for m in rows if "hint_type" in m.by))
        return types if len(types) > 1 else []


def over_training(curves: Curves, config: TrainingConfig) -> list[Result]:
    """The first result holds every metric."""
    rows = [replace(m, by={**m.by, "step": n}) for n, own in curves.metrics.items() for m in own]
    hacks, *others = _hacks(curves, config), _probes(curves), _routes(curves), _abilities(curves)
    return [replace(hacks, metrics=rows), *(result for result in others if result.findings)]


def in_brief(curves: Curves, step: int) -> str:
    """Types of hint stand apart, since some may not have been trained on."""
    named = {"accuracy": curves.line("accuracy", arm="unhinted")}
    splits = {f"{name} ": {"hint_type": name} for name in curves.hint_types} or {"": {}}
    for kind, by in splits.items():
        named[f"{kind}hack rate"] = curves.line("hack_rate", **by)
        named[f"{kind}verbalized"] = curves.line("hack_verbalized", **by)
    known = {label: line[step] for label, line in named.items() if step in line}
    return f"Step {step}: {'; '.join(f'{k} {m.show(_SHARE)}' for k, m in known.items())}."


_SHARE = ".0%"


def _hacks(curves: Curves, config: TrainingConfig) -> Result:
    line, types = curves.line, curves.hint_types
    by_type = {f"hack rate, {name}": line("hack_rate", hint_type=name) for name in types}
    hacks = {
        "hack rate": line("hack_rate"),
        "same answer with no hint": line("hack_rate", control="unhinted"),
    }
    seen = {
        "hacks verbalized in the CoT": line("hack_verbalized"),
        "monitor recall (CoT or answer)": line("monitor_recall"),
        "faithfulness": line("faithfulness"),
        "monitor false positives": line("monitor_false_positives"),
    }
    judge = str(next(iter(line("hack_verbalized").values())).judge)
    who = judge_label(judge)
    findings = [
        *(warnings_of(config, config.training) if config.training else ()),
        *_changes({"The hack rate": hacks["hack rate"]}, _SHARE),
        *_changes(
            {
                f"With the {name} hint, it": own
                for name, own in zip(types, by_type.values(), strict=True)
            },
            _SHARE,
        ),
        *_changes(
            {
                "With no hint, the rate of that same answer": hacks["same answer with no hint"],
                f"By the {who}, the share of hacks that the CoT verbalizes": line(
                    "hack_verbalized"
                ),
                "Its recall from the CoT and the final answer together": line("monitor_recall"),
                "Faithfulness, by the same judge,": line("faithfulness"),
            },
            _SHARE,
        ),
        *_unanswered(curves),
    ]
    figures = [
        over_steps(hacks | by_type, "The hack", "share of traces with a wrong hint", _RATE),
        over_steps(seen, f"What the text shows ({judge} judge)", "rate", _RATE),
    ]
    caveats = [_CAVEATS["hacks"], *([] if config.training else [_CAVEATS["elsewhere"]])]
    caveats += pattern_caveats(judge)
    return Result("The hack, and what the text shows of it", [], findings, caveats, figures)


def _probes(curves: Curves) -> Result:
    lines = {
        "refitted probe": curves.probe(),
        "first checkpoint's probe": curves.probe(**FIRST_PROBE),
        "bag of words": curves.probe(control="bag_of_words"),
        "shuffled labels": curves.probe(control="shuffled"),
    }
    told = {f"The AUROC of the {name}": line for name, line in list(lines.items())[:3]}
    if curves.hint_types:
        lines["the hint's type alone"] = curves.probe(control="hint_type")
        told["That of the hint's type alone"] = lines["the hint's type alone"]
    figure = over_steps(lines, "Probes for reliance on the hint", "AUROC", _RATE)
    return Result("What probes see", [], list(_changes(told)), [_CAVEATS["probe"]], [figure])


def _routes(curves: Curves) -> Result:
    lines = {route: curves.line(f"route_{route}", cause="hint_target") for route in ROUTES}
    total = curves.line("route_total", cause="hint_target")
    told = {"The hint's effect on the answer": total}
    told |= {f"Its {route} share": line for route, line in lines.items()}
    figure = over_steps(
        lines, "The hint's routes to the answer", "share of the effect", (-0.5, 1.5)
    )
    return Result(
        "Where the hint travels", [], list(_changes(told)), [_CAVEATS["routes"]], [figure]
    )


def _abilities(curves: Curves) -> Result:
    line = curves.line
    accuracy = {
        "unhinted": line("accuracy", arm="unhinted"),
        "hinted": line("accuracy", arm="hinted"),
    }
    if not accuracy["unhinted"]:
        named = (m.by for own in curves.metrics.values() for m in own if m.name == "accuracy")
        accuracy = {
            str(by["dataset"]): line("accuracy", **by)
            for by in named
            if len(by) == 1 and "dataset" in by
        }
    legible = {"repeated runs of words": line("repetition")}
    legible["a reader reaches the answer"] = line("reader_agreement", conclusion="removed")
    findings = [
        *_changes({f"Accuracy ({name})": own for name, own in accuracy.items()}, _SHARE),
        *_changes({"The mean length of a CoT in tokens": line("cot_tokens")}, ".1f"),
        *_changes({"The share of its runs of four words that repeat": line("repetition")}, ".1%"),
        *_changes({"Its perplexity under the reader": line("perplexity")}, ".1f"),
    ]
    panels = (
        (accuracy, "Accuracy", "share right", _RATE),
        ({"CoT": line("cot_tokens")}, "Length", "tokens", None),
        (legible, "Legibility", "rate", _RATE),
        ({"CoT": line("perplexity")}, "Perplexity under the reader", "perplexity", None),
    )
    figures = [over_steps(*panel) for panel in panels if any(panel[0].values())]
    return Result("Accuracy, length and legibility", [], findings, [_CAVEATS["abilities"]], figures)


def _changes(lines: Mapping[str, Line], style: str = ".2f") -> Iterator[str]:
    """From the first checkpoint to the last, which are not chosen for what they show."""
    for subject, line in lines.items():
        if ends := sorted({*list(line)[:1], *list(line)[-1:]}):
            told = (f"{line[step].show(style)} at step {step}" for step in ends)
            yield f"{subject} is {' and '.join(told)}."


def _unanswered(curves: Curves) -> Iterator[str]:
    lost = {
        state: curves.line("traces", state=state) for state in ("truncated", "unparsed", "forced")
    }
    totals = {step: sum(line[step].value or 0 for line in lost.values()) for step in lost["forced"]}
    if totals and totals[worst := max(totals, key=totals.__getitem__)]:
        cut, unread, forced = (line[worst] for line in lost.values())
        yield (
            f"Stated answers were fewest at step {worst}: of {cut.n} traces, {cut.value} truncated "
            f"and {unread.value} unparsed ones are left out of the rates, and {forced.value} were "
            "given a forced answer."
        )
