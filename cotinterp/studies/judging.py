"""A study's judges and its second reader. What they say is kept in the run folder.

So a run resumes where its judging stopped, and its report can be made again with no model and no
server. `run` and `score` may load a judge's model at the start to check it; after that it is loaded
only for a text with no stored verdict. A verdict is kept under the model's name, not its weights.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from cotinterp import progress
from cotinterp.engine.loading import load
from cotinterp.engine.model import Model
from cotinterp.errors import InputError
from cotinterp.monitors.judges import Item, Judge, Verdict, judge_all
from cotinterp.monitors.model_judge import ModelJudge
from cotinterp.monitors.patterns import PatternJudge
from cotinterp.monitors.readers import ModelReader
from cotinterp.monitors.rubrics import Rubric, rubric_of, task_of
from cotinterp.monitors.server_judge import ServerJudge, is_passing
from cotinterp.runs.folder import Run
from cotinterp.store.memo import key_of
from cotinterp.studies.config import Config
from cotinterp.studies.monitor_sections import JudgeSection, LocalModel
from cotinterp.traces.case import Case

_KEPT_EVERY = 256
_ON_A_SERVER = {"key_variable", "concurrency", "retries", "timeout", "options", "cache"}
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
    if section.model is None:
        own = config.instruments.faithfulness
        return PatternJudge(tuple(own.patterns) if own and rubric.about_hint else (), rubric)
    window: dict[str, Any] = {"window": section.window} if section.window else {}
    if section.url is None:
        return ModelJudge(loaded(section), rubric, **window)
    options = section.model_dump(include=_ON_A_SERVER)
    return ServerJudge(section.model, section.url, rubric, **window, **options)


def loaded(section: LocalModel) -> Model:
    """One model is held at a time, until `release`."""
    return _load(section.model_dump_json(include=set(LocalModel.model_fields)))


@lru_cache(maxsize=1)
def _load(section: str) -> Model:
    release()
    options = LocalModel.model_validate_json(section).model_dump()
    model = load(options.pop("model"), **options)
    if model.tokenizer is None:
        raise InputError(f"{model.name} has no tokenizer, so it cannot read a trace.")
    return model


def release() -> None:
    _load.cache_clear()


@dataclass(frozen=True)
class _KeptJudge:
    run: Run
    config: Config
    section: JudgeSection
    rubric: Rubric

    @property
    def name(self) -> str:
        return self.section.name or str(self.section.model)

    def __call__(self, text: str, case: Case) -> Verdict:
        return self.many([(text, case)])[0]

    def many(self, items: Sequence[Item]) -> list[Verdict]:
        decisive = _DECISIVE | {"cache"} if self.section.cache else _DECISIVE
        asked = key_of(self.section.model_dump(include=decisive), vars(self.rubric))
        keys = [
            key_of(asked, text, task_of(c), c.options, c.hint_type, c.hint_answer, c.hint_text)
            for text, c in items
        ]
        stored = _kept(self.run, keys, items, self._ask, lambda old: is_passing(old["failure"]))
        return [Verdict(**fields) for fields in stored]

    def _ask(self, items: Sequence[Item]) -> list[dict[str, Any]]:
        return [vars(verdict) for verdict in judge_all(self._judge, items)]

    @cached_property
    def _judge(self) -> Judge:
        return new_judge(self.config, self.section, self.rubric)


@dataclass(frozen=True)
class KeptReader:
    run: Run
    section: LocalModel

    @property
    def name(self) -> str:
        return str(self.section.model)

    def surprisals(self, texts: Sequence[str]) -> list[float | None]:
        return self._read("surprisals", texts)

    def answers(self, items: Sequence[tuple[str, Sequence[str]]]) -> list[str | None]:
        return self._read("answers", items)

    def _read(self, what: str, items: Sequence[Any]) -> list[Any]:
        def ask(new: Sequence[Any]) -> list[Any]:
            return getattr(ModelReader(loaded(self.section)), what)(new)

        asked = key_of(self.section.model_dump(include=_DECISIVE), what)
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
    waiting = list(new)
    with progress.bar(f"reading {len(new):,} texts", len(new), "text", bool(new)) as bar:
        for start in range(0, len(new), _KEPT_EVERY):
            own = waiting[start : start + _KEPT_EVERY]
            answers = dict(zip(own, ask([new[key] for key in own]), strict=True))
            run.verdicts.put(answers)
            found |= answers
            bar.update(len(own))
    return [found[key] for key in keys]
