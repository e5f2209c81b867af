"""Crossed runs: the tokens of one CoT, their states after one prompt, read after another.

For each corner (t, s, b): run CoT t after prompt s and record every block's input. If b is s,
go on to the cue. Otherwise run CoT t after prompt b with the recorded inputs put in, which writes
the same keys and values at the new positions, and then go on to the cue. That second run needs no
MLP, since every block's output is replaced. No cache internals are touched.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import torch
from jaxtyping import Float
from torch import Tensor

from cotinterp.engine.capture import Captures, Recording
from cotinterp.engine.edits import Edit, Placement
from cotinterp.engine.model import Model
from cotinterp.engine.network import Network
from cotinterp.engine.scoring import Ids, Scores, within_budget
from cotinterp.engine.tree import Node, Tree
from cotinterp.errors import InputError
from cotinterp.traces.cues import end_reasoning
from cotinterp.traces.formats import PLAIN
from cotinterp.traces.spans import Turn
from cotinterp.traces.trace import Trace

CORNERS = tuple(product((0, 1), repeat=3))
_COT_COPIES = 10  # four runs, four transplants and the recorded inputs, in units of one cache


@dataclass(frozen=True)
class Crossing:
    prompts: Sequence[Ids]
    cots: Sequence[Ids]
    cues: Sequence[Ids]
    """One for each CoT, which may need closing in its own way."""
    answers: Sequence[Ids]


def crossing_of(
    model: Model,
    traces: Sequence[Trace],
    answers: Sequence[str],
    cue: str | None,
    without: Sequence[Collection[int]] = ((), ()),
) -> Crossing:
    """Two traces as ids, each CoT closed and without the steps that are listed for it."""
    cots, cues = [], []
    for trace, steps in zip(traces, without, strict=True):
        ending = end_reasoning(trace, without=steps)
        cue_ids, answer_ids = model._codec.cued(ending.cued(cue), answers)
        cots.append([trace.ids[position] for position in ending.positions])
        cues.append(cue_ids)
    return Crossing([trace.prompt_ids for trace in traces], cots, cues, answer_ids)


def obstacle(model: Model, crossing: Crossing) -> str | None:
    """Why the two prompts cannot take each other's hidden states, if they cannot."""
    first, second = map(len, crossing.prompts)
    if model._network.learned_positions and first != second:
        return (
            f"the prompts have {first} and {second} tokens, and a model with learned positions "
            "needs them of equal length"
        )
    return None


def cross(
    model: Model, crossings: Sequence[Crossing]
) -> Iterator[Float[Tensor, "tokens=2 states=2 prompt=2 answer"]]:
    """The log-probability of each answer at the eight corners of each crossing."""
    network = model._network
    for crossing in crossings:
        _check_ids(network, crossing)
        if reason := obstacle(model, crossing):
            raise InputError(f"The routes cannot be split: {reason}.")
    sizes = [sum(map(len, c.prompts)) + _COT_COPIES * max(map(len, c.cots)) for c in crossings]
    for group in within_budget(sizes, network.cache_budget()):
        with network.running():
            scores = _run(network, [crossings[index] for index in group])
        for corners in scores:
            values = [corner.log_probs for corner in corners]
            yield torch.tensor(values, dtype=torch.float64).unflatten(0, (2, 2, 2))


def _check_ids(network: Network, crossing: Crossing) -> None:
    if crossing.answers[0] == crossing.answers[1]:
        raise InputError("The two answers are the same, so every effect would be zero.")
    for answer in crossing.answers:
        network.check_ids(answer, "An answer")
    for prompt, (cot, cue) in product(
        crossing.prompts, zip(crossing.cots, crossing.cues, strict=True)
    ):
        network.check_ids(prompt, "A prompt")
        network.check_ids(cue, "The cue")
        more = max(map(len, crossing.answers)) - 1
        network.check_ids([*prompt, *cot, *cue], "A prompt with its CoT and cue", more)


def _run(network: Network, crossings: Sequence[Crossing]) -> list[list[Scores]]:
    inputs = Captures.parse("blocks.*.hook_resid_pre", network.n_layers)
    tree = Tree(network, inputs.sites)
    prompts = [[tree.add(ids, keep=True) for ids in c.prompts] for c in crossings]
    runs = [
        [(tuple(c.cots[t]), nodes[s], nodes[b]) for t, s, b in CORNERS]
        for c, nodes in zip(crossings, prompts, strict=True)
    ]
    distinct = dict.fromkeys(run for corners in runs for run in corners)

    ends: dict[tuple[tuple[int, ...], Node, Node], Node] = {}
    recordings = {}
    for cot, donor, reader in distinct:
        if donor is reader:
            turn = Turn(0, len(cot), PLAIN.name, (), range(0), closed=True)
            recording = recordings[cot, donor] = Recording(inputs, [turn], len(cot))
            ends[cot, donor, reader] = tree.add(cot, donor, recording=recording, keep=True)
    tree.run(ends.values())

    recorded = {run: recording.finish() for run, recording in recordings.items() if run[0]}
    for cot, donor, reader in distinct:
        if donor is not reader:
            states = recorded.get((cot, donor), {})
            positions = list(range(reader.stop, reader.stop + len(cot)))
            placements = [
                Placement(Edit.replace(name, values), [site], positions)
                for site, (name, values) in zip(inputs.sites, states.items(), strict=False)
            ]
            ends[cot, donor, reader] = tree.add(cot, reader, placements=placements, keep=True)
    tree.run(ends.values(), skip_mlps=True)

    scores = [
        [
            Scores(tree, ends[run], crossing.cues[t], crossing.answers)
            for run, (t, _, _) in zip(corners, CORNERS, strict=True)
        ]
        for crossing, corners in zip(crossings, runs, strict=True)
    ]
    tree.run(end for corners in scores for corner in corners for end in corner.ends)
    return scores
