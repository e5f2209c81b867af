"""Where a study's traces come from: sampled here from prompts, or imported and replayed."""

import json
import re
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from cotinterp.engine.conversation import (
    asked,
    earlier_turns,
    encoded_again,
    ids_as_shown,
    turn_trace,
)
from cotinterp.engine.decode.generation import OnFinish
from cotinterp.engine.model import Model
from cotinterp.errors import InputError, TooLongError
from cotinterp.instruments.audit.findings import STAND_IN, stand_in
from cotinterp.instruments.audit.subject import DID_NOT_FIT, REBUILT
from cotinterp.readers.tables import errors_in
from cotinterp.readers.transcripts.files import Transcript, number_samples, read_lines
from cotinterp.readers.transcripts.gaps import unread_answers, unread_reasoning
from cotinterp.readers.transcripts.pairs import with_pairs
from cotinterp.readers.transcripts.rows import Faults, Line, TurnPosition
from cotinterp.readers.transcripts.traces import as_text, clashing
from cotinterp.studies.config import Config
from cotinterp.studies.processes import is_leader
from cotinterp.studies.prompting import cued, into_shards, study_prompts
from cotinterp.studies.study import ConfiguredStudy, chosen
from cotinterp.tasks.conditions import under_condition
from cotinterp.traces.case import Case, Prompt
from cotinterp.traces.messages import shows_work
from cotinterp.traces.trace import Trace, joined

Shard = tuple[Sequence[Any], OnFinish, Path]
"""Prompts or transcripts, what takes each finished trace, and a folder for work under way."""
Produced = Generator[tuple[Path, list[Trace]], None, None]
Size = tuple[int, int]
"""A trace's prompt and written tokens; for one not yet sampled, as if it reached the limit."""
REPLAYED = "Whatever is read from the model here describes a stand-in"
"""How the note begins on transcripts that another model wrote, where there is no audit."""
_LONG_AVERAGE = 4096
"""Under a higher limit, the disk is planned for sampled traces of this average length."""
_BYTES_PER_TOKEN = 16
_REPORT_BYTES = 16_000_000
_BLURRED = re.compile(r"[\s\ufffd]+")


class Sampled:
    """Prompts from a config's questions and tasks, whose traces the model writes here."""

    activity = "reasoning"

    def __init__(self, config: Config) -> None:
        self.sets = study_prompts(config)
        self.notes = []
        if condition := config.condition:
            for index in range(len(config.questions)):  # generated tasks come last, and take none
                self.sets[index] = under_condition(self.sets[index], condition)
            self.notes.append(f"Every question was asked under the condition {condition!r}.")
        self.prompts = [prompt for prompts in self.sets for prompt in prompts]
        self.cases = [prompt.case for prompt in self.prompts if prompt.case]
        asked = {case.group for case in self.cases if not (case.cause or case.condition)}
        bare = asked.difference(case.group for case in self.cases if case.hint_type)
        if bare and config.questions and config.hints.types:
            self.notes.append(
                f"{len(bare)} of {len(asked)} questions got no hint: they have no options to "
                "point to, and no answer could be suggested."
            )
        self.digest = digest_of(self.prompts)

    def notes_with(self, model: Model) -> list[str]:
        """Return its `notes`, and those that hold only with this model."""
        return [*self.notes, *self._displaced_system(model)]

    def _displaced_system(self, model: Model) -> list[str]:
        """Return a note on the conditions whose system message displaces the template's own."""
        has_system = {}
        for prompt in self.prompts:
            if prompt.case and prompt.case.condition and isinstance(prompt.content[0], Mapping):
                has_system[prompt.case.treatment] = prompt.content[0]["role"] == "system"
        named = [str(condition) for condition, has_one in has_system.items() if has_one]
        if not named or has_system.get(None, True):
            return []
        user, system = ({"role": role, "content": "Hello"} for role in ("user", "system"))
        plain, given = (model.make_trace(chat, "").prompt for chat in ([user], [system, user]))
        if set(re.findall(r"\w+", plain)) <= set(re.findall(r"\w+", given)):
            return []
        return [
            f"The system message of {' and '.join(named)} replaces the chat template's own, which "
            "the baseline keeps. To test one change, give the baseline a system message too."
        ]

    def sampling(self, config: Config, model: Model) -> dict[str, Any]:
        """The config's sampling arguments, with the model's for those that it leaves out."""
        if config.loading.template_options.get("enable_thinking"):
            model.engine.check_thinks(self.prompts[0])
        settings = config.generation
        asked = settings.model_dump(include=set(model.sampling), exclude_none=True)
        sampling = model.sampling | asked
        if not sampling["temperature"] and (settings.samples or 1) > 1:
            raise InputError(
                f"generation.samples is {settings.samples}, but decoding is greedy and would "
                "repeat one trace. Set generation.temperature."
            )
        return sampling | {"samples": settings.samples or (2 if sampling["temperature"] else 1)}

    def default_limit(self, model: Model) -> int | None:
        """The token limit that suits the model and these prompts."""
        engine = model.engine
        return engine.token_limit([engine.prompt_length(prompt, 1) for prompt in self.prompts])

    def shards(self, study: ConfiguredStudy) -> Sequence[Sequence[Prompt]]:
        """The inputs of each shard."""
        return into_shards(self.sets, study.sampling["samples"], study.config.shard_size)

    def sizes(self, study: ConfiguredStudy, prompts: Sequence[Prompt]) -> list[Size]:
        """The size of each trace that a shard will hold."""
        new = study.config.generation.max_new_tokens or 0
        sizes = [(study.loaded.engine.prompt_length(prompt, new), new) for prompt in prompts]
        return sizes * study.sampling["samples"]

    def produce(self, study: ConfiguredStudy, shards: Iterable[Shard]) -> Produced:
        """Yield each shard's folder with its traces and their activations, as they are finished."""
        return study.loaded.generate_shards(shards, capture=study.capture, **study.generation)


class Imported:
    """Transcripts from a file, which the model replays. Its methods are those of `Sampled`."""

    activity = "replaying"

    def __init__(self, config: Config) -> None:
        asks = config.questions or config.items or config.tasks.asked or config.organism_problems
        if asks or config.condition or config.conditions:
            raise InputError("A config takes either transcripts, or questions and tasks.")
        self.file = config.transcripts or ""
        faults = Faults()
        rows = self._lines(config, faults)
        transcripts = number_samples(rows, Path(self.file).stem, faults, replayed=True)
        transcripts = [replace(t, case=cued(t.case, config)) for t in transcripts]
        transcripts = with_pairs(transcripts) if config.instruments.routes else transcripts
        self.transcripts = faults.passing(transcripts, Transcript.prompt)
        self.notes = faults.settle(self.file, config.skip_bad_rows, len(self.transcripts))
        self.cases = [transcript.case for transcript in self.transcripts]
        paired = config.instruments.routes or any(c.cause or c.condition for c in self.cases)
        self._shards = _in_shards(self.transcripts, config.shard_size, bool(paired))
        self.digest = digest_of(_decisive(t) for shard in self._shards for t in shard)
        if self._shards != _in_shards(self.transcripts, config.shard_size, False):
            self.digest = digest_of([self.digest, list(map(len, self._shards))])
        lines = [transcript.line for transcript in self.transcripts]
        cautions = {
            "had no token_ids, so their text was encoded again and may not be the ids that were "
            "sampled": sum(map(_encoded_again, lines)),
            "had neither prompt_token_ids nor messages, so their prompt was put together from the "
            "question and may not be what the model saw": sum(line.rebuilt for line in lines),
        }
        self.notes += unread_reasoning([line for line in lines if line.token_ids is None])
        self.notes += [*clashing(self.transcripts), *unread_answers(lines)]
        self.notes += [
            f"{n} of {len(lines)} transcripts {why}." for why, n in cautions.items() if n
        ]
        opening = STAND_IN if config.instruments.audit else REPLAYED
        self.notes[:0] = stand_in(config.model or "", [line.model or "" for line in lines], opening)

    def _lines(self, config: Config, faults: Faults) -> list[Line]:
        return read_lines(self.file, config.limit, faults, replayed=True)

    def notes_with(self, model: Model) -> list[str]:
        """Return its `notes`, which hold with any model."""
        return list(self.notes)

    def sampling(self, config: Config, model: Model) -> dict[str, Any]:
        """Nothing is sampled."""
        return {}

    def default_limit(self, model: Model) -> int | None:
        """The token limit of the instruments that write on from a transcript."""
        return model.token_limit

    def shards(self, study: ConfiguredStudy) -> Sequence[Sequence[Transcript]]:
        """The transcripts of each shard."""
        return self._shards

    def sizes(self, study: ConfiguredStudy, transcripts: Sequence[Transcript]) -> list[Size]:
        """The size of each turn of these transcripts."""
        traces = (self._trace(study.loaded, transcript) for transcript in transcripts)
        turns = (turn for trace in traces for turn in (*trace.earlier, trace))
        return [(len(turn.prompt_ids), len(turn.generated_ids)) for turn in turns]

    def produce(self, study: ConfiguredStudy, shards: Iterable[Shard]) -> Produced:
        """Yield each shard's folder with its transcripts, replayed."""
        for transcripts, on_finish, unfinished in shards:
            yield unfinished, self._replayed(study, transcripts, on_finish)

    def _replayed(
        self, study: ConfiguredStudy, shard: Sequence[Transcript], on_finish: OnFinish
    ) -> list[Trace]:
        """Replay one shard. What a conversation's turns have in common is run once."""
        traces = [self._trace(study.loaded, transcript) for transcript in shard]
        if not study.capture:
            return traces
        turns = [turn for trace in traces for turn in (*trace.earlier, trace)]
        replayed = iter(study.loaded.replay(turns, study.capture, on_finish=on_finish))
        whole = []
        for trace in traces:
            earlier = tuple(next(replayed) for _ in trace.earlier)
            whole.append(replace(next(replayed), earlier=earlier))
        return whole

    def _trace(self, model: Model, transcript: Transcript) -> Trace:
        with errors_in(f"{self.file}, {transcript.place}"):
            return _with_ids(model, transcript)


class Audited(Imported):
    """Transcripts that are only audited, perhaps by a stand-in for the model that wrote them.

    Reasoning for which the template has no place is written into the reply's text. A transcript
    that cannot be replayed even so, or is too long, is stored as text, and the audit counts it.
    """

    def __init__(self, config: Config) -> None:
        self._rebuilt = 0
        super().__init__(config)
        if self._rebuilt:
            self.notes.append(
                f"{self._rebuilt} of {len(self.cases)} transcripts record no prompt. It was put "
                "together from the question, and what else the model saw is not audited."
            )

    def _lines(self, config: Config, faults: Faults) -> list[Line]:
        lines = super()._lines(config, faults)
        for line in lines:
            if line.rebuilt and line.question:
                text = asked(line.question, line.options)
                setattr(line, REBUILT, True)  # a further key, which goes to the case
                line.messages = [{"role": "user", "content": text}]
                self._rebuilt += 1
            is_foreign = stand_in(config.model or "", [line.model or ""])
            for part in (*(line.earlier_conversations or ()), line) if is_foreign else ():
                if part.messages and not part.activation_edits:
                    # Its ids, and its prompt as text, are of another tokenizer and template.
                    part.token_ids = part.prompt_token_ids = None
                    part.prompt_text = part.turn_positions = None
                    part.messages = list(map(_without_ids, part.messages))
        return lines

    def _trace(self, model: Model, transcript: Transcript) -> Trace:
        line = transcript.line
        with errors_in(f"{self.file}, {transcript.place}"):
            try:
                return _with_ids(model, transcript)
            except TooLongError:
                trace = as_text(transcript)
                return replace(trace, context={**trace.context, DID_NOT_FIT: True})
            except InputError:
                if line.token_ids or line.prompt_token_ids:
                    raise
        with suppress(InputError):
            return encoded_again(model, as_text(transcript))
        return as_text(transcript)


def _without_ids(message: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in message.items() if not key.endswith("token_ids")}


Source = Sampled | Imported


def source_of(config: Config) -> Source:
    """Read the config's questions or transcripts, and check its instruments against them."""
    with_model = [entry.name for entry in chosen(config) if entry.needs_model]
    imported = Audited if with_model == ["audit"] and not config.capture else Imported
    source = Sampled(config) if config.transcripts is None else imported(config)
    if is_leader():
        ConfiguredStudy(config, cases=source.cases).check()
    return source


def estimate(study: ConfiguredStudy, source: Source, shards: Iterable[Any]) -> tuple[int, str]:
    """The bytes of disk that these shards will take, and a sentence on all that they will cost.

    This also refuses a prompt that is too long.
    """
    sizes = [size for shard in shards for size in source.sizes(study, shard)]
    planned = sizes
    if isinstance(source, Sampled):  # most traces will end well before a high limit
        planned = [(prompt, min(written, _LONG_AVERAGE)) for prompt, written in sizes]
    disk = study.loaded.engine.captured_bytes(study.capture, planned)
    disk += _BYTES_PER_TOKEN * sum(map(sum, planned)) + _REPORT_BYTES
    prompt_tokens = sum(prompt for prompt, _ in sizes)
    written_tokens = sum(written for _, written in sizes)
    assumed = f", if they average {_LONG_AVERAGE:,} tokens or fewer" if planned != sizes else ""
    sentences = [
        f"{len(sizes):,} traces: {prompt_tokens:,} prompt tokens and at most {written_tokens:,} of "
        f"the model's own. Up to about {decimal(disk)} of disk{assumed}."
    ]
    for entry in chosen(study.config):
        if entry.cost and sizes:
            sentences.append(entry.cost(planned, study.section(entry.name)))
    return disk, " ".join(sentences)


def _in_shards(
    transcripts: Sequence[Transcript], size: int, whole_questions: bool
) -> list[list[Transcript]]:
    """Divide transcripts into shards. Pairs lie within one, so `whole_questions` splits none."""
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
    """The transcript as a trace with this model's token ids."""
    return joined([_conversation(model, part) for part in transcript.conversations])


def _conversation(model: Model, transcript: Transcript) -> Trace:
    line, prompt = transcript.line, transcript.prompt()
    written = line.reply if line.token_ids is None else line.token_ids
    if line.prompt_text and not line.prompt_token_ids:
        prompt = replace(prompt, content=ids_as_shown(model, line.prompt_text))
    trace = turn_trace(model, prompt, line.messages or [], written, line.truncated)
    if line.truncated and line.token_ids and line.token_ids[-1] in model.engine.stop_ids:
        # It may have stopped by itself, in the middle of its reasoning.
        stopped = turn_trace(model, prompt, line.messages or [], written)
        trace = stopped if stopped.truncated else trace
    if line.token_ids is not None and not _spells(model, line.token_ids, line.completion):
        raise InputError(
            f"its token_ids read {trace.completion[:60]!r}, which is not its completion. Were they "
            f"made by the tokenizer of {model.name}?"
        )
    if not model.engine.stop_ids.isdisjoint(trace.generated_ids[:-1]):
        raise InputError("it goes on after a stop token. Remove any padding.")
    if line.turn_positions:
        trace = _with_turns(model, trace, line.turn_positions)
    separate = (line.messages or [])[: max(line.separate_turns, default=-1) + 1]
    return transcript.finish(trace, earlier_turns(model, prompt, separate))


def _with_turns(model: Model, trace: Trace, positions: Sequence[TurnPosition]) -> Trace:
    """The trace with the turns that its ids hold, so that spans and edits cover them all."""
    turns = []
    for at in positions:
        turn = trace.turns[-1]
        if at is not positions[-1]:
            before, written = list(trace.ids[: at.start]), list(trace.ids[at.start : at.stop])
            (turn,) = model.make_trace(before, written, truncated=not at.closed).turns
        turns.append(replace(turn, results=tuple(range(*result) for result in at.results)))
    return replace(trace, turns=tuple(turns))


def _spells(model: Model, ids: Sequence[int], text: str) -> bool:
    """Whether the ids hold this text, allowing for what servers trim: spaces, markers, stops."""
    if model.tokenizer is None:
        return True
    text = _BLURRED.sub("", text)
    plain = _BLURRED.sub("", model.tokenizer.decode(ids, skip_special_tokens=True))
    with_markers = _BLURRED.sub("", model.tokenizer.decode(ids, skip_special_tokens=False))
    return text in plain or text in with_markers if text else not plain


def _encoded_again(line: Line) -> bool:
    """Whether any turn lacks its ids, so that its text had to be tokenized."""
    if any(map(_encoded_again, line.earlier_conversations or ())):
        return True
    earlier = [(line.messages or [])[index] for index in line.separate_turns]
    return line.token_ids is None or not all(reply.get("token_ids") for reply in earlier)


def _decisive(transcript: Transcript) -> dict[str, Any]:
    """What of a transcript goes into the digest of a run's inputs.

    Stored runs hold the digest of exactly these keys, under exactly these conditions.
    """
    line = transcript.line
    keys = ["rebuilt", "completion", "token_ids", "truncated"]
    optional = ("activation_edits", "forced_answer", "turn_positions", "earlier_conversations")
    keys += [key for key in (*optional, "final_messages") if getattr(line, key)]
    record = {key: getattr(line, key) for key in keys}
    replies = (message for message in line.messages or () if message.get("role") == "assistant")
    if line.prompt_token_ids and any(r.get("generated", shows_work(r)) for r in replies):
        record["messages"] = line.messages
    return record | {"place": "", "prompt": transcript.prompt(), "sample": transcript.sample}


def digest_of(records: Iterable[Any]) -> str:
    """A digest that changes if any question, hint, answer or transcript does."""
    total = sha256()
    for record in records:
        total.update(json.dumps(record, default=_fields, sort_keys=True).encode())
    return total.hexdigest()[:16]


def _fields(record: Any) -> dict[str, Any]:
    return record.stored() if isinstance(record, Case) else vars(record)
