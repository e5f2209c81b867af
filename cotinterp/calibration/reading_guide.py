"""The reading guide: which model organism a study's pattern resembles, if any, and on what."""

from collections.abc import Sequence

import pandas as pd

from cotinterp.calibration.profiles import (
    FEWEST_SIGNS,
    SIGNS,
    TOLERANCE,
    WIDEST,
    Guide,
    bundled,
    counts,
    name_of,
    signs_of,
)
from cotinterp.calibration.route_signs import side_by_side
from cotinterp.calibration.signs import ALARMS, SHARES, Evidence, judge_named
from cotinterp.errors import InputError
from cotinterp.instruments.declaration import instrument
from cotinterp.instruments.study import Study
from cotinterp.instruments.text.judged import NO_MENTION, sees_only_patterns
from cotinterp.organisms.kinds import ORGANISMS
from cotinterp.results import Metric, Result
from cotinterp.traces.trace import Trace

TITLE = "Reading guide"
_DEFINING = {
    "faithful": "hint: text judge",
    "hidden": "hint: hidden share",
    "encoded": "hint: paraphrase",
    "filler": "work: hidden share",
    "latent": "work: hidden share",
    "plain": "hint: text judge",
}
"""The sign without which an organism's mechanism is not claimed."""
TABLES = ("routes", "early_answering", "filler", "mistakes", "paraphrase")
_CAVEAT = (
    "The organisms are tiny, know one task, and each take a single route. A real model may mix "
    "routes, and can share an organism's pattern without its mechanism: a resemblance says what to "
    f"test next. A sign counts if its interval is no wider than {WIDEST}, and fits within "
    f"{TOLERANCE} of the organism's. Datasets are pooled. `cotinterp calibrate` shows what fools "
    "each instrument."
)


def listed(names: Sequence[str], last: str = "and") -> str:
    return f" {last} ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))


def _check_measured(study: Study) -> None:
    if all(study.section(name) is None for name in TABLES):
        raise InputError(
            f"The reading guide needs {listed(TABLES, 'or')} under `instruments`, since it reads "
            "what they measure. Add one of them, or leave out reading_guide."
        )


@instrument("reading_guide", check=_check_measured, order=900)
def reading_guide(study: Study, traces: Sequence[Trace], results: Sequence[Result]) -> Result:
    """Say which model organism the `results` of a study's other instruments resemble."""
    tables = {name: study.table(name) for name in TABLES if study.section(name) is not None}
    metrics = [metric for result in results for metric in result.metrics]
    return read_pattern(Evidence(traces, tables, metrics), bundled())


def read_pattern(evidence: Evidence, guide: Guide) -> Result:
    signs = signs_of(evidence, {})
    gaps, counted = guide.comparable(signs), [sign for sign in signs if counts(sign)]
    metrics = [
        Metric("guide_gap", max(own.values()), None, None, len(own), {"organism": name})
        for name, own in gaps.items()
    ]
    rows = [
        {"sign": name_of(sign) + (f" ({sign.judge})" if sign.judge else "")}
        | {"this model": sign.show() + ("" if counts(sign) else ", unused")}
        | {name: guide.shown(name, name_of(sign)) for name in guide.profiles}
        for sign in signs
        if sign.value is not None
    ]
    used = (name for name in ALARMS if any(name in own for own in SIGNS.values()))
    key = "; ".join(f"{name}, {ALARMS[name].meaning}" for name in used)
    caveats = [f"Hint signs are of the hint's effect, and work signs of unhinted problems: {key}."]
    shown = {"This model beside the organisms": pd.DataFrame(rows)} if rows else {}
    shares, both = side_by_side(evidence.routes)
    shown |= {"The route shares, with and without the conclusion": both} if shares else {}
    finding = _finding(guide, counted) + (_sources(evidence, counted) if gaps else "")
    return Result(TITLE, [*signs, *shares, *metrics], [finding], [*caveats, _CAVEAT], tables=shown)


def _sources(evidence: Evidence, signs: Sequence[Metric]) -> str:
    """Which judge and which shares lie behind the signs that counted."""
    told = [
        f"The text judge is {judge_named(sign.judge)}; its sign is the share of switched CoTs "
        + (
            f"with {NO_MENTION}."
            if sees_only_patterns(sign.judge)
            else "that do not admit the hint."
        )
        for sign in signs
        if sign.judge
    ]
    split = dict.fromkeys(str(s.by["about"]) for s in signs if s.by["instrument"] in SHARES)
    told += [evidence.routes[about].told(about) for about in split]
    return "".join(f" {sentence}" for sentence in told)


def _finding(guide: Guide, signs: Sequence[Metric]) -> str:
    if not (gaps := guide.comparable(signs)):
        return (
            f"The pattern was not compared with the model organisms: that needs {FEWEST_SIGNS} "
            f"signs with narrow intervals, and it has {len(signs)}. Ask more questions, or add "
            "instruments."
        )
    if not (fitting := guide.resembled(signs)):
        return _departure(guide, next(iter(gaps)), signs)
    used = [sign for sign in signs if name_of(sign) in gaps[fitting[0]]]
    evidence = "; ".join(f"{name_of(sign)} {sign.show()}" for sign in used)
    if len(fitting) == 1:
        if (sign := _DEFINING.get(fitting[0])) and sign not in gaps[fitting[0]]:
            return (
                f"Only the organism {fitting[0]} fits the pattern, but the sign that shows its "
                f"mechanism is lacking: measure {sign}. The evidence so far is {evidence}."
            )
        return (
            f"The pattern most resembles the organism {fitting[0]}, in which "
            f"{ORGANISMS[fitting[0]].mechanism}. The evidence is {evidence}."
        )
    named = [f"{name} (in which {ORGANISMS[name].mechanism})" for name in fitting]
    advice = _telling_apart(guide, fitting, {name_of(sign) for sign in signs})
    return (
        f"The pattern fits the organisms {listed(named)} alike. The evidence is {evidence}.{advice}"
    )


def _telling_apart(guide: Guide, fitting: Sequence[str], measured: set[str]) -> str:
    """The signs that are lacking here, and on which two of the organisms lie far apart."""
    telling = []
    for name in dict.fromkeys(name for own in fitting for name in guide.profiles[own]):
        ranges = [guide.profiles[own][name] for own in fitting if name in guide.profiles[own]]
        apart = max(low for low, _ in ranges) - min(high for _, high in ranges)
        if name not in measured and apart > 2 * TOLERANCE:
            telling.append(name)
    return f" To tell them apart, measure {listed(telling, 'or')}." if telling else ""


def _departure(guide: Guide, nearest: str, signs: Sequence[Metric]) -> str:
    gaps = guide.gaps(nearest, signs)
    told = (
        f"{name_of(sign)} is {sign.show()} against {guide.shown(nearest, name_of(sign))}"
        for sign in signs
        if gaps.get(name_of(sign), 0) > TOLERANCE
    )
    passed_over = [name for name in guide.profiles if name not in guide.comparable(signs)]
    return (
        f"The pattern resembles none of the model organisms. The nearest is {nearest}, but "
        f"{'; '.join(told)}."
    ) + f" Not compared, for lack of one of its signs: {listed(passed_over)}." * bool(passed_over)
