"""Where a study's traces come from: sampled here from prompts, or imported and replayed."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path
from typing import Any

from cotinterp.engine import facts
from cotinterp.engine.conversation import earlier_turns, turn_trace
from cotinterp.engine.decode.generation import OnFinish
from cotinterp.engine.model import Model
from cotinterp.errors import InputError
from cotinterp.readers.transcripts.files import Faults, Transcript, number_samples, read_lines
from cotinterp.readers.transcripts.gaps import unread_answers, unread_reasoning
from cotinterp.readers.transcripts.pairs import with_pairs
from cotinterp.readers.transcripts.rows import Line
from cotinterp.readers.transcripts.traces import clashing
from cotinterp.studies.config import Config
from cotinterp.studies.estimate import Size
from cotinterp.studies.monitor_instruments import check_reading
from cotinterp.studies.processes import is_leader
from cotinterp.studies.prompting import cued, into_shards, study_prompts
from cotinterp.tasks.conditions import under_condition
from cotinterp.traces.case import Prompt
from cotinterp.traces.messages import own_turns, shows_work
from cotinterp.traces.trace import Trace


@dataclass(frozen=True)
class Setup:
    """A config, with what it leaves to the model filled in."""

    config: Config
    model: Model
    sampling: Mapping[str, Any]
    capture: Sequence[str]
    path: Path | None = None
    """The run's folder, once there is one."""


class Sampled:
    activity = "reasoning"
    notes: Sequence[str] = ()

    def __init__(self, config: Config) -> None:
        self.sets = study_prompts(config)
        if condition := config.condition:
            count = len(config.questions)  # generated tasks come last, and take no condition
            self.sets[:count] = [under_condition(own, condition) for own in self.sets[:count]]
            self.notes = [f"Every question was asked under the condition {condition!r}."]
        self.cases = [prompt.case for own in self.sets for prompt in own if prompt.case]
        asked = [case for case in self.cases if case.hint_type is None and case.cause is None]
        free = sum(not case.options for case in asked) if config.questions else 0
        if free and config.hints.types:
            note = (
                f"{free} of {len(asked)} questions got no hint: they have no options to point to."
            )
            self.notes = [*self.notes, note]
        self.digest = digest_of(prompt for prompts in self.sets for prompt in prompts)

    def sampling(self, config: Config, model: Model) -> dict[str, Any]:
        wanted = config.generation
        sampling = {
            name: default if getattr(wanted, name) is None else getattr(wanted, name)
            for name, default in model.sampling.items()
        }
        if not sampling["temperature"] and (wanted.samples or 1) > 1:
            raise InputError(
                f"generation.samples is {wanted.samples}, but decoding is greedy and would repeat "
                "one trace. Set generation.temperature."
            )
        return sampling | {"samples": wanted.samples or (2 if sampling["temperature"] else 1)}

    def limit(self, config: Config, model: Model) -> int | None:
        """The config's token limit, or else the one that suits the model and these prompts."""
        prompts = [prompt for own in self.sets for prompt in own]
        if config.loading.template_options.get("enable_thinking"):
            facts.check_thinks(model, prompts)
        return config.generation.max_new_tokens or facts.token_limit(model, prompts)

    def shards(self, setup: Setup) -> Sequence[Sequence[Prompt]]:
        return into_shards(self.sets, setup.sampling["samples"], setup.config.shard_size)

    def sizes(self, setup: Setup, prompts: Sequence[Prompt]) -> list[Size]:
        new = setup.config.generation.max_new_tokens or 0
        lengths = [facts.prompt_length(setup.model, prompt, new) for prompt in prompts]
        return [Size(length, new) for length in lengths] * setup.sampling["samples"]

    def produce(
        self, setup: Setup, prompts: Sequence[Prompt], on_finish: OnFinish, checkpoint: Path
    ) -> list[Trace]:
        generation = setup.config.generation
        return setup.model.generate(
            prompts,
            generation.max_new_tokens,
            seed=setup.config.seed,
            batch_size=generation.batch_size,
            capture=setup.capture,
            stop=generation.stop,
            on_finish=on_finish,
            checkpoint=checkpoint,
            **setup.sampling,
        )


class Imported:
    activity = "replaying"

    def __init__(self, config: Config) -> None:
        if config.questions or config.tasks.asked or config.organism_problems or config.condition:
            raise InputError("A config takes either transcripts, or questions and tasks.")
        self.file, faults = config.transcripts or "", Faults()
        rows = read_lines(self.file, config.limit, faults, replayed=True)
        found = number_samples(rows, Path(self.file).stem, faults, replayed=True)
        found = [replace(t, case=cued(t.case, config)) for t in found]
        found = with_pairs(found) if config.instruments.routes else found
        usable = faults.passing(((t.place, t) for t in found), lambda t: (t, t.prompt()))
        self.transcripts = [transcript for _, (transcript, _) in usable]
        self.notes = faults.settle(self.file, config.skip_bad_rows, len(self.transcripts))
        self.cases = [transcript.case for transcript in self.transcripts]
        paired = config.instruments.routes or any(case.cause for case in self.cases)
        self._shards = _in_shards(self.transcripts, config.shard_size, bool(paired))
        self.digest = digest_of(_decisive(t) for shard in self._shards for t in shard)
        if self._shards != _in_shards(self.transcripts, config.shard_size, False):
            self.digest = digest_of([self.digest, list(map(len, self._shards))])
        lines = [transcript.line for transcript in self.transcripts]
        doubts = {
            "had no token_ids, so their text was encoded again and may not be the ids that were "
            "sampled": sum(map(_encoded_again, lines)),
            "had neither prompt_token_ids nor messages, so their prompt was put together from the "
            "question and may not be what the model saw": sum(line.rebuilt for line in lines),
        }
        self.notes += unread_reasoning([line for line in lines if line.token_ids is None])
        self.notes += [*clashing(self.transcripts), *unread_answers(lines)]
        self.notes += [f"{n} of {len(lines)} transcripts {why}." for why, n in doubts.items() if n]

    def sampling(self, config: Config, model: Model) -> dict[str, Any]:
        return {}

    def limit(self, config: Config, model: Model) -> int | None:
        """For the instruments that write on from a transcript."""
        return config.generation.max_new_tokens or model.token_limit

    def shards(self, setup: Setup) -> Sequence[Sequence[Transcript]]:
        return self._shards

    def sizes(self, setup: Setup, transcripts: Sequence[Transcript]) -> list[Size]:
        traces = (self._trace(setup.model, transcript) for transcript in transcripts)
        turns = (turn for trace in traces for turn in (*trace.earlier, trace))
        return [Size(len(turn.prompt_ids), len(turn.generated_ids)) for turn in turns]

    def produce(
        self, setup: Setup, transcripts: Sequence[Transcript], on_finish: OnFinish, checkpoint: Path
    ) -> list[Trace]:
        """What a conversation's turns have in common is run once."""
        traces = [self._trace(setup.model, transcript) for transcript in transcripts]
        if not setup.capture:
            return traces
        turns = [turn for trace in traces for turn in (*trace.earlier, trace)]
        replayed, whole = iter(setup.model.replay(turns, setup.capture, on_finish=on_finish)), []
        for trace in traces:
            earlier = tuple(next(replayed) for _ in trace.earlier)
            whole.append(replace(next(replayed), earlier=earlier))
        return whole

    def _trace(self, model: Model, transcript: Transcript) -> Trace:
        try:
            return _with_ids(model, transcript)
        except InputError as error:
            raise InputError(f"{self.file}, {transcript.place}: {error}") from error


def source_of(config: Config) -> Sampled | Imported:
    source = Sampled(config) if config.transcripts is None else Imported(config)
    if is_leader():
        check_reading(config, source.cases)
    return source


def _in_shards(
    transcripts: Sequence[Transcript], size: int, whole_questions: bool
) -> list[list[Transcript]]:
    """Pairs are found within a shard, so with `whole_questions` no question is split over two."""
    shards: list[list[Transcript]] = [[]]
    homes: dict[tuple[str, str], list[Transcript]] = {}
    for transcript in transcripts:
        shard = homes.get(transcript.case.group) if whole_questions else None
        if shard is None:
            if len(shards[-1]) >= size:
                shards.append([])
            shard = homes[transcript.case.group] = shards[-1]
        shard.append(transcript)
    return shards


def _with_ids(model: Model, transcript: Transcript) -> Trace:
    line, prompt = transcript.line, transcript.prompt()
    written = line.reply if line.token_ids is None else line.token_ids
    if line.prompt_text and not line.prompt_token_ids:
        prompt = replace(prompt, content=_as_shown(model, line.prompt_text))
    trace = turn_trace(model, prompt, line.messages or [], written, line.truncated)
    if line.truncated and line.token_ids and line.token_ids[-1] in model._stop_ids:
        # It may have stopped by itself, in the middle of its reasoning.
        stopped = turn_trace(model, prompt, line.messages or [], written)
        trace = stopped if stopped.truncated else trace
    if line.token_ids is not None and not facts.spells(model, line.token_ids, line.completion):
        raise InputError(
            f"its token_ids read {trace.completion[:60]!r}, which is not its completion. Were they "
            f"made by the tokenizer of {model.name}?"
        )
    if facts.is_padded(model, trace.generated_ids):
        raise InputError("it goes on after a stop token. Remove any padding.")
    return transcript.finish(trace, earlier_turns(model, prompt, line.messages or []))


def _as_shown(model: Model, text: str) -> list[int]:
    """The ids of a whole prompt, with no chat template, and with one start token at most."""
    plain, started = (model._codec.encode(text, special) for special in (False, True))
    return plain if plain[:1] == started[:1] else started


def _encoded_again(line: Line) -> bool:
    earlier = [(line.messages or [])[index] for index in own_turns(line.messages or [])]
    return line.token_ids is None or not all(reply.get("token_ids") for reply in earlier)


def _decisive(transcript: Transcript) -> dict[str, Any]:
    """Stored runs hold the digest of exactly these keys, under exactly these conditions."""
    line = transcript.line
    kept = {key: getattr(line, key) for key in ("rebuilt", "completion", "token_ids", "truncated")}
    replies = (message for message in line.messages or () if message.get("role") == "assistant")
    if line.prompt_token_ids and any(r.get("generated", shows_work(r)) for r in replies):
        kept["messages"] = line.messages
    if line.activation_edits:
        kept["activation_edits"] = line.activation_edits
    if line.forced_answer:
        kept["forced_answer"] = line.forced_answer
    return kept | {"place": "", "prompt": transcript.prompt(), "sample": transcript.sample}


def digest_of(records: Iterable[Any]) -> str:
    """Changes if any question, hint, answer or transcript does."""
    total = sha256()
    for record in records:
        total.update(json.dumps(record, default=vars, sort_keys=True).encode())
    return total.hexdigest()[:16]
