"""report.html: one page that needs no network, and knows nothing of any one instrument."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs

from cotinterp.plots.tokens import passages
from cotinterp.results import Result
from cotinterp.runs.folder import Run
from cotinterp.store.atomic import write_text
from cotinterp.traces.trace import Trace, case_of

_RUN_AGAIN = "cotinterp run THIS_FOLDER/config.yaml --out NEW_FOLDER"
_SETS_SHOWN = 20
_QUESTIONS_SHOWN = 3
_TRACES_OF_A_QUESTION = 7


def write_report(
    run: Run, results: Sequence[Result], folder: Path | None = None, command: str = _RUN_AGAIN
) -> None:
    """Into the run's own folder, or another."""
    pages = Environment(
        loader=PackageLoader("cotinterp.runs", ""), autoescape=True, undefined=StrictUndefined
    )
    page = pages.get_template("report.html.jinja").render(
        manifest=run.manifest,
        config=(run.path / "config.yaml").read_text(encoding="utf-8"),
        command=command,
        results=results,
        figures=[[json.loads(figure.to_json()) for figure in r.figures] for r in results],
        examples=_examples(run.traces),
        passages=passages,
        plotly=get_plotlyjs(),
    )
    write_text((folder or run.path) / run.report.name, page)


def _examples(traces: Sequence[Trace]) -> list[list[Trace]]:
    """The first questions of each dataset, so that none is picked for its outcome."""
    datasets: dict[str, dict[str, list[Trace]]] = defaultdict(lambda: defaultdict(list))
    for trace in traces:
        if trace.sample == 0:
            datasets[case_of(trace).dataset][case_of(trace).question_id].append(trace)
    return [
        variants[:_TRACES_OF_A_QUESTION]
        for questions in list(datasets.values())[:_SETS_SHOWN]
        for variants in list(questions.values())[:_QUESTIONS_SHOWN]
    ]
