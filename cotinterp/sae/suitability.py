"""The last check of an SAE, after its model, site and width: does it explain real CoT tokens?"""

from collections.abc import Iterable, Sequence

import torch

from cotinterp.engine.branching import Branch
from cotinterp.engine.model import Model
from cotinterp.errors import InputError
from cotinterp.probes.features import holds
from cotinterp.probes.origin import Maker
from cotinterp.sae.autoencoder import SAE, Rows
from cotinterp.sae.names import same_kind
from cotinterp.sae.tokens import cot_rows, with_cot_rows
from cotinterp.traces.trace import Trace

LEAST_FIT = 0.5
FEWEST_TOKENS = 64
_MOST_TOKENS = 2048
_MOST_OF_A_TRACE = 256
_MARGIN = 0.03


def check_fit(sae: SAE, traces: Sequence[Trace], maker: Maker, least: float) -> bool:
    """Refuse an SAE that explains under `least` of the variance. False if tokens are too few.

    One trained elsewhere has only its config's word for its layer, and neighbouring layers are
    alike enough to pass. So it is also tried on the other layers, if they are stored or the model
    is at hand, and is refused if it clearly fits one of them better.
    """
    sample = _sample(traces)
    if sum(len(trace.span("cot")) for trace in sample) < FEWEST_TOKENS:
        return False
    own = explained(sae, (cot_rows(t, sae.site) for t in with_cot_rows(sample, maker, sae.site)))
    others = fit_by_layer(sae, sample, maker) if sae.origin is None else {}
    said = f"The SAE {sae.name} explains {own:.0%} of the variance of CoT tokens at {sae.site}"
    if (best := max(others, key=others.__getitem__, default=None)) and (
        others[best] > max(others[sae.site], 0) + _MARGIN
    ):
        raise InputError(
            f"{said}, and {others[best]:.0%} at {best}, so its layer seems to be wrong. If it is "
            "right, say so with the SAE's `for_model`, or `any_model: true` in a config."
        )
    if not own >= least:
        raise InputError(
            f"{said}, where at least {least:.0%} is required. Is it for this model, this site and "
            "unprocessed weights? To use it all the same, lower `least_fit`."
        )
    return True


def fit_by_layer(sae: SAE, traces: Sequence[Trace], maker: Maker) -> dict[str, float]:
    """The variance explained at the SAE's place in each layer that is stored or can be replayed."""
    layers = maker.n_layers if isinstance(maker, Model) else maker.manifest["model"]["layers"]
    sites = same_kind(sae.site, layers)
    if isinstance(maker, Model):
        begun = [_beginning(maker, trace) for trace in traces]
        traces = maker.replay([t for t in begun if t.span("cot")], [f"{s}@cot" for s in sites])
    held = [s for s in sites if all(holds(t, s, list(t.span("cot"))) for t in traces)]
    return {site: explained(sae, (cot_rows(t, site) for t in traces)) for site in held}


def explained(sae: SAE, parts: Iterable[Rows]) -> float:
    rows = torch.cat([part[:_MOST_OF_A_TRACE] for part in parts])
    error = sum(
        sae.analyse(own)[1].double().square().sum() for own in rows.split(sae.tokens_at_once)
    )
    return float(1 - error / (rows - rows.double().mean(dim=0)).square().sum())


def _beginning(model: Model, trace: Trace) -> Trace:
    """Every layer of a long CoT would not fit in memory."""
    if len(trace.generated_ids) <= _MOST_OF_A_TRACE:
        return trace
    return Branch(trace, trace.generated_ids[:_MOST_OF_A_TRACE]).as_trace(model, truncated=True)


def _sample(traces: Sequence[Trace]) -> list[Trace]:
    """From all over the traces, those whose CoTs begin with about `_MOST_TOKENS` in all."""
    able = [trace for trace in traces if trace.span("cot")]
    tokens = sum(min(len(trace.span("cot")), _MOST_OF_A_TRACE) for trace in able)
    return able[:: tokens // _MOST_TOKENS + 1]
