"""Crossed runs: the tokens of one CoT, their states after one prompt, read after another.

For each corner (t, s, b): run CoT t after prompt s and record every block's input. If b is s,
go on to the cue. Otherwise run CoT t after prompt b with the recorded inputs put in, which writes
the same keys and values at the new positions, and then go on to the cue. That second run needs no
MLP, since every block's output is replaced. No cache internals are touched.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from cotinterp.engine import memory
from cotinterp.engine.edits import Patch, Placement, on_branch, over_the_cue
from cotinterp.engine.forward.capture import Recording
from cotinterp.engine.forward.layout import NO_SKIP, Skip
from cotinterp.engine.forward.network import WORK_WITHOUT_MLP, Network
from cotinterp.engine.forward.nodes import Node, Reader, shared_length
from cotinterp.engine.forward.scoring import Ids, Scores, within_budget
from cotinterp.engine.forward.tree import Tree
from cotinterp.engine.inputs import place_all
from cotinterp.engine.interventions.patching import Recorded
from cotinterp.errors import InputError
from cotinterp.traces.cues import end_reasoning
from cotinterp.traces.trace import Trace

CORNERS = tuple(product((0, 1), repeat=3))
SIDES = tuple(product((0, 1), repeat=2))
"""A CoT's tokens, and the prompt after which they are run."""


@dataclass(frozen=True)
class EncodedPair:
    prompts: Sequence[Ids]
    cots: Sequence[Ids]
    cues: Sequence[Ids]
    """One for each CoT, which may need closing in its own way."""
    answers: Sequence[Ids]
    placements: Mapping[tuple[int, int], Sequence[Placement]] = field(default_factory=dict)
    """By CoT and prompt: where the edits of that prompt's trace act when that CoT follows it."""

    def edits(self, cot: int, prompt: int) -> tuple[Placement, ...]:
        return tuple(self.placements.get((cot, prompt), ()))

    @property
    def tokens(self) -> int:
        """What its eight corners count as: each CoT twice whole, and twice with no MLP."""
        cots = round(2 * (1 + WORK_WITHOUT_MLP) * sum(map(len, self.cots)))
        shared = shared_length(self.prompts[0], self.prompts[1])
        return sum(map(len, self.prompts)) - shared + cots + 8 * self.readout_tokens

    @property
    def readout_tokens(self) -> int:
        return len(self.cues[0]) + sum(len(answer) - 1 for answer in self.answers)

    asked = readout_tokens


Crossing = EncodedPair
Corners = Float[Tensor, "_ tokens=2 states=2 prompt=2 answer"]


@dataclass(frozen=True)
class MixedScores:
    """What the runs of one pair gave."""

    corners: Corners
    """The log-probability of each answer, at each stage."""
    likelihoods: Sequence[Float[Tensor, "prompt=2 _"]]
    """For each side's longest CoT, its tokens' log-probabilities after each prompt, if asked."""


@dataclass(frozen=True)
class _Run:
    """One CoT after the `donor` prompt, and then with those states after the `reader`."""

    cot: tuple[int, ...]
    stops: tuple[int, ...]
    """The lengths at which it is cut, in increasing order."""
    donor: Node
    reader: Node
    edits: tuple[Placement, ...]
    readers_edits: tuple[Placement, ...]
    """Only those that cover a cue act, since the states that are put in are edited already."""


def crossing_of(
    model: Any,
    traces: Sequence[Trace],
    answers: Sequence[str],
    cue: str | None,
    steps: Sequence[int | None] = (None, None),
) -> EncodedPair:
    """Two traces as ids, each CoT closed after its number of `steps`; None keeps it whole."""
    cots, cues = [], []
    for trace, count in zip(traces, steps, strict=True):
        ending = end_reasoning(trace, count)
        cue_ids, answer_ids = model._codec.cued(ending.cued(cue), answers)
        cots.append([trace.ids[position] for position in ending.positions])
        cues.append(cue_ids)
    placements = {(t, s): _placed(model._network, traces[t], traces[s]) for t, s in SIDES}
    return EncodedPair([trace.prompt_ids for trace in traces], cots, cues, answer_ids, placements)


def _placed(network: Network, cot: Trace, prompt: Trace) -> list[Placement]:
    """An edit goes with its trace's prompt, and acts on the same span of either CoT."""
    if cot is prompt or not prompt.edits:
        return place_all(network, prompt.edits, prompt.turns)
    own, last = prompt.turns[-1], cot.turns[-1]
    shift = own.start - last.start
    *steps, answer = (range(r.start + shift, r.stop + shift) for r in (*last.steps, last.answer))
    turn = replace(own, stop=last.stop + shift, steps=tuple(steps), answer=answer, calls=())
    shared = own.start + shared_length(cot.generated_ids, prompt.generated_ids)
    return place_all(network, on_branch(prompt.edits, shared), (*prompt.turns[:-1], turn))


def obstacle(model: Any, crossing: EncodedPair) -> str | None:
    """Why the two prompts cannot take each other's hidden states, if they cannot."""
    first, second = map(len, crossing.prompts)
    if model._network.learned_positions and first != second:
        return (
            f"the prompts have {first} and {second} tokens, and a model with learned positions "
            "needs them of equal length"
        )
    return None


def obstacle_by_layer(model: Any, crossing: EncodedPair) -> str | None:
    """Why one corner's cue cannot hand its states to another's, if it cannot."""
    if not model._network.layout.layers_stand_alone:
        return "this model's layers share more than the residual stream"
    lengths = {len(cot) + len(cue) for cot, cue in zip(crossing.cots, crossing.cues, strict=True)}
    if model._network.learned_positions and len(lengths) > 1:
        return "unequal CoTs on learned positions"
    return None


def cross(
    model: Any, pairs: Sequence[Sequence[EncodedPair]], likelihoods: bool = False
) -> Iterator[MixedScores]:
    """Run the eight corners of each stage of each pair.

    A pair's stages are crossings of the same prompts, whose CoTs are cut at different places. They
    share their passes, so a further stage costs only its cues. The four runs of a long pair are
    made one after another, which takes a quarter of the memory.
    """
    network = model._network
    for group in _groups(model, pairs):
        tree, own = Tree(network, network.block_inputs), [pairs[index] for index in group]
        reading = _TokenReader() if likelihoods else None
        runs = [_runs_of(tree, stages, reading) for stages in own]
        readouts: dict[_Run, list[tuple[int, EncodedPair]]] = {}
        for stages, sides in zip(own, runs, strict=True):
            for (t, _), run in sides.items():
                readouts.setdefault(run, []).extend((t, stage) for stage in stages)
        scores: dict[tuple[_Run, int, int, bool], Scores] = {}
        distinct = list(readouts)
        sizes = [len(run.cot) * _cache_copies(network) for run in distinct]
        with network.running():
            tree.run(run.donor for run in distinct)
            for part in within_budget(sizes, network.cache_budget()):
                for run, nodes in _run_cots(tree, [distinct[i] for i in part], reading).items():
                    for (t, stage), moved in product(readouts[run], (False, True)):
                        node = nodes[moved][len(stage.cots[t])]
                        edits = run.readers_edits if moved else run.edits
                        acting = _on_cue(edits, node, stage.cues[t], stage.answers)
                        scores[run, id(stage), t, moved] = Scores(
                            tree, node, stage.cues[t], stage.answers, [acting] * 2
                        )
                tree.run(end for score in scores.values() for end in score.ends)
                _let_go({run.donor for run in distinct}, scores.values())
        for stages, sides in zip(own, runs, strict=True):
            values = [
                [scores[sides[t, s], id(stage), t, s != b].log_probs for t, s, b in CORNERS]
                for stage in stages
            ]
            corners = torch.tensor(values, dtype=torch.float64).unflatten(1, (2, 2, 2))
            read = [reading.of(sides[t, 0], sides[t, 1]) for t in (0, 1)] if reading else []
            yield MixedScores(corners, read)


def cross_by_layer(
    model: Any, crossings: Sequence[EncodedPair], layers: Sequence[int]
) -> Iterator[Corners]:
    """For each of `layers`, the corners when only the cue's layers below it read that corner.

    From there up the cue reads corner (0, 0, 0). A last row has the corners read by every layer.
    """
    network = model._network
    for group in _groups(model, [[crossing] for crossing in crossings]):
        tree, own = Tree(network, network.block_inputs), [crossings[index] for index in group]
        runs = [_runs_of(tree, [crossing], None) for crossing in own]
        with network.running():
            nodes = _run_cots(tree, [run for sides in runs for run in sides.values()], None)
            scores = []
            for crossing, sides in zip(own, runs, strict=True):
                ends = [nodes[sides[t, s]][s != b][len(crossing.cots[t])] for t, s, b in CORNERS]
                scores.append(_read_by_layer(layers, tree, crossing, ends))
            tree.run(end for rows in scores for row in rows for score in row for end in score.ends)
        for rows in scores:
            values = [[corner.log_probs for corner in row] for row in rows]
            yield torch.tensor(values, dtype=torch.float64).unflatten(1, (2, 2, 2))


def tokens_of(stages: Sequence[EncodedPair]) -> int:
    """About how many tokens one pair's stages run."""
    cuts = {(t, len(stage.cots[t])) for stage in stages for t in (0, 1)}
    whole = max(stages, key=lambda stage: stage.tokens)
    return whole.tokens + 4 * (len(cuts) - 2) * whole.readout_tokens


def _groups(model: Any, pairs: Sequence[Sequence[EncodedPair]]) -> Iterator[range]:
    """Check the pairs, and divide them into groups whose runs fit the cache's budget together."""
    network, sizes = model._network, []
    for stages in pairs:
        whole = max(stages, key=lambda stage: stage.tokens)
        _check_ids(network, whole)
        if reason := obstacle(model, whole):
            raise InputError(f"The routes cannot be split: {reason}.")
        cots = 2 * sum(map(len, whole.cots)) * _cache_copies(network)
        sizes.append(sum(map(len, whole.prompts)) + cots)
    return within_budget(sizes, network.cache_budget())


def _cache_copies(network: Network) -> int:
    """What a run holds for each token, in units of its keys and values.

    That is those after each prompt, and every block's input, twice while it is put together.
    """
    inputs = network.n_layers * network.vector_bytes * network.layout.streams
    return 2 + 2 * -(-inputs // memory.position_bytes(network.module))


def _check_ids(network: Network, crossing: EncodedPair) -> None:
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


class _TokenReader:
    """Collects the log-probability of each token of a CoT while its run is made."""

    def __init__(self) -> None:
        self._after_prompt: dict[Node, list[Tensor]] = {}
        self._found: dict[_Run, dict[int, Tensor]] = {}

    def add_prompt(self, tree: Tree, ids: Ids, placements: Sequence[Placement]) -> Node:
        """A prompt's last position predicts the first token of either CoT."""
        kept: list[Tensor] = []
        readers = {len(ids) - 1: lambda logits: kept.append(logits.log_softmax(dim=0))}
        node = tree.add(ids, placements=placements, keep=True, readers=readers)
        self._after_prompt[node] = kept
        return node

    def readers(self, run: _Run) -> dict[int, Reader]:
        found = self._found[run] = {}

        def take(index: int, logits: Float[Tensor, " vocab"]) -> None:
            found[index] = logits[run.cot[index]] - logits.logsumexp(dim=0)

        return {run.donor.stop + i - 1: partial(take, i) for i in range(1, len(run.cot))}

    def of(self, *runs: _Run) -> Float[Tensor, "prompt token"]:
        if not runs[0].cot:
            return torch.empty(len(runs), 0)
        rows = []
        for run in runs:
            first, found = self._after_prompt[run.donor][-1][run.cot[0]], self._found[run]
            rows.append(torch.stack([first, *(found[i] for i in range(1, len(run.cot)))]))
        return torch.stack(rows).cpu()


def _runs_of(
    tree: Tree, stages: Sequence[EncodedPair], reading: _TokenReader | None
) -> dict[tuple[int, int], _Run]:
    """Add a pair's prompts to the tree. Gives its four runs, of which some may be the same."""
    first, prompts = stages[0], []
    for side, ids in enumerate(first.prompts):
        add = partial(reading.add_prompt, tree) if reading else partial(tree.add, keep=True)
        prompts.append(add(ids, placements=first.edits(side, side)))
    runs = {}
    for t, s in SIDES:
        cots = [tuple(stage.cots[t]) for stage in stages]
        whole = max(cots, key=len)
        assert all(cot == whole[: len(cot)] for cot in cots), "stages must be cuts of one CoT"
        stops, edits = (
            tuple(sorted(set(map(len, cots)))),
            (first.edits(t, s), first.edits(t, 1 - s)),
        )
        runs[t, s] = _Run(whole, stops, prompts[s], prompts[1 - s], *edits)
    return runs


def _run_cots(
    tree: Tree, runs: Sequence[_Run], reading: _TokenReader | None
) -> dict[_Run, tuple[dict[int, Node], dict[int, Node]]]:
    """Make these runs. Gives each one's node at each cut: after the donor, and after the reader."""
    plain, recordings = {}, {}
    for run in dict.fromkeys(runs):
        if run.cot and run.donor is not run.reader:
            recordings[run] = Recording.of(tree.sites, len(run.cot))
        readers = reading.readers(run) if reading else None
        plain[run] = _add_cuts(tree, run, run.donor, recordings.get(run), run.edits, readers)
    ends = [nodes[len(run.cot)] for run, nodes in plain.items()]
    tree.run([*ends, *(run.reader for run in plain)])

    moved = {}
    for run, nodes in plain.items():
        positions = range(run.reader.stop, run.reader.stop + len(run.cot))
        recorded = recordings.pop(run).finish().values() if run in recordings else ()
        states = zip(tree.sites, recorded, strict=False)
        placements = [Patch.of(site, values, positions).placement for site, values in states]
        same = run.donor is run.reader
        moved[run] = nodes if same else _add_cuts(tree, run, run.reader, None, placements, None)
    skip = Skip(mlps=tree.network.paths.skipped_mlps)
    tree.run((nodes[len(run.cot)] for run, nodes in moved.items()), skip)
    return {run: (plain[run], moved[run]) for run in plain}


def _add_cuts(
    tree: Tree,
    run: _Run,
    prompt: Node,
    recording: Recording | None,
    placements: Sequence[Placement],
    readers: dict[int, Reader] | None,
) -> dict[int, Node]:
    nodes, node = {}, prompt
    for index, stop in enumerate(run.stops):
        node = nodes[stop] = tree.add(
            run.cot[node.stop - prompt.stop : stop],
            node,
            placements=placements,
            recording=recording,
            readers=readers,
            keep=True,
            trunk=index > 0,
        )
    return nodes


def _on_cue(
    placements: Sequence[Placement], after: Node, cue: Ids, answers: Sequence[Ids]
) -> list[Placement]:
    stop = after.stop + len(cue) + max(map(len, answers))
    return over_the_cue(placements, range(after.stop, stop))


def _let_go(prompts: Collection[Node], scores: Iterable[Scores]) -> None:
    """Free all that was added after these prompts. The scores keep their values."""
    for score in scores:
        score.ends.clear()
    below = list(prompts)
    while below:
        node = below.pop()
        below += node.children.values()
        node.children = {}
        if node not in prompts:  # one prompt may begin another
            node.past, node.keys = None, ()


def _read_by_layer(
    layers: Sequence[int], tree: Tree, crossing: EncodedPair, corners: Sequence[Node]
) -> list[list[Scores]]:
    """Where the two CoTs are closed differently, that part of the cue counts with its CoT."""
    first, second = crossing.cues
    cue, answers = first[len(first) - shared_length(first[::-1], second[::-1]) :], crossing.answers
    closed, whole, acting = [], [], []
    for node, (t, _, b) in zip(corners, CORNERS, strict=True):
        acting.append(_on_cue(crossing.edits(t, b), node, crossing.cues[t], answers))
        closing = crossing.cues[t][: -len(cue)]
        closed.append(tree.add(closing, node, placements=acting[-1], keep=True))
        whole.append(Recorded(tree, closed[-1], cue, answers, acting[-1]))
    tree.run(end for score in whole for end in score.ends)
    rows: list[list[Scores]] = []
    for layer in layers:
        rows.append([whole[0]])
        for score in whole[1:]:
            edits = [[*acting[0], *own] for own in score.entering(layer, closed[0].stop)]
            rows[-1].append(Scores(tree, closed[0], cue, answers, edits))
        skip = NO_SKIP if acting[0] else tree.network.layout.below(layer)
        tree.run((end for score in rows[-1] for end in score.ends), skip)
    return [*rows, list(whole)]
