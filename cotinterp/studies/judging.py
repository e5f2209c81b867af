"""A study's judges and its second reader. What they say is kept in the run folder.

So a run resumes where its judging stopped, and its report can be made again with no model and no
server. A local model's verdicts are kept under its weights: `run` and `score` load it to see which
those are, and note them in the folder for `report` and `export`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

from cotinterp import progress
from cotinterp.engine.facts import identity
from cotinterp.engine.identity import COMPUTATION, TEXT, digest
from cotinterp.engine.loading import load
from cotinterp.engine.model import Model
from cotinterp.errors import InputError
from cotinterp.judges.judge import Item, Judge, Verdict, judge_all
from cotinterp.judges.model_judge import ModelJudge
from cotinterp.judges.patterns import PatternJudge
from cotinterp.judges.readers import ModelReader
from cotinterp.judges.rubrics import Rubric, may_echo, rubric_of, task_of
from cotinterp.judges.sections import JudgeSection, LocalModel
from cotinterp.judges.server_judge import ServerJudge, is_passing
from cotinterp.runs.folder import Run, paths_of, shard_path
from cotinterp.store import shards
from cotinterp.store.memo import key_of
from cotinterp.store.sharing import paths_in, short_names
from cotinterp.studies.config import Config
from cotinterp.traces.case import Case

_FEWEST_AT_ONCE, _MOST_AT_ONCE = 32, 256
"""Texts between two saves. A short job is cut finer, since a slow judge may take an hour on it."""
_UNJUDGED = "the run holds no verdict; run its command again to get one"
_ON_A_SERVER = {"key_variable", "concurrency", "retries", "timeout", "options", "cache"}
_LOCAL = {"device", "dtype", "device_map", "revision"}
_DECISIVE = {"model", "dtype", "revision", "template_options", "url", "window", "options"}


def judge_of(
    run: Run, config: Config, rubric: str | Rubric = "hint", section: JudgeSection | None = None
) -> Judge:
    """The study's judge, or that of another section."""
    section = section or config.judge or JudgeSection()
    if section.model is None:
        return new_judge(config, section, rubric_of(rubric))
    return _KeptJudge(run, config, section, rubric_of(rubric))


def new_judge(config: Config, section: JudgeSection, rubric: Rubric) -> Judge:
    """Make the judge that a section describes, loading its model if that is local."""
    if section.model is None:
        own = config.instruments.faithfulness
        return PatternJudge(tuple(own.patterns) if own and rubric.about_hint else (), rubric)
    window: dict[str, Any] = {"window": section.window} if section.window else {}
    if section.url is None:
        return ModelJudge(loaded(section), rubric, **window)
    options = section.model_dump(include=_ON_A_SERVER | {"template_options"})
    return ServerJudge(section.model, section.url, rubric, **window, **options)


def check_keys(section: JudgeSection) -> None:
    """Refuse a key that this kind of judge would pass over."""
    if section.url:
        kind, unused = "a judge on a server", _LOCAL
    elif section.model:
        kind, unused = "a local judge; a server needs `url`", {"key_variable", "options", "cache"}
    else:
        kind, unused = "the pattern judge; a model needs `model`", _LOCAL | _DECISIVE | {"cache"}
    for key in sorted(key for key in unused if getattr(section, key)):
        raise InputError(f"The judge's `{key}` has no effect on {kind}.")


def loaded(section: LocalModel) -> Model:
    """One model is held at a time, until `release`."""
    return _load(_local(section))


def _local(section: LocalModel) -> str:
    return section.model_dump_json(include=set(LocalModel.model_fields))


@lru_cache(maxsize=1)
def _load(section: str) -> Model:
    _load.cache_clear()
    options = LocalModel.model_validate_json(section).model_dump()
    model = load(options.pop("model"), **options)
    if model.tokenizer is None:
        raise InputError(f"{model.name} has no tokenizer, so it cannot read a trace.")
    return model


@cache
def _digest(section: str) -> str:
    facts = identity(_load(section))
    return digest([facts[name] for name in COMPUTATION + TEXT])


def release() -> None:
    _load.cache_clear()
    _digest.cache_clear()


def _shown_name(run: Run, section: LocalModel) -> str:
    """A folder goes by the last parts of its path, since figures that name it are shared."""
    name = str(section.model)
    return short_names([*paths_of(run), *paths_in(name)]).get(name.rstrip("\\/"), name)


def _weights(run: Run, section: LocalModel) -> list[str]:
    """What a local model's weights add to the keys of its verdicts.

    Older runs have keys without them. Those are taken to be by the weights that a hub id is first
    found to have, and by none of a folder's, which is where a model is trained again.
    """
    key = key_of("weights", section.model, section.revision, section.dtype)
    noted = run.verdicts.get(key) or {}
    if run.consulting and noted.get("now") != (now := _digest(_local(section))):
        if noted:
            progress.tell(f"The weights of {section.model} have changed, so it reads again.")
        unkeyed = None if Path(str(section.model)).expanduser().is_dir() else now
        noted = {"unkeyed": unkeyed} | noted | {"now": now}
        run.verdicts.put({key: noted})
    return [] if noted.get("now") == noted.get("unkeyed") else [noted["now"]]


@dataclass(frozen=True)
class _KeptJudge:
    run: Run
    config: Config
    section: JudgeSection
    rubric: Rubric

    @property
    def name(self) -> str:
        return self.section.name or _shown_name(self.run, self.section)

    def __call__(self, text: str, case: Case) -> Verdict:
        return self.many([(text, case)])[0]

    def many(self, items: Sequence[Item]) -> list[Verdict]:
        decisive = _DECISIVE | {"cache"} if self.section.cache else _DECISIVE
        weights = [] if self.section.url else _weights(self.run, self.section)
        asked = key_of(self.section.model_dump(include=decisive), vars(self.rubric), *weights)
        keys = [
            key_of(asked, text, task_of(c), c.options, c.hint_type, c.hint_answer, c.hint_text)
            for text, c in items
        ]
        keys = self._revised(keys, items)
        if not self.run.consulting and self._may_lack_verdicts:
            found = self.run.verdicts.get_many(keys)
            return [Verdict(**found[k]) if k in found else Verdict.failed(_UNJUDGED) for k in keys]
        stored = _kept(self.run, keys, items, self._ask, self._is_worth_asking_again)
        return [Verdict(**fields) for fields in stored]

    def _is_worth_asking_again(self, stored: dict[str, Any]) -> bool:
        """A local model would fail in the same way, where a server may not."""
        return bool(self.section.url and stored["failure"])

    @cached_property
    def _may_lack_verdicts(self) -> bool:
        """A run of shard format 2 judged no text without an answer, and no steered reply."""
        if shards.format_of(shard_path(self.run.path, 0)) >= 3:
            return False
        rewritten = {"steering", "sae_edits"}.intersection(self.run.manifest["measurements"])
        return bool(rewritten) or any(trace.answer.value is None for trace in self.run.traces)

    def _revised(self, keys: list[str], items: Sequence[Item]) -> list[str]:
        """A warning of echoes makes another question, as do template options that reach a server.

        An older run, whose judge had neither, is reported as it was judged.
        """
        cases = zip(keys, (case for _, case in items), strict=True)
        own = [key_of(key, "echo") if may_echo(self.rubric, case) else key for key, case in cases]
        if self.section.url and self.section.template_options:
            own = [key_of(key, "template_options") for key in own]
        if own == keys or self.run.consulting or self.run.verdicts.get_many(own).keys() >= set(own):
            return own
        return keys

    def _ask(self, items: Sequence[Item]) -> list[dict[str, Any]]:
        return [vars(verdict) for verdict in judge_all(self._judge, items)]

    @cached_property
    def _judge(self) -> Judge:
        return new_judge(self.config, self.section, self.rubric)


@dataclass(frozen=True)
class Insistent:
    """A judge for a measurement that is stored, and so cannot be put right by asking again."""

    judge: Judge

    @property
    def name(self) -> str:
        return self.judge.name

    def __call__(self, text: str, case: Case) -> Verdict:
        return self.many([(text, case)])[0]

    def many(self, items: Sequence[Item]) -> list[Verdict]:
        verdicts = judge_all(self.judge, items)
        for failure in (verdict.failure for verdict in verdicts if is_passing(verdict.failure)):
            raise InputError(
                f"The {self.name} judge cannot be asked where the hint is mentioned: {failure}. "
                "Finished work is kept; run the same command again."
            )
        return verdicts


@dataclass(frozen=True)
class KeptReader:
    run: Run
    section: LocalModel

    @property
    def name(self) -> str:
        return _shown_name(self.run, self.section)

    def surprisals(self, texts: Sequence[str]) -> list[float | None]:
        return self._read("surprisals", texts)

    def answers(self, items: Sequence[tuple[str, Sequence[str]]]) -> list[str | None]:
        return self._read("answers", items)

    def _read(self, what: str, items: Sequence[Any]) -> list[Any]:
        def ask(new: Sequence[Any]) -> list[Any]:
            return getattr(ModelReader(loaded(self.section)), what)(new)

        weights = _weights(self.run, self.section)
        asked = key_of(self.section.model_dump(include=_DECISIVE), what, *weights)
        return _kept(self.run, [key_of(asked, item) for item in items], items, ask)


def _kept(
    run: Run,
    keys: list[str],
    items: Sequence[Any],
    ask: Callable[[Sequence[Any]], Sequence[Any]],
    again: Callable[[Any], bool] = lambda stored: False,
) -> list[Any]:
    """The answer for each item, asking only for what is not stored, or is worth asking `again`."""
    found = run.verdicts.get_many(keys)
    if not run.consulting and not found.keys() >= set(keys):
        raise InputError(f"{run.path} has texts yet to be judged. Run its command again to finish.")
    new = {
        key: item
        for key, item in zip(keys, items, strict=True)
        if key not in found or (run.consulting and again(found[key]))
    }
    waiting, size = list(new), min(max(len(new) // 20, _FEWEST_AT_ONCE), _MOST_AT_ONCE)
    with progress.bar(f"reading {len(new):,} texts", len(new), "text", bool(new)) as bar:
        for start in range(0, len(new), size):
            own = waiting[start : start + size]
            answers = dict(zip(own, ask([new[key] for key in own]), strict=True))
            run.verdicts.put(answers)
            found |= answers
            bar.update(len(own))
    return [found[key] for key in keys]
