"""From a run folder's stored work to its results and its report, with no model."""

from cotinterp.errors import InputError
from cotinterp.runs.folder import Run, write_results
from cotinterp.runs.report import write_report
from cotinterp.studies.config_file import read_config
from cotinterp.studies.instruments import chosen


def analyse(run: Run) -> Run:
    if not run.finished:
        raise InputError(f"{run!r} is not finished. Run the same command again to resume it.")
    config = read_config(run.path / "config.yaml", {})
    results = [instrument.summarize(run, config, own) for _, instrument, own in chosen(config)]
    write_results(run, results)
    write_report(run, results)
    return run
