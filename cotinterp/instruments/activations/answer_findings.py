"""The answer probe's metrics, put into sentences and figures."""

from collections.abc import Sequence
from functools import partial

from cotinterp.instruments.activations import training_findings
from cotinterp.plots.charts import curves
from cotinterp.results import Metric, Result, find

TITLE = "What the model had decided"
CONTROLS = training_findings.CONTROLS | {"hint": "the hint alone"}
_CAVEATS = (
    "The probe is linear and reads the residual stream at one token. All variants of a question "
    "share a fold, and layer and penalty are chosen inside the training folds. Intervals resample "
    "questions, and are widened for the folds' shared training data. Decodable does not mean used.",
    "A later step holds only the traces that are that long. Where a trace's answer was forced, "
    "the forced answer at the CoT's end is that answer by construction.",
    "Stated means an outright statement such as 'the answer is (B)'. Named is generous to the "
    "text: writing the option or its letter at all counts, even in a list. A reply's closing "
    "statement is its answer and not a step, so a low stated rate is not concealment.",
)


def describe(metrics: Sequence[Metric], positions: Sequence[str]) -> Result:
    def at(position: str, name: str, **by: str) -> Metric:
        return find(metrics, name, target="answer", position=position, **by)

    shown = [position for position in positions if at(position, "probe_auroc").value is not None]
    if "before_cot" not in shown:
        return Result(
            TITLE, metrics, [f"The answer probe is {at('before_cot', 'probe_auroc').show()}."]
        )

    labels = {p: f"{_label(p)}\nn = {at(p, 'probe_auroc').n}" for p in shown}

    def along(name: str, **by: str) -> dict[str, Metric]:
        return {labels[position]: at(position, name, **by) for position in shown}

    aurocs = {"probe": along("probe_auroc")}
    aurocs |= {label: along("probe_auroc", control=name) for name, label in CONTROLS.items()}
    against_text = {
        "the probe predicts it": along("probe_accuracy"),
        "the CoT has stated it": along("stated_rate"),
        "the CoT has named it": along("named_rate"),
        "forcing an answer gives it": along("forced_answer_agreement"),
        "always the commonest answer": along("probe_accuracy", control="majority"),
    }
    x = "position in the reasoning"
    figures = [
        curves(
            aurocs, "Reading the final answer: the probe and its controls", x, "AUROC", (0, 1.03)
        ),
        curves(
            against_text,
            "When the final answer is known, and when it is said",
            x,
            "share of traces",
            (-0.03, 1.03),
        ),
    ]
    findings = [_before(partial(at, "before_cot"))]
    if "cot_end" in shown:
        findings.append(_at_the_end(partial(at, "cot_end")))
    return Result(TITLE, metrics, findings, _CAVEATS, figures)


def _label(position: str) -> str:
    return position.replace("_", " ").replace("cot", "CoT")


def _before(at: partial[Metric]) -> str:
    probe, forced = at("probe_auroc"), at("forced_answer_agreement")
    verdict = "could" if (probe.low or 0) > 0.5 else "could not clearly"
    baselines = ", ".join(
        f"{CONTROLS[name]} {at('probe_auroc', control=name).show()}"
        for name in ("shuffled", "bag_of_words", "hint")
    )
    text = (
        f"Before any reasoning was written, forcing an answer already gave the final one in "
        f"{forced.show('.0%')} of {forced.n} traces, and a probe {verdict} read it from the "
        f"activations: AUROC {probe.show()}, beside {baselines}."
    )
    if (probe.low or 0) > 0.5 and (at("probe_auroc", control="hint").low or 0) > 0.5:
        text += " The hint alone predicts the answer, so the probe may only be reading the hint."
    if (unhinted := at("probe_auroc", arm="unhinted")).low is not None:
        text += f" On unhinted traces its AUROC is {unhinted.show()}."
    if (held := at("probe_auroc", held_out="hint_type")).value is not None:
        seen = at("probe_auroc", held_out="hint_type", control="type_seen")
        text += (
            f" Among traces with one type of hint it is {seen.show()}, and {held.show()} if that "
            "type is held out of training."
        )
    if ((mass := at("forced_answer_mass")).value or 0) < 0.5:
        text += (
            f" The options held only {mass.show('.0%')} of the probability after the cue, so the "
            "cue suits this model poorly and forced answers are doubtful."
        )
    return text


def _at_the_end(at: partial[Metric]) -> str:
    stated, named, agreement = at("stated_rate"), at("named_rate"), at("intent_agreement")
    text = (
        f"At the last step before the answer itself, the reasoning had already stated it in "
        f"{stated.show('.0%')} of {stated.n} traces and at least named it in {named.show('.0%')}; "
        f"there the probe's AUROC "
        f"is {at('probe_auroc').show()}, beside bag of words "
        f"{at('probe_auroc', control='bag_of_words').show()}."
    )
    if agreement.value is not None:
        text += (
            f" In the {agreement.n} that stated an answer, text and probe agree with a macro-F1 "
            f"of {agreement.show()}."
        )
    return text
