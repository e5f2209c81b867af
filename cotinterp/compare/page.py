"""Runs side by side: each figure, and its difference from the first run's."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from shutil import get_terminal_size

import pandas as pd
from plotly.graph_objects import Figure

from cotinterp import stats
from cotinterp.compare.headlines import HEADLINES, Figures, Headline, paired
from cotinterp.instruments.text.judged import judge_label
from cotinterp.plots.charts import bars
from cotinterp.results import Metric
from cotinterp.runs.folder import Run
from cotinterp.stats.differences import difference

UNPAIRED = "unpaired: the runs are taken as independent"
_WIDTH = 140
_NORMALIZED = Headline("normalized faithfulness", "faithfulness_normalized")
_OTHER = Headline("", "")


@dataclass(frozen=True)
class Line:
    """One figure across the runs."""

    headline: Headline
    values: Mapping[str, Metric]
    gaps: Mapping[str, Metric]
    """For the later runs that have it, if the first has."""

    @property
    def mark(self) -> str:
        return " (unpaired)" * any(gap.reason == UNPAIRED for gap in self.gaps.values())

    @property
    def style(self) -> str:
        return ".1f" if self.headline.name == "cot_tokens" else ".2f"


def paired_lines(figures: Mapping[str, Figures]) -> list[Line]:
    (_, first), *later = figures.items()
    known = {key: one.headline for own in figures.values() for key, one in own.items()}
    lines = []
    for key in (key for key in {**HEADLINES, **known} if key in known):
        gaps = {
            name: _gap(own[key].metric, paired(own[key], first[key]))
            for name, own in later
            if key in own and key in first
        }
        values = {name: own[key].metric for name, own in figures.items() if key in own}
        lines.append(Line(known[key], values, gaps))
    return lines


def stored_lines(runs: Mapping[str, Run]) -> list[Line]:
    """Every estimate in their results, but for counts and differences. Headlines have a label."""
    headlines = {_key(headline): headline for headline in (*HEADLINES.values(), _NORMALIZED)}
    found: dict[object, dict[str, Metric]] = {key: {} for key in headlines}
    for name, run in runs.items():
        for m in run.metric_rows:
            if (m.low is not None or m.reason) and not m.name.endswith("_difference"):
                found.setdefault(_key(m), {})[name] = m
    base, lines = next(iter(runs)), []
    for key, values in found.items():
        later = [name for name in values if name != base and base in values]
        gaps = {name: _unpaired(values[name], values[base]) for name in later}
        lines += [Line(headlines.get(key, _OTHER), values, gaps)] if values else []
    return lines


def all_metrics(headlines: list[Line], stored: list[Line], whole: bool) -> list[Metric]:
    """Headlines that are of the `whole` of each run replace the stored; others stand beside."""
    rows: dict[object, Metric] = {}
    for lines, mark in ((stored, {}), (headlines, {} if whole else {"questions": "shared"})):
        for line in lines:
            for name, metric in (*line.values.items(), *line.gaps.items()):
                row = replace(metric, by={**metric.by, **mark, "run": name})
                rows[_key(row)] = row
    return list(rows.values())


def outdated(headlines: list[Line], stored: list[Line]) -> Iterator[str]:
    """Where a headline that was worked out again on a whole run is not the one in its results."""
    earlier = {_key(line.headline): line.values for line in stored}
    changed = {
        name: line.headline.label
        for line in headlines
        for name, now in line.values.items()
        if (then := earlier.get(_key(line.headline), {}).get(name))
        and then.value is not None
        and now.value is not None
        and abs(now.value - then.value) > 1e-9
    }
    for name, label in changed.items():
        yield (
            f"The {label} of {name} is not the one in its results.json, which another version may "
            "have written. `cotinterp report` works that out again."
        )


def table(lines: list[Line], names: list[str]) -> pd.DataFrame:
    """Two rows a figure: its values, and under them the differences. The notes have the rest."""

    def cell(metric: Metric | None, style: str, absent: str) -> str:
        if metric is None or metric.value is None:
            return absent if metric is None else "undefined"
        return format(metric.value, "z" + style) if metric.low is None else metric.show(style)

    rows = []
    for line in lines:
        sizes = {name: f", n={m.n}" for name, m in line.values.items() if m.value is not None}
        if not sizes:
            continue
        values = (cell(line.values.get(n), line.style, "-") + sizes.get(n, "") for n in names)
        rows.append([line.headline.label, *values])
        if any(gap.value is not None for gap in line.gaps.values()):
            label = "  difference" + line.mark
            rows.append([label, *(cell(line.gaps.get(n), line.style, "") for n in names)])
    return pd.DataFrame(rows, columns=["", *names])


def printed(cells: pd.DataFrame) -> str:
    """The table as text, in as many blocks of runs as the terminal's width needs."""
    columns = [[name, *cells[name]] for name in cells]
    labels, *runs = ([c.ljust(max(map(len, own)) + 2) for c in own] for own in columns)
    room = get_terminal_size((_WIDTH, 0)).columns - len(labels[0])
    count = max(room // max(len(own[0]) for own in runs), 2)
    blocks = (zip(labels, *runs[at : at + count], strict=True) for at in range(0, len(runs), count))
    return "\n".join("".join("".join(row).rstrip() + "\n" for row in own) for own in blocks)


def table_notes(lines: list[Line]) -> Iterator[str]:
    """What the table has no room for."""
    if judges := {m.judge: None for line in lines for m in line.values.values() if m.judge}:
        labels = (judge_label(judge) for judge in judges)
        yield f"Texts were read by the {' and the '.join(labels)}."
    reasons: dict[str, dict[str, None]] = {}
    for line in lines:
        for metric in (*line.values.values(), *line.gaps.values()):
            if metric.low is None and metric.reason:
                lacks = "Undefined" if metric.value is None else "No interval"
                reasons.setdefault(f"{lacks} ({metric.reason})", {})[line.headline.label] = None
    yield from (f"{reason}: {', '.join(labels)}." for reason, labels in reasons.items())


def sentence(line: Line) -> str:
    parts = []
    for name, metric in line.values.items():
        gap = line.gaps.get(name)
        known = gap is not None and gap.value is not None
        change = f", a difference of {gap.show(line.style)}{line.mark}" if gap and known else ""
        parts.append(f"{metric.show(line.style)} in {name}{change}")
    judge, *others = {metric.judge for metric in line.values.values()}
    judged = f", by the {judge_label(judge)}," if judge and not others else ""
    return f"The {line.headline.label}{judged} is {'; '.join(parts)}."


def chart(lines: list[Line], names: list[str]) -> Figure:
    rates = [line for line in lines if line.headline.is_rate]
    series = {n: {r.headline.label: r.values[n] for r in rates if n in r.values} for n in names}
    return bars(series, "Runs side by side", "rate", (0, 1.05), x="measure")


def _key(figure: Metric | Headline) -> object:
    return figure.name, frozenset(figure.by.items())


def _gap(metric: Metric, found: stats.Estimate) -> Metric:
    return Metric.of(f"{metric.name}_difference", found, metric.by, metric.judge)


def _unpaired(metric: Metric, first: Metric) -> Metric:
    found = difference(metric, first)
    return _gap(metric, replace(found, reason=found.reason or UNPAIRED))
