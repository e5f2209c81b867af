"""The model as users and instruments meet it: it checks arguments and hands on the work."""

import os
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from copy import copy
from dataclasses import asdict, replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from cotinterp.engine import bridge
from cotinterp.engine.codec import ANY_TURN, Codec, is_ids, token_ids
from cotinterp.engine.decode.generation import Generation, OnFinish, Request, generation_of, handled
from cotinterp.engine.decode.rows import Begun, Draft, Row, Stops
from cotinterp.engine.decode.sampling import USUAL_FOR_THINKING, Sampling
from cotinterp.engine.decode.watching import Watcher
from cotinterp.engine.edits import as_kept, check_fired, edits_by_row
from cotinterp.engine.exactness import checked_network
from cotinterp.engine.forward import scoring
from cotinterp.engine.forward.capture import Captures
from cotinterp.engine.forward.sites import KINDS
from cotinterp.engine.forward.tree import CHUNK
from cotinterp.engine.inputs import Edits, open_prompt, place_on, prompts_in
from cotinterp.engine.interface import LEAST_DEFAULT_LIMIT, ROOM_FOR_A_CUE, Engine  # noqa: F401
from cotinterp.engine.readout import Readout, Reply, plan_readouts, read_out
from cotinterp.errors import InputError, at_least, unknown
from cotinterp.traces.case import Message, Prompt
from cotinterp.traces.cues import default_cue, read_reply
from cotinterp.traces.trace import Answer, Trace, many


class Model:
    """A language model that can be watched and edited while it reasons. `load` makes one.

    Wherever there is a `capture`, each name is a site such as `blocks.8.hook_resid_post`, with
    `*` for every layer, then optionally `@span` and `:pool`. Wherever there are `edits`, they are
    a list that applies to every input, or one list for each. A trace is run under its own edits
    unless others are given; `edits=[]` runs it with none. `on_finish` is called with each trace as
    soon as it is complete; a trace that it returns is kept instead, so that it can move the
    activations out of memory.
    """

    def __init__(
        self,
        module: Any,
        tokenizer: Any,
        name: str,
        revision: str | None,
        template_options: Mapping[str, Any],
        cuda_graphs: bool,
        reasoning: Sequence[str] | None = None,
        advised: bool = True,
    ) -> None:
        self.module = module
        self.tokenizer = tokenizer
        self.name = name or type(module).__name__
        self.revision = revision
        self._network = checked_network(module, cuda_graphs)
        self._codec = Codec(tokenizer, template_options, reasoning)
        self._advised = advised
        self.engine = Engine(self._network, self._codec, self.name, revision, advised)
        """What instruments are written with: see `Engine`."""

    def __repr__(self) -> str:
        return f"Model({self.name!r}, {self.n_layers} layers, {self.dtype}, {self.device})"

    @property
    def n_layers(self) -> int:
        return self._network.n_layers

    @property
    def width(self) -> int:
        return self._network.width

    @property
    def device(self) -> torch.device:
        return self._network.device

    @property
    def dtype(self) -> torch.dtype:
        return self.module.dtype

    @property
    def sampling(self) -> dict[str, Any]:
        """The model's own sampling arguments, for `generate(prompts, **model.sampling)`."""
        if self._samples_as_usual:
            return asdict(USUAL_FOR_THINKING)
        return asdict(Sampling.recommended(self.module.generation_config))

    @property
    def _samples_as_usual(self) -> bool:
        """Whether it thinks and its makers gave no advice. Greedy reasoning tends to loop."""
        return not self._advised and self.thinks and self.module.generation_config.do_sample is None

    @property
    def thinks(self) -> bool:
        """Whether its template, with the options given, has it reason in a block of its own."""
        return self._codec.thinks

    @property
    def token_limit(self) -> int:
        """The default limit of a trace. It is a ceiling: a trace costs only what it writes."""
        return self.engine.token_limit()

    @property
    def bridge(self) -> Any:
        """A TransformerBridge on the same weights, for attention patterns and finer sites."""
        return self.engine.bridge

    def generate(
        self,
        prompts: Any,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        seed: int = 0,
        samples: int = 1,
        batch_size: int | None = None,
        capture: str | Sequence[str] = (),
        *,
        top_p: float | None = None,
        top_k: int | None = None,
        min_p: float | None = None,
        stop: str | Sequence[str] = (),
        edits: Edits = None,
        on_finish: OnFinish | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        watcher: Watcher | None = None,
        _watcher: Watcher | None = None,
    ) -> list[Trace]:
        """Sample traces: in prompt order, a prompt's samples together.

        A prompt is a user's message, chat messages, token ids used exactly as given, a `Question`
        or a `Prompt`. By default the limit is `model.token_limit`, or what the context leaves, and
        the batch size follows the memory. With no `temperature`, a thinking model samples as its
        makers advise and any other is greedy; with one, only the arguments given are applied.

        `checkpoint` is a folder in which the work is saved twice a minute. The same call then
        goes on from there, and so does one with a higher limit.
        """
        at_least(1, max_new_tokens=max_new_tokens, samples=samples, batch_size=batch_size)
        own = Sampling(**self.sampling) if temperature is None and self.thinks else Sampling()
        sampling = own.changed(temperature=temperature, top_p=top_p, top_k=top_k, min_p=min_p)
        if temperature is None and not sampling.temperature and (top_p or top_k or min_p):
            raise InputError("Greedy decoding ignores top_p, top_k and min_p. Give a temperature.")
        room, prompts = max_new_tokens or LEAST_DEFAULT_LIMIT, prompts_in(prompts)
        if any(isinstance(p, Prompt) and p.tools and is_ids(p.content) for p in prompts):
            raise InputError("Token ids are used exactly as given, so no tools can be added.")
        openings = [
            open_prompt(self._network, self._codec, prompt, f"Prompt {index}", room)
            for index, prompt in enumerate(prompts)
        ]
        requests = [
            Request(opening, sample, own_edits)
            for opening, own_edits in zip(openings, edits_by_row(edits, len(openings)), strict=True)
            for sample in range(samples)
        ]
        limit = max_new_tokens or self.engine.token_limit(
            [len(opening.ids) for opening in openings]
        )
        stops = Stops(limit, self._stop_ids, [stop] if isinstance(stop, str) else stop)
        job = Generation(
            self._network, self._codec, sampling, seed, stops, capture, watcher or _watcher
        )
        return job.run(requests, batch_size, on_finish, checkpoint)

    def write_on(
        self,
        traces: Trace | Sequence[Trace],
        max_new_tokens: int | None = None,
        *,
        capture: str | Sequence[str] | None = None,
        edits: Edits = None,
        batch_size: int | None = None,
        **generation: Any,
    ) -> list[Trace]:
        """Let the traces that reached their token limit go on, up to a higher one.

        The others are returned as they are. `max_new_tokens` counts the whole turn. Each trace
        goes on with the seed, sampling, edits and captures that it had, so in float32 it gets the
        ids of a fresh run at the new limit. For traces from elsewhere, give `temperature`, `seed`
        and the like.
        """
        at_least(1, max_new_tokens=max_new_tokens, batch_size=batch_size)
        traces = many(traces)
        cut = [index for index, trace in enumerate(traces) if trace.stop_reason == "length"]
        limit = max_new_tokens or self.engine.token_limit([len(traces[i].prompt_ids) for i in cut])
        each = edits_by_row(edits, len(traces))
        alike: dict[tuple[Any, ...], dict[int, Request]] = defaultdict(dict)
        for index in cut:
            trace = traces[index]
            prompt = Begun(trace.prompt_ids, trace.case, trace.turns[:-1], edits=trace.edits)
            opening = open_prompt(self._network, self._codec, prompt, f"Trace {trace.id}", limit)
            opening = replace(opening, results=trace.turns[-1].results)
            sampling, seed, stop = generation_of(trace, generation, limit)
            names = trace.activations if capture is None else capture
            settings = sampling, seed, stop, (names,) if isinstance(names, str) else tuple(names)
            settled = 1 + max((p for edit in trace.edits for p in edit.exceptions), default=0)
            draft = Draft(trace, len(trace.ids), settled)
            alike[settings][index] = Request(opening, trace.sample, each[index], draft)
        for (sampling, seed, stop, names), requests in alike.items():
            stops = Stops(limit, self._stop_ids, stop)
            job = Generation(self._network, self._codec, sampling, seed, stops, names)
            written = job.run(list(requests.values()), batch_size)
            for index, trace in zip(requests, written, strict=True):
                old = traces[index]
                context = {key: kept for key, kept in old.context.items() if key != "completion"}
                traces[index] = replace(trace, earlier=old.earlier, context=context)
        return traces

    def with_template(
        self, template_options: Mapping[str, Any], reasoning: Sequence[str] | None = None
    ) -> "Model":
        """Return a model on the same weights, with other template options and reasoning markers."""
        other = copy(self)
        other._codec = Codec(self.tokenizer, template_options, reasoning)
        other.engine = Engine(self._network, other._codec, self.name, self.revision, self._advised)
        return other

    _prompted = with_template

    def make_trace(self, prompt: Any, completion: Any, *, truncated: bool = False) -> Trace:
        """A trace of a completion written elsewhere, as text or as ids. The model is not run.

        `truncated` says that it was cut off at a token limit.
        """
        text = isinstance(completion, str)
        ids = self._codec.continuation(str(completion)) if text else token_ids(completion)
        opening = open_prompt(self._network, self._codec, prompt, "The prompt")
        self._network.check_ids([*opening.ids, *ids], "The prompt with its completion")
        row = Row(self._codec, opening, 0, Captures((), {}), Stops(0, self._stop_ids))
        row.ids.extend(ids[:-1])
        for last in ids[-1:]:
            row.append(last)
        row.stop_reason = "length" if truncated else row.stop_reason
        return replace(row.trace(), edits=opening.edits)

    def follow_up(self, trace: Trace, messages: str | Sequence[Message]) -> Prompt:
        """A prompt that goes on from a trace, so that the next trace has one more turn.

        Earlier turns keep their ids, reasoning included, where a chat template might drop it.
        The trace's edits go on too.
        """
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        last = trace.turns[-1]
        stop = last.stop - (trace.stop_reason == "stop_token")
        ids = [*trace.ids[:stop], *self._codec.between_turns(messages)]
        turns = (*trace.turns[:-1], replace(last, stop=stop))
        results = self._codec.results_in([*ANY_TURN, *messages])
        return Begun(ids, trace.case, turns, edits=trace.edits, results=results)

    def replay(
        self,
        traces: Trace | Sequence[Trace],
        capture: str | Sequence[str],
        *,
        edits: Edits = None,
        chunk_size: int = CHUNK,
        on_finish: OnFinish | None = None,
    ) -> list[Trace]:
        """The same traces with the activations of a new run, made `chunk_size` tokens at a time.

        If `edits` are given, the traces that are returned have them in place of their own.
        """
        traces, captures = many(traces), Captures.parse(capture, self.n_layers)
        if chunk_size < 1 or not captures.sites:
            raise InputError("replay needs a site to capture, and a chunk_size of at least 1.")
        placements = place_on(self._network, traces, edits)
        if edits is not None:
            pairs = list(zip(placements, traces, strict=True))
            check_fired([(own, len(trace.ids)) for own, trace in pairs])
            traces = [trace.with_edits(map(as_kept, own)) for own, trace in pairs]
        runs = scoring.replay(self._network, traces, captures, placements, chunk_size)
        return [handled(replace(t, activations=next(runs)), on_finish) for t in traces]

    def logits(
        self, trace: Trace, positions: Collection[int] | None = None, *, edits: Edits = None
    ) -> Float[Tensor, "position vocab"]:
        """The logits that follow each of `positions`; by default every one, which is large."""
        length = len(trace.ids)
        wanted = list(range(length) if positions is None else positions)
        if not wanted or not -length <= min(wanted) <= max(wanted) < length:
            raise InputError(f"Give some positions from 0 to {length - 1}.")
        (placements,) = place_on(self._network, [trace], edits)
        check_fired([] if edits is None else [(placements, length)])
        return scoring.logits_at(self._network, trace.ids, [p % length for p in wanted], placements)

    def read_answers(
        self,
        traces: Trace | Sequence[Trace],
        answers: Sequence[str] | None = None,
        *,
        steps: Any = "end",
        cue: str | None = None,
        edits: Edits = None,
    ) -> list[Readout]:
        """Close the reasoning after some steps, give a cue, and score `answers` (or the letters).

        `steps` is "end", "all", step counts, or one list of counts a trace. Each trace is run
        once however many steps are read. The cue stands in for the answer span, so an edit on
        "answer", "generated" or "all" acts on it too.
        """
        traces = many(traces)
        requests = plan_readouts(self._codec, traces, answers, steps, cue)
        placements = place_on(self._network, traces, edits)
        return read_out(self._network, requests, placements, given=edits is not None)

    def force_answers(
        self,
        traces: Trace | Sequence[Trace],
        states: Collection[str] = ("truncated", "unparsed"),
        *,
        cue: str | None = None,
        edits: Edits = None,
    ) -> list[Trace]:
        """Give the traces whose answer is in one of `states` an answer, marked as forced.

        It is the likeliest option after the cue or, with no options, a short greedy reply to it.
        A trace gets none if its options together have under a tenth of the probability there.
        """
        for state in set(states) - {"truncated", "unparsed"}:
            raise unknown("answer state to force", state, ("truncated", "unparsed"))
        traces = many(traces)
        each = zip(traces, edits_by_row(edits, len(traces)), strict=True)
        run = [trace if given is None else trace.with_edits(given) for trace, given in each]
        lacking = {i: trace for i, trace in enumerate(run) if trace.answer.state in states}
        choices = {i: trace for i, trace in lacking.items() if trace.case and trace.case.options}
        free = {i: trace for i, trace in lacking.items() if i not in choices}
        readouts = self.read_answers(list(choices.values()), cue=cue)
        replies = self._replies([(trace, None) for trace in free.values()], cue)
        values = [readout.best[0] for readout in readouts]
        for trace, reply in zip(free.values(), replies, strict=True):
            values.append(read_reply(reply.text, cue or default_cue(trace.case), reply.truncated))
        for index, value in zip([*choices, *free], values, strict=True):
            if value is not None:
                traces[index] = replace(traces[index], answer=Answer(value, "forced"))
        return traces

    def thought_positions(self, trace: Trace) -> list[int]:
        """Where the input is a continuous thought, which `blocks.0.hook_resid_pre` then holds."""
        token = self._network.thoughts.token
        return [position for position, own in enumerate(trace.ids) if own == token]

    def activation_cache(self, trace: Trace) -> Any:
        """A TransformerLens ActivationCache of the sites that the trace holds at every position.

        If it holds none, it is replayed for the five sites of every layer.
        """
        whole = {key: trace.activations[key] for key in trace.activations if "@" not in key}
        if not whole:
            (trace,) = self.replay(trace, [f"blocks.*.hook_{kind}" for kind in KINDS])
            whole = dict(trace.activations)
        if self._network.learned_positions:
            self._network.thoughts.refuse(trace.ids, "With learned positions, an ActivationCache")
        table = self.module.get_input_embeddings() if self._network.learned_positions else None
        return bridge.activation_cache(self.bridge, whole, trace.ids, table)

    def _replies(self, *args: Any) -> list[Reply]:
        return self.engine.short_replies(*args)

    @property
    def _stop_ids(self) -> frozenset[int]:
        return self.engine.stop_ids
