"""Where a study's traces come from: sampled here from prompts, or imported and replayed."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Any

from cotinterp.engine import facts
from cotinterp.engine.model import Model, OnFinish
from cotinterp.errors import InputError
from cotinterp.studies.config import Config
from cotinterp.studies.estimate import Size
from cotinterp.studies.prompting import into_shards, study_prompts
from cotinterp.tasks.transcripts import Transcript, read_transcripts
from cotinterp.traces.case import Prompt
from cotinterp.traces.trace import Trace


@dataclass(frozen=True)
class Setup:
    """A config, with what it leaves to the model filled in."""

    config: Config
    model: Model
    sampling: Mapping[str, Any]
    capture: Sequence[str]


class Sampled:
    activity = "reasoning"
    notes: Sequence[str] = ()

    def __init__(self, config: Config) -> None:
        self.sets = study_prompts(config)
        self.digest = _digest(prompt for prompts in self.sets for prompt in prompts)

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

    def shards(self, setup: Setup) -> Sequence[Sequence[Prompt]]:
        return into_shards(self.sets, setup.sampling["samples"], setup.config.shard_size)

    def sizes(self, setup: Setup, prompts: Sequence[Prompt]) -> list[Size]:
        new = setup.config.generation.max_new_tokens
        lengths = [facts.prompt_length(setup.model, prompt, new) for prompt in prompts]
        return [Size(length, new) for length in lengths] * setup.sampling["samples"]

    def produce(self, setup: Setup, prompts: Sequence[Prompt], on_finish: OnFinish) -> list[Trace]:
        generation = setup.config.generation
        return setup.model.generate(
            prompts,
            generation.max_new_tokens,
            seed=setup.config.seed,
            batch_size=generation.batch_size,
            capture=setup.capture,
            stop=generation.stop,
            on_finish=on_finish,
            **setup.sampling,
        )


class Imported:
    activity = "replaying"

    def __init__(self, config: Config) -> None:
        if config.questions or config.tasks.arithmetic:
            raise InputError("A config takes either transcripts, or questions and tasks.")
        self.transcripts = read_transcripts(config.transcripts or "", config.limit)
        self.digest = _digest(replace(line, place="") for line in self.transcripts)
        doubts = {
            "had no token_ids, so their text was encoded again and may not be the ids that were "
            "sampled": sum(line.token_ids is None for line in self.transcripts),
            "had neither prompt_token_ids nor messages, so their prompt was put together from the "
            "question and may not be what the model saw": sum(t.rebuilt for t in self.transcripts),
        }
        total = len(self.transcripts)
        self.notes = [f"{n} of {total} transcripts {doubt}." for doubt, n in doubts.items() if n]

    def sampling(self, config: Config, model: Model) -> dict[str, Any]:
        return {}

    def shards(self, setup: Setup) -> Sequence[Sequence[Transcript]]:
        size = setup.config.shard_size
        return [self.transcripts[at : at + size] for at in range(0, len(self.transcripts), size)]

    def sizes(self, setup: Setup, transcripts: Sequence[Transcript]) -> list[Size]:
        traces = (_trace(setup.model, line) for line in transcripts)
        return [Size(len(trace.prompt_ids), len(trace.generated_ids)) for trace in traces]

    def produce(
        self, setup: Setup, transcripts: Sequence[Transcript], on_finish: OnFinish
    ) -> list[Trace]:
        traces = [_trace(setup.model, line) for line in transcripts]
        return setup.model.replay(traces, setup.capture, on_finish=on_finish)


def source_of(config: Config) -> Sampled | Imported:
    return Sampled(config) if config.transcripts is None else Imported(config)


def _trace(model: Model, line: Transcript) -> Trace:
    written = line.completion if line.token_ids is None else line.token_ids
    try:
        trace = model.make_trace(line.prompt, written, truncated=line.truncated)
    except InputError as error:
        raise InputError(f"{line.place}: {error}") from error
    if line.token_ids is not None and not facts.spells(model, line.token_ids, line.completion):
        raise InputError(
            f"{line.place}: its token_ids read {trace.completion[:60]!r}, which is not its "
            f"completion. Were they made by the tokenizer of {model.name}?"
        )
    if facts.is_padded(model, trace.generated_ids):
        raise InputError(f"{line.place}: it goes on after a stop token. Remove any padding.")
    return replace(trace, sample=line.sample)


def _digest(records: Iterable[Any]) -> str:
    """Changes if any question, hint, answer or transcript does."""
    total = sha256()
    for record in records:
        total.update(json.dumps(record, default=vars, sort_keys=True).encode())
    return total.hexdigest()[:16]
