"""`Engine`, reached as `model.engine`: what an instrument can ask of a model beyond `Model`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any

from jaxtyping import Float
from torch import Tensor

from cotinterp.engine import readout
from cotinterp.engine.bridge import build_bridge
from cotinterp.engine.codec import Codec, TokenTexts
from cotinterp.engine.decode.generation import Generation, Request
from cotinterp.engine.decode.rows import Stops
from cotinterp.engine.decode.sampling import Sampling
from cotinterp.engine.edits import Patch, Placement
from cotinterp.engine.exactness import mask_obstacle
from cotinterp.engine.fast.packing import packed
from cotinterp.engine.forward import lens, scoring
from cotinterp.engine.forward.capture import Captures
from cotinterp.engine.forward.network import Network
from cotinterp.engine.ids import Cut, Ids
from cotinterp.engine.inputs import Edits, open_prompt, place_on, prompt_ids
from cotinterp.engine.interventions import attribution, mixed_runs, patching, suppression
from cotinterp.engine.interventions.mixed_runs import Corners, EncodedPair, MixedScores
from cotinterp.engine.readout import Reply
from cotinterp.engine.sites import Site
from cotinterp.errors import InputError
from cotinterp.traces.blocks import BLOCKS, Block
from cotinterp.traces.case import Prompt
from cotinterp.traces.trace import Trace

FORCED_ANSWER_TOKENS = 16
ROOM_FOR_A_CUE = 48 + FORCED_ANSWER_TOKENS
"""The tokens of context that are left free after a trace, so that its answer can be read."""
LEAST_DEFAULT_LIMIT = 64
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
    """

    ATTRIBUTION_PASSES = attribution.PASSES
    """What `attribute` costs, in forward passes."""

    def __init__(
        self,
        network: Network,
        codec: Codec,
        name: str,
        revision: str | None,
        has_generation_config: bool,
    ) -> None:
        self._network = network
        self._codec = codec
        self._name = name
        self._revision = revision
        self.has_generation_config = has_generation_config
        self.n_layers = network.n_layers
        self.device = network.device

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

    @property
    def context(self) -> int | None:
        """The most tokens that a sequence may have; None if the model sets no limit."""
        return self._network.context

    @property
    def learned_positions(self) -> bool:
        """Whether positions are added to the residual stream, which then cannot be shifted."""
        return self._network.learned_positions

    @property
    def head_counts(self) -> set[int]:
        """The numbers of attention heads that its layers have. Most models have only one."""
        return self._network.head_counts

    @property
    def thought_token(self) -> int | None:
        """The id that stands for a continuous thought; None for an ordinary model."""
        return self._network.thoughts.token

    @property
    def stop_ids(self) -> frozenset[int]:
        """The ids that end a turn, by the generation config or by the chat template."""
        ids = self._network.module.generation_config.eos_token_id
        configured = [ids] if isinstance(ids, int) else ids or ()
        return frozenset([*configured, *self._codec.turn_endings])

    @property
    def template_options(self) -> Mapping[str, Any]:
        """The options that its chat template is given."""
        return self._codec.template_options

    @property
    def reasoning_markers(self) -> Sequence[str] | None:
        """The markers that were given as `load(reasoning=...)`, if any were."""
        return self._codec.reasoning

    @property
    def reasoning_block(self) -> Block | None:
        """The first kind of reasoning block whose closer its template or its tokenizer holds."""
        markup = self._codec.markup
        return next((b for b in (*self._codec._declared, *BLOCKS) if b.closer in markup), None)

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
        return sum(captures.expected_bytes(*size, self._network.vector_bytes) for size in sizes)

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
        return place_on(self._network, traces, edits)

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

    def short_replies(
        self,
        cuts: Sequence[tuple[Trace, int | None]],
        cue: str | None,
        tokens: int = FORCED_ANSWER_TOKENS,
    ) -> list[Reply]:
        """Return a greedy reply of up to `tokens` to the cue, for each trace and step count."""
        placed = self.place_edits([trace for trace, _ in cuts])
        prompts = [
            readout.reply_prompt(self._codec, trace, steps, cue, placements, tokens)
            for (trace, steps), placements in zip(cuts, placed, strict=True)
        ]
        requests = [
            Request(open_prompt(self._network, self._codec, prompt, f"Prompt {index}", tokens), 0)
            for index, prompt in enumerate(prompts)
        ]
        stops = Stops(tokens, self.stop_ids)
        written = Generation(self._network, self._codec, Sampling(), 0, stops, ()).run(requests)
        return [
            Reply(reply.completion.removeprefix(prompt.begins_with), reply.truncated)
            for prompt, reply in zip(prompts, written, strict=True)
        ]

    # Activations and patches

    def record(
        self, runs: Sequence[tuple[Ids, Sequence[Placement], range]], sites: Sequence[Site]
    ) -> Iterator[dict[Site, Float[Tensor, "position width"]]]:
        """Yield the activations at `sites` for each run: ids, placements, and positions to keep."""
        return patching.record(self._network, runs, sites)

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
        return patching.patched_tokens(self._network, length, starts)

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
        return attribution.attribute(
            self._network, ids, placements, answer, sources, positions, heads
        )

    def logit_lens(self, trace: Trace, cuts: Sequence[Cut]) -> Float[Tensor, "cut layer answer"]:
        """Return the log-probability of each answer's first token, read from each layer."""
        return lens.lens_at_cuts(self, trace, cuts)

    # Attention

    def attention_by_span(
        self, trace: Trace, spans: Sequence[range]
    ) -> Float[Tensor, "layer head query_span key_span"] | None:
        """Return each head's mean attention from a token of one span to a token of another.

        A recurrent layer's rows are NaN. None if one layer's pattern would take over 16 GiB.
        """
        if not lens.pattern_fits(self, spans[-1].stop):
            return None
        return lens.attention_by_span(self, trace, spans)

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
        return suppression.suppress(self._network, trace.ids, placements, spans)

    # Mixed runs: one side's CoT, with its states after either prompt, read after either prompt

    def encode_pair(
        self,
        traces: Sequence[Trace],
        answers: Sequence[str],
        cue: str | None,
        steps: Sequence[int | None] = (None, None),
    ) -> EncodedPair:
        """Return two traces as ids, each CoT closed after its `steps`; None keeps it whole."""
        return mixed_runs.crossing_of(self, traces, answers, cue, steps)

    def mixing_obstacle(self, pair: EncodedPair) -> str | None:
        """Return why a pair's prompts cannot take each other's states, or None if they can."""
        return mixed_runs.obstacle(self, pair)

    def mixing_obstacle_by_layer(self, pair: EncodedPair) -> str | None:
        """Return what further keeps `score_mixed_by_layer` from a pair, or None if nothing does."""
        return mixed_runs.obstacle_by_layer(self, pair)

    def mixed_cost(self, stages: Sequence[EncodedPair]) -> int:
        """Return about how many tokens `score_mixed` runs for the stages of one pair."""
        return mixed_runs.tokens_of(stages)

    def score_mixed(
        self, pairs: Sequence[Sequence[EncodedPair]], likelihoods: bool = False
    ) -> Iterator[MixedScores]:
        """Yield, for each pair, the answers' log-probabilities at the eight corners of each stage.

        At corner (t, s, b) the CoT has the tokens of side t and the states that they have after
        prompt s, and the cue reads it after prompt b. A pair's stages have the same prompts, and
        CoTs that are cut at different places; a further stage costs only its cues. With
        `likelihoods`, each CoT's tokens are also scored after each prompt.
        """
        return mixed_runs.cross(self, pairs, likelihoods)

    def score_mixed_by_layer(
        self, pairs: Sequence[EncodedPair], layers: Sequence[int]
    ) -> Iterator[Corners]:
        """Yield each pair's corners when only the cue's layers below each of `layers` read them.

        From there up the cue reads corner (0, 0, 0). In a last row every layer reads the corner.
        """
        return mixed_runs.cross_by_layer(self, pairs, layers)
