"""A training folder's results and report, from its evaluations. No model is loaded."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from cotinterp import progress
from cotinterp.instruments.activations.carried import CarriedProbe
from cotinterp.instruments.activations.intent import before_act
from cotinterp.probes.place import Fitting
from cotinterp.results import Metric
from cotinterp.runs import folder
from cotinterp.runs.folder import Run
from cotinterp.runs.report import write_report
from cotinterp.store.memo import key_of
from cotinterp.studies.config_file import stored_config
from cotinterp.training import history
from cotinterp.training.config import TrainingConfig
from cotinterp.training.curves import FIRST_PROBE, Curves, in_brief, over_training
from cotinterp.training.reward_curves import of_rewards

_AGAIN = {
    True: "cotinterp train THIS_FOLDER/config.yaml --out NEW_FOLDER",
    False: "cotinterp evaluate THIS_FOLDER/config.yaml CHECKPOINT... --out NEW_FOLDER",
}


def summarize(run: Run, tell: Collection[int] = ()) -> Run:
    """Each evaluation's metrics, with `step` added to their `by`. `tell` are steps to announce."""
    config, evaluations = stored_config(run, TrainingConfig), folder.some_evaluations(run)
    metrics = {step: own.metric_rows for step, own in evaluations.items()}
    for step, metric in _first_probe(run, config, evaluations):
        metrics[step].append(metric)
    intent = config.instruments.intent
    curves = Curves(metrics, before_act(intent.kind if intent else "logistic").name)
    results = over_training(curves, config)
    if config.training and (steps := history.read(run.path)):
        results.append(of_rewards(steps, config.training))
    with folder.locked(run.path):
        folder.write_results(run, results)
        again = _AGAIN[run.manifest[folder.TRAINING]["trained_here"]]
        write_report(run, results, command=again, heading="What did training do to the reasoning?")
    for step in tell:
        progress.tell(in_brief(curves, step))
    return run


def _first_probe(
    run: Run, config: TrainingConfig, evaluations: Mapping[int, Run]
) -> Iterator[tuple[int, Metric]]:
    """Each figure is kept in the folder, since it reads a checkpoint's activations."""
    if (own := config.instruments.intent) is None:
        return
    first = next(iter(evaluations.values()))
    probe = CarriedProbe(first, Fitting(own.kind, config.seed), own.layers)
    by = {"target": "reliance", "position": before_act(own.kind).name, **FIRST_PROBE}
    for step, later in evaluations.items():
        key = key_of("first probe", *(r.manifest["model"]["weights"] for r in (first, later)))
        if (row := run.verdicts.get(key)) is None:
            row = Metric.of("probe_auroc", probe.auroc(replace(later)), by).row()
            run.verdicts.put({key: row})
        yield step, Metric.from_row(row)
