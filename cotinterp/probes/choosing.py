"""Which sites a probe sweeps, and getting their activations."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pandas as pd

from cotinterp.engine.forward.sites import KINDS
from cotinterp.engine.model import Model
from cotinterp.errors import InputError, unknown
from cotinterp.probes.controls import Forced
from cotinterp.probes.features import holds, stored_sites, with_activations
from cotinterp.probes.origin import Maker, Origin
from cotinterp.probes.place_metrics import layer_of
from cotinterp.probes.positions import (
    DENSE_STEPS,
    EMBEDDING,
    OWN_SPAN,
    Position,
    default_layers,
    layer_site,
    read_forced,
)
from cotinterp.probes.weights import ATTENTION
from cotinterp.results.tables import chosen_layers
from cotinterp.traces.trace import Trace


def held(trace: Trace, site: str, position: Position, span: Sequence[int] | None = None) -> bool:
    tokens = position.tokens(trace) if span is None else span
    return holds(trace, site, tokens, None if position.pool == ATTENTION else position.pool)


@dataclass(frozen=True)
class Sites:
    swept: list[str]
    layer_0: str | None
    """The embedding or, failing that, the first block's output."""

    @staticmethod
    def of(
        trace: Trace, maker: Maker, layers: Iterable[int] | None, kind: str | None = None
    ) -> "Sites":
        """By default every stored layer; with nothing stored, eight that are evenly spaced."""
        count, stored = Origin.of(maker).layers, stored_sites(trace)
        kinds = [site.partition("hook_")[2] for site in stored if site != EMBEDDING]
        usual = "resid_post" if "resid_post" in kinds or not kinds else kinds[0]
        kind = (kind or usual).removeprefix("hook_")
        if kind not in KINDS:
            raise unknown("site", kind, KINDS)
        if layers is None:
            layers = [layer_of(site) for site in stored if site.endswith(f"hook_{kind}")]
        layers = list(layers)
        if not len(layers) and not isinstance(maker, Model):
            raise InputError(
                f"The traces hold no {kind} activations. Make them with `cotinterp capture`, or "
                "with `capture` in a config, or pass the model as `model`."
            )
        swept = chosen_layers(layers if len(layers) else default_layers(count), count)
        firsts = [site for site in (EMBEDDING, layer_site(0)) if site in stored]
        layer_0 = EMBEDDING if isinstance(maker, Model) and not firsts else next(iter(firsts), None)
        return Sites([f"blocks.{layer}.hook_{kind}" for layer in swept], layer_0)

    def captured(
        self, traces: Sequence[Trace], maker: Maker, positions: Sequence[Position]
    ) -> list[Trace]:
        """One replay of the traces that lack any of it, if the model is at hand."""
        sites = list(dict.fromkeys(filter(None, [*self.swept, self.layer_0])))
        ends = [position.capture(traces) for position in positions]
        capture = [site + end for site in sites for end in ends]

        def enough(trace: Trace) -> bool:
            whole = range(len(trace.ids))
            spans = {p: whole if p.span == OWN_SPAN else p.tokens(trace) for p in positions}
            return all(held(trace, site, p, span) for site in sites for p, span in spans.items())

        return with_activations(traces, maker, capture, enough)


def forced_of(traces: Sequence[Trace], maker: Maker) -> Forced:
    """Read now, which replays the traces, or taken from what a run's answer probe stored."""
    if isinstance(maker, Model):
        return Forced(read_forced(maker, traces, DENSE_STEPS))
    stored = "answer_probe" in maker.manifest["measurements"]
    return Forced(maker.measurements("answer_probe") if stored else pd.DataFrame())
