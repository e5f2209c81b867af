"""`Engine`, reached as `model.engine`: what an instrument can ask of a model beyond `Model`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any

from jaxtyping import Float
from torch import Tensor

from cotinterp.engine import memory, readout
from cotinterp.engine.bridge import build_bridge
from cotinterp.engine.codec import Codec, TokenTexts
from cotinterp.engine.decode.generation import Generation, Job, Request, encode_prompt, prompt_ids
from cotinterp.engine.decode.rows import Stops
from cotinterp.engine.decode.sampling import Sampling
from cotinterp.engine.edits import Edits, Patch, Placement
from cotinterp.engine.fast.exactness import mask_obstacle
from cotinterp.engine.fast.packing import packed
from cotinterp.engine.forward import scoring
from cotinterp.engine.forward.capture import Captures, Recording
from cotinterp.engine.forward.network import Network
from cotinterp.engine.forward.tree import Tree
from cotinterp.engine.ids import Cut, Ids
from cotinterp.engine.interventions import attention, mixed_runs, patching
from cotinterp.engine.interventions.mixed_runs import Corners, EncodedPair, MixedScores
from cotinterp.engine.readout import Reply
from cotinterp.engine.sites import Site
from cotinterp.errors import InputError
from cotinterp.traces.blocks import BLOCKS, Block
from cotinterp.traces.case import Message, Prompt
from cotinterp.traces.cues import end_reasoning
from cotinterp.traces.trace import Trace

REPLY_TOKENS = 16
ROOM_FOR_A_CUE = 48 + REPLY_TOKENS
"""The tokens of context that are left free after a trace, so that its answer can be read."""
LEAST_DEFAULT_LIMIT = 64
MOST_PATTERN_BYTES = 16 << 30
PLAIN_LIMIT = 1024
THINKING_LIMIT = 32_768
"""What the makers of Qwen3 and of the R1 distillations allow."""


class Engine:
    """The operations from which instruments are built. Every model has one, as `model.engine`.

    `Model` generates, replays and reads answers, and works in traces and text. An instrument that
    needs more works here, mostly in token ids. Sequences that begin alike share their passes, so
    give a method all of its inputs in one call.

    A trace carries the edits under which it was written. A method that takes traces applies them.
    A method that takes ids also takes `placements`, the edits in their positions: get a trace's
    from `place_edits`, or its numbers will be those of the unedited model. To hide some tokens
    from others, add `Knockout.placed(keys, queries)` to them.

    Attributes:
        has_generation_config: False if the checkpoint has no generation_config.json.
        context: The most tokens that a sequence may have; None if the model sets no limit.
        learned_positions: Whether positions are added to the residual stream, so that activations
            cannot be moved to other positions.
        head_counts: The numbers of attention heads that its layers have. Most models have one.
        thought_token: The id that stands for a continuous thought; None for an ordinary model.
        template_options: The options that its chat template is given.
        reasoning_markers: The markers that were given as `load(reasoning=...)`, if any were.
    """

    ATTRIBUTION_PASSES = patching.ATTRIBUTION_PASSES
    """What `attribute` costs, in forward passes."""

    def __init__(
        self,
        network: Network,
        codec: Codec,
        name: str,
        revision: str | None,
        has_generation_config: bool,
    ) -> None:
        self._network, self._codec = network, codec
        self._name, self._revision = name, revision
        self.has_generation_config = has_generation_config
        self.context = network.context
        self.learned_positions = network.learned_positions
        self.head_counts = network.head_counts
        self.thought_token = network.thoughts.token
        self.template_options = codec.template_options
        self.reasoning_markers = codec.reasoning

    # Facts about the model

    def identity(self) -> dict[str, Any]:
        """Return what a run records of its model. `identity.changes` compares two such records.

        It reads every weight, except inside `frozen`.
        """
        return {
            "name": self._name,
            "revision": self._revision,
            "layers": self._network.n_layers,
            "dtype": str(self._network.module.dtype).removeprefix("torch."),
            "device": str(self._network.device),
            "stop_ids": sorted(self.stop_ids),
            **self._codec.facts,
            **self._network.facts(),
        }

    def weight_sample(self) -> str:
        """Return the `weights` of `identity` alone, which is quick: it digests only a sample."""
        return self._network.weight_sample()

    @property
    def stop_ids(self) -> frozenset[int]:
        """The ids that end a turn, by the generation config or by the chat template."""
        ids = self._network.module.generation_config.eos_token_id
        configured = [ids] if isinstance(ids, int) else ids or ()
        return frozenset([*configured, *self._codec.turn_endings])

    @property
    def reasoning_block(self) -> Block | None:
        """The first kind of reasoning block whose closer its template or its tokenizer holds."""
        markup = self._codec.markup
        return next((b for b in (*self._codec.blocks, *BLOCKS) if b.closer in markup), None)

    @cached_property
    def bridge(self) -> Any:
        """A TransformerBridge on the same weights, built when it is first asked for."""
        bridge = build_bridge(self._network.module, self._codec.tokenizer)
        self._network.bridges.append(bridge)
        return bridge

    def has_site(self, site: Site) -> bool:
        """Whether the model has this site. A recurrent layer, for one, has no heads."""
        return self._network.layout.has(site)

    # Text and ids

    def encode(self, text: str, special: bool = False) -> list[int]:
        """Return the ids of text that begins a sequence; if `special`, with any BOS token."""
        return self._codec.encode(text, special)

    def encode_continuation(self, text: str) -> list[int]:
        """Return the ids of text in mid-sequence, with no space added at its start."""
        return self._codec.continuation(text)

    def encode_plain(self, text: str, first: bool = False) -> list[int]:
        """Return ids for text in which a marker is only text. `first` if it begins a sequence."""
        return self._codec.plain(text, first)

    @cached_property
    def marker_ids(self) -> frozenset[int]:
        """The ids of the special tokens, and of other added ones such as `<think>`."""
        added = self._codec.tokenizer.get_added_vocab()
        return frozenset(token for text, token in added.items() if len(text.strip()) > 1)

    def template_text(self, messages: Sequence[Message], tools: Sequence[Any] = ()) -> str:
        """Return the chat template's prompt for messages; "" if there is none, or it refuses."""
        try:
            return self._codec.render(messages, tools) if self._codec.templated else ""
        except InputError:
            return ""

    def token_texts(self, ids: Ids) -> list[str]:
        """Return each token's text. One that ends inside a character has none."""
        return TokenTexts(self._codec, list(ids)).tokens(final=True)

    def check_ids(self, ids: Ids, what: str, more: int = 0) -> None:
        """Refuse ids outside the vocabulary, or that with `more` tokens would pass the context.

        `what` names them in the error. Methods that take plain ids leave this to their caller.
        """
        self._network.check_ids(ids, what, more)

    # Planning work

    def prompt_length(self, prompt: Prompt, new: int) -> int:
        """Return a prompt's length in tokens. Refuse it if `new` more and a cue would not fit."""
        return len(prompt_ids(self._network, self._codec, prompt, "A prompt", new + ROOM_FOR_A_CUE))

    def token_limit(self, prompt_lengths: Sequence[int] = ()) -> int:
        """Return the default limit of a trace, lowered to leave room for each prompt and a cue."""
        limit = THINKING_LIMIT if self._codec.thinks else PLAIN_LIMIT
        if self.context is None or not prompt_lengths:
            return limit
        room = self.context - max(prompt_lengths) - ROOM_FOR_A_CUE
        return max(min(limit, room), LEAST_DEFAULT_LIMIT)

    def check_thinks(self, prompt: Prompt) -> None:
        """Refuse chat messages after which the template shuts the reasoning off."""
        chat: Any = prompt.content
        if isinstance(chat[0], Mapping) and not self._codec.invites_reasoning(chat):
            raise InputError(
                f"enable_thinking is set, but the chat template of {self._name} leaves these "
                "prompts no room to reason. Does a system message turn it off, as /no_think does?"
            )

    def captured_bytes(self, capture: Sequence[str], sizes: Sequence[tuple[int, int]]) -> int:
        """Estimate the bytes that `capture` keeps of traces of these prompt and generated lengths.

        It refuses a site that the model lacks.
        """
        captures = Captures.parse(capture, self._network.n_layers)
        self._network.layout.check(captures.sites)
        return sum(captures.expected_bytes(*size, self._network.site_bytes) for size in sizes)

    def tokens_at_a_time(self) -> int:
        """Return how many tokens of traces make roughly a minute's work. It depends on no clock."""
        operations = 3e12 if self._network.device.type == "cpu" else 3e15
        return int(operations / sum(p.numel() for p in self._network.module.parameters()))

    @contextmanager
    def frozen(self, restore: bool = True) -> Iterator[None]:
        """Promise that the weights stay as they are, so that they are digested and packed once.

        A model that will not be used afterwards need not `restore` them.
        """
        with self._network.frozen(), packed(self._network.module, long=True, restore=restore):
            yield

    def running(self, passes: int) -> AbstractContextManager[None]:
        """Prepare the model once for a loop of calls that make about so many small passes."""
        return self._network.running(passes)

    # Edits, and answers under them

    def place_edits(self, traces: Sequence[Trace], edits: Edits = None) -> list[list[Placement]]:
        """Return each trace's edits, or those that are given, in the positions where they act."""
        return self._network.place_on(traces, edits)

    def cut(self, trace: Trace, steps: int | None, answers: Sequence[str], cue: str | None) -> Cut:
        """Return the cut that closes a trace's reasoning after `steps`, and asks for `answers`.

        With `steps` None the CoT is kept whole, and with `cue` None the usual cue is given.
        """
        return readout.cut_at(self._codec, trace, steps, answers, cue)

    def score_cuts(
        self,
        sequences: Sequence[Ids],
        cuts: Sequence[Sequence[Cut]],
        placements: Sequence[Sequence[Placement]],
    ) -> Iterator[Float[Tensor, "cut answer"]]:
        """Yield, for each sequence, the log-probability of each answer at each of its cuts.

        A sequence's cuts are in order of length, and it is run only once for all of them.
        """
        return scoring.score_cuts(self._network, sequences, cuts, placements)

    def score_along(
        self, traces: Sequence[Trace], cuts: Sequence[Sequence[Cut]], spans: Sequence[range]
    ) -> Iterator[tuple[Float[Tensor, "..."], list[float]]]:
        """Yield each trace's `score_cuts`, and the log-probability of each token in its span.

        Both come from one pass. A cut may have no cue, and a trace no cuts.
        """
        sequences, placements = [trace.ids for trace in traces], self.place_edits(traces)
        return scoring.score_along(self._network, sequences, cuts, placements, spans)

    def short_replies(
        self, cuts: Sequence[tuple[Trace, int | None]], cue: str | None, tokens: int = REPLY_TOKENS
    ) -> list[Reply]:
        """Return a greedy reply of up to `tokens` to the cue, for each trace and step count."""
        network, codec = self._network, self._codec
        requests, signs = [], []
        for index, (trace, steps) in enumerate(cuts):
            (placements,) = self.place_edits([trace])
            prompt = readout.reply_prompt(codec, trace, steps, cue, placements, tokens)
            encoded = encode_prompt(network, codec, prompt, f"Prompt {index}", tokens)
            requests.append(Request(encoded, sample=0))
            signs.append(prompt.begins_with)
        generation = Generation(network, codec, Sampling(), 0, Stops(tokens, self.stop_ids), ())
        replies = zip(generation.run(Job(requests)), signs, strict=True)
        return [Reply(t.completion.removeprefix(sign), t.truncated) for t, sign in replies]

    # Activations and patches

    def record(
        self, runs: Sequence[tuple[Ids, Sequence[Placement], range]], sites: Sequence[Site]
    ) -> Iterator[dict[Site, Float[Tensor, "position width"]]]:
        """Yield the activations at `sites` for each run: ids, placements, and positions to keep."""
        sizes = [span.stop for _, _, span in runs]
        for group in memory.within_budget(sizes, self._network.cache_budget()):
            tree, ends, recordings = Tree(self._network, sites), [], []
            for ids, placements, span in runs[group.start : group.stop]:
                recordings.append(Recording.of(sites, len(span)))
                before = tree.add(ids[: span.start], placements=placements)
                part = ids[span.start : span.stop]
                ends.append(tree.add(part, before, placements=placements, recording=recordings[-1]))
            with self._network.running():
                tree.run(ends)
            for recording in recordings:
                yield dict(zip(sites, recording.finish().values(), strict=True))

    def score_patches(
        self,
        ids: Ids,
        placements: Sequence[Placement],
        answers: Sequence[Ids],
        patches: Sequence[Patch],
    ) -> tuple[Float[Tensor, " answer"], Float[Tensor, "patch answer"]]:
        """Return the answers' log-probabilities after `ids`: unpatched, and under each patch alone.

        A patched run skips the positions before its patch and, where it can, the layers below.
        """
        return patching.score_patches(self._network, ids, placements, answers, patches)

    def patch_cost(self, length: int, starts: Sequence[tuple[int, int]]) -> float:
        """Return the cost in tokens of patches, each given by its layer and its first position."""
        below, layers = self._network.layout.below, self._network.n_layers
        return sum((length - start) * (1 - below(layer).below / layers) for layer, start in starts)

    def attribute(
        self,
        ids: Ids,
        placements: Sequence[Placement],
        answer: Ids,
        sources: Mapping[Site, Float[Tensor, "position width"]],
        positions: Sequence[int],
        heads: int,
    ) -> Float[Tensor, "site position head"]:
        """Estimate, to first order, how patching in each source row would change log P(answer).

        Each site of `sources` has a row for each of `positions`, which is cut into `heads` parts.
        """
        return patching.attribute(self._network, ids, placements, answer, sources, positions, heads)

    def logit_lens(self, trace: Trace, cuts: Sequence[Cut]) -> Float[Tensor, "cut layer answer"]:
        """Return the log-probability of each answer's first token, read from each layer."""
        (placements,) = self.place_edits([trace])
        return scoring.logit_lens(self._network, trace.ids, placements, cuts)

    # Attention

    def attention_by_span(
        self, trace: Trace, spans: Sequence[range]
    ) -> Float[Tensor, "layer head query_span key_span"] | None:
        """Return each head's mean attention from a token of one span to a token of another.

        A recurrent layer's rows are NaN. None if one layer's pattern would take over 16 GiB.
        """
        ids = trace.ids[: spans[-1].stop]
        if 4 * max(self.head_counts) * len(ids) ** 2 > MOST_PATTERN_BYTES:
            return None
        self.check_ids(ids, "The trace")
        self._network.thoughts.refuse(ids, "The bridge, which gives attention patterns,")
        inputs: dict[Site, Tensor] = {}
        if trace.edits:
            run = ids, self.place_edits([trace])[0], range(len(ids))
            (inputs,) = self.record([run], self._network.block_inputs)
        return attention.attention_by_span(self._network, self.bridge, ids, spans, inputs)

    def mask_obstacle(self) -> str | None:
        """Return why a mask cannot hide one position from another, or None if it can.

        Ask before using a `Knockout` or `suppress`. It tries a mask, which takes a few passes.
        """
        return mask_obstacle(self._network)

    def suppress(
        self, trace: Trace, spans: Sequence[range]
    ) -> Float[Tensor, "measure hidden_span later_span"]:
        """Hide each span from all that follows, and return how far each later span's logits move.

        The first measure is KL(plain, masked), averaged over the later span's tokens. The second
        is the mean of its logarithm at a temperature of 0.6. Where a span is not later, it is NaN.
        """
        (placements,) = self.place_edits([trace])
        return attention.suppress(self._network, trace.ids, placements, spans)

    # Mixed runs: one side's CoT, with its states after either prompt, read after either prompt

    def encode_pair(
        self,
        traces: Sequence[Trace],
        answers: Sequence[str],
        cue: str | None,
        steps: Sequence[int | None] = (None, None),
    ) -> EncodedPair:
        """Return two traces as ids, each CoT closed after its `steps`; None keeps it whole."""
        cots, cues, placements = [], [], {}
        for trace, count in zip(traces, steps, strict=True):
            ending = end_reasoning(trace, count)
            cue_ids, answer_ids = self._codec.cued(ending.cued(cue), answers)
            cots.append([trace.ids[position] for position in ending.positions])
            cues.append(cue_ids)
        for t, s in mixed_runs.SIDES:
            placements[t, s] = mixed_runs.place_across(self._network, traces[t], traces[s])
        return EncodedPair([t.prompt_ids for t in traces], cots, cues, answer_ids, placements)

    def mixing_obstacle(self, pair: EncodedPair) -> str | None:
        """Return why a pair's prompts cannot take each other's states, or None if they can."""
        return mixed_runs.obstacle(self._network, pair)

    def mixing_obstacle_by_layer(self, pair: EncodedPair) -> str | None:
        """Return what further keeps `score_mixed_by_layer` from a pair, or None if nothing does."""
        if not self._network.layout.layers_stand_alone:
            return "this model's layers share more than the residual stream"
        lengths = {len(cot) + len(cue) for cot, cue in zip(pair.cots, pair.cues, strict=True)}
        if self.learned_positions and len(lengths) > 1:
            return "unequal CoTs on learned positions"
        return None

    def mixed_cost(self, stages: Sequence[EncodedPair]) -> int:
        """Return about how many tokens `score_mixed` runs for the stages of one pair."""
        cuts = sum(len({len(stage.cots[t]) for stage in stages}) for t in (0, 1))
        whole = max(stages, key=lambda stage: stage.tokens)
        return whole.tokens + 4 * (cuts - 2) * whole.readout_tokens  # four corners a further cut

    def score_mixed(
        self, pairs: Sequence[Sequence[EncodedPair]], likelihoods: bool = False
    ) -> Iterator[MixedScores]:
        """Yield, for each pair, the answers' log-probabilities at the eight corners of each stage.

        At corner (t, s, b) the CoT has the tokens of side t and the states that they have after
        prompt s, and the cue reads it after prompt b. A pair's stages have the same prompts, and
        CoTs that are cut at different places; a further stage costs only its cues. With
        `likelihoods`, each CoT's tokens are also scored after each prompt.
        """
        return mixed_runs.score(self._network, pairs, likelihoods)

    def score_mixed_by_layer(
        self, pairs: Sequence[EncodedPair], layers: Sequence[int]
    ) -> Iterator[Corners]:
        """Yield each pair's corners when only the cue's layers below each of `layers` read them.

        From there up the cue reads corner (0, 0, 0). In a last row every layer reads the corner.
        """
        return mixed_runs.score_by_layer(self._network, pairs, layers)
