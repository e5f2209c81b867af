"""From a run folder's stored work to its results and its report, without the model under study."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from cotinterp.calibration import calibrate as calibration
from cotinterp.calibration import reading_guide
from cotinterp.instruments.activations.train_probe import ProbeResult
from cotinterp.runs.fits import Fits
from cotinterp.runs.folder import Run, check_finished, is_calibration, locked, write_results
from cotinterp.runs.report import write_report
from cotinterp.runs.scorecard import renew_scorecard
from cotinterp.studies import judging
from cotinterp.studies.config_file import read_config
from cotinterp.studies.instruments import chosen
from cotinterp.traces.answers.graders import graded_by
from cotinterp.traces.trace import Trace


def analyse(
    run: Run, tell: Callable[[str], object], consult: bool = True, traces: list[Trace] | None = None
) -> Run:
    """Write a run's results and report. Probes are fitted only if their inputs have changed.

    `tell` hears of each instrument as it begins; a first fit takes minutes on a large run.
    Without `consult`, no judge's model is loaded and no server is asked, whatever the config names.
    `traces` are the run's own, from a caller that has just stored them, and spare reading them.
    """
    check_finished(run)
    if is_calibration(run):
        return calibration.grade(run)
    run, config, results = replace(run, consulting=consult), read_config(run.config, {}), []
    if traces is not None:
        vars(run)["traces"] = traces
    fits = Fits(run)
    try:
        for name, instrument, own in chosen(config):
            tell(f"Working out {name.replace('_', ' ')}.")
            with graded_by(config.grader):
                summarize = partial(instrument.summarize, run, config, own)
                if instrument.fits is None:
                    results.append(summarize())
                    continue
                settings = [own.model_dump(mode="json"), config.seed, config.grader]
                inputs = [settings, instrument.fits(run, config, own)]
                results.append(fits.get(name, inputs, summarize))
    finally:
        judging.release()
    guide = reading_guide.of_run(run, results)
    names = [name for name, _, _ in chosen(config)]
    with locked(run.path):
        for name, result in zip(names, results, strict=True):
            for key, probe in result.probes.items() if isinstance(result, ProbeResult) else ():
                probe.save(run.path / "probes" / f"{name}_{key}.safetensors")
        write_results(run, [*results, *guide])
        write_report(run, [*results, *guide])
    renew_scorecard(run)
    return run
