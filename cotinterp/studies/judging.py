"""A study's judges, its outcome and its second reader. What they say is kept in the run folder.

So a run resumes where its judging stopped, and its report can be made again with no model and no
server. A local model's verdicts are kept under its weights: `run` and `score` load it to see which
those are, and note them in the folder for `report` and `export`.

A study that names no judge has its own model judge the hints, if that is fit. That choice, and how
steps are shortlisted, are made when the run begins and stand in its manifest from then on.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from inspect import signature
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from cotinterp import progress
from cotinterp.engine.identity import COMPUTATION, TEXT, digest
from cotinterp.engine.loading import load
from cotinterp.engine.model import Model
from cotinterp.engine.server.client import Client
from cotinterp.engine.server.settings import Server
from cotinterp.errors import InputError, needs
from cotinterp.judges import fitness, interview
from cotinterp.judges.judge import Item, Judge, Verdict, judge_all
from cotinterp.judges.model_judge import ModelJudge
from cotinterp.judges.outcomes import Outcome
from cotinterp.judges.patterns import PatternJudge
from cotinterp.judges.readers import ModelReader
from cotinterp.judges.rubrics import HINT, Rubric, may_echo, task_of
from cotinterp.judges.sections import JUDGES, WORDING, JudgeSection, LocalModel
from cotinterp.judges.server_judge import ServerJudge, is_passing
from cotinterp.judges.shortlist import usable_method
from cotinterp.runs.folder import Run, is_run, open_run, paths_of, shard_path
from cotinterp.store import shards
from cotinterp.store.memo import key_of
from cotinterp.store.sharing import paths_in, short_names
from cotinterp.studies.config import Config
from cotinterp.traces.case import Case
from cotinterp.traces.marks import filed_under
from cotinterp.traces.trace import Trace

_FEWEST_AT_ONCE, _MOST_AT_ONCE = 32, 256
"""Texts between two saves. A short job is cut finer, since a slow judge may take an hour on it."""
_UNJUDGED = Verdict.failed("the run holds no verdict; run its command again to get one")
_ON_A_SERVER = {"key_variable", "concurrency", "retries", "timeout", "options", "cache"}
_LOCAL = {"device", "dtype", "device_map", "revision"}
_DECISIVE = {"model", "dtype", "revision", "template_options", "url", "window", "options"}
_ASKED_OF_PLUGINS: set[tuple[Path, str]] = set()
"""A plugin's code may have changed, so each command asks its judge once again about every text."""
_LENT: dict[str, tuple[Model, JudgeSection | None]] = {}
"""By the section that stands for it: a study's own model, and any server that judges for it."""


def new_judge(section: JudgeSection, rubric: Rubric, patterns: Sequence[str] = ()) -> Judge:
    """Make the judge that a section describes, loading its model if that is local.

    `patterns` are further ones by which the pattern judge finds a hint.
    """
    if section.kind:
        return _plugin_judge(section.kind, section.options, rubric)
    if section.model is None:
        return PatternJudge(tuple(patterns) if rubric.about_hint else (), rubric)
    window: dict[str, Any] = {"window": section.window, "shortlist": section.shortlist}
    _, served = _LENT.get(_local(section), (None, None))
    section = served or section
    if section.url is None:
        return ModelJudge(loaded(section), rubric, **window)
    options = section.model_dump(include=_ON_A_SERVER | {"template_options"})
    return ServerJudge(str(section.model), section.url, rubric, **window, **options)


def _plugin_judge(kind: str, options: Mapping[str, Any], rubric: Rubric) -> Judge:
    make = JUDGES.named(kind)
    if "rubric" in signature(make).parameters:
        options = {**options, "rubric": rubric}
    elif not rubric.about_hint:
        raise InputError(
            f"The judge {kind!r} takes no `rubric`, so it cannot judge {rubric.name!r}."
        )
    try:
        signature(make).bind(**options)
    except TypeError as error:
        raise InputError(f"judge.options do not fit the judge {kind!r}: {error}.") from error
    return make(**options)


def check_judge(section: JudgeSection, rubric: Rubric, patterns: Sequence[str]) -> None:
    """Refuse a key that this kind of judge would pass over, and a server that does not answer."""
    if section.kind:
        kind, unused = "a plugin's judge", _LOCAL | _DECISIVE - {"options"} | {"cache", "shortlist"}
    elif section.url:
        kind, unused = "a judge on a server", _LOCAL
    elif section.model:
        kind, unused = "a local judge; a server needs `url`", {"key_variable", "options", "cache"}
    else:
        kind, unused = "the pattern judge; a model needs `model`", _LOCAL | _DECISIVE
        unused |= {"cache", "shortlist"}
    for key in sorted(unused):
        if getattr(section, key):
            raise InputError(f"The judge's `{key}` has no effect on {kind}.")
    judge = new_judge(section, rubric, patterns)
    if isinstance(judge, ServerJudge) and rubric.about_hint:
        verdict = judge("Two and two make four.", Case("", hint_type="metadata", hint_answer="4"))
        if is_passing(verdict.failure):
            raise InputError(f"The judge at {judge.url} cannot be used: {verdict.failure}.")


def shortlist_facts(config: Config) -> dict[str, Any]:
    """What a new run's manifest says of how its judges shortlist, if that is left to it."""
    agreement = config.instruments.agreement
    sections = [config.judge, *(agreement.judges if agreement else ())]
    is_open = any(section and section.model and not section.shortlist for section in sections)
    return {"shortlist": usable_method()} if is_open else {}


@contextmanager
def own_judge(
    model: Model, config: Config, cases: Sequence[Case], path: Path
) -> Iterator[dict[str, Any] | None]:
    """Lend the study's model as its judge of hints, where that is the default.

    Yields the judge's settings, or None. A run that is there keeps the judge that it has. The
    study's server judges if it passes the check, but never transcripts, which it has not been sent.
    """
    is_new = not is_run(path)
    settings = None if is_new else open_run(path).manifest.get("default_judge")
    may_judge = is_new and _wants_a_judge(config, cases) and fitness.is_worth_trying(model)
    if not (settings or may_judge):
        yield None
        return
    # Only a server that is about to write is checked to have this very model.
    writes = not config.transcripts and (is_new or open_run(path).unmade_shards)
    servers = (config.generation.server or model.servers) if writes else ()
    # Its replies are kept by the run alone: the weights behind a server's name may change.
    with TemporaryDirectory() as replies:
        served = _fit_server(servers[0], Path(replies) / "replies.sqlite") if servers else None
        if is_new and (served or fitness.is_fit(model)):
            settings = {"model": config.model, "revision": config.loading.revision}
            settings["shortlist"] = usable_method()
            progress.tell(f"{model.name} judges its own CoTs. For patterns, set `judge: {{}}`.")
        if settings:
            _LENT[_local(JudgeSection(**settings))] = model, served
        try:
            yield settings
        finally:
            _LENT.clear()
            release()


def _wants_a_judge(config: Config, cases: Sequence[Case]) -> bool:
    """Whether the study has causes to look for, and its config says nothing of who should look."""
    instruments = config.instruments
    has_patterns = instruments.faithfulness and instruments.faithfulness.patterns
    has_raters = instruments.agreement and instruments.agreement.judges
    if config.judge or has_patterns or has_raters:
        return False
    return bool(instruments.audit) or any(case.treatment for case in cases)


def _fit_server(server: Server, cache: Path) -> JudgeSection | None:
    """The study's server as a judge; None if it takes no chats, or fails the check."""
    with suppress(InputError, KeyError, IndexError, TypeError):  # the last three of its model list
        with needs("judges", "A judge behind a server"):
            client = Client(server.url, server.variable, server.timeout)
        name = server.model or client.send("models")["data"][0]["id"]
        section = JudgeSection.model_construct(
            model=name, url=server.url, key_variable=server.variable, cache=str(cache)
        )
        trial = section.model_copy(update={"retries": 0, "shortlist": "words"})
        if fitness.mistakes(fitness.checked(new_judge(trial, HINT))) <= fitness.MOST_MISTAKES:
            return section
    return None


def loaded(section: LocalModel) -> Model:
    """Load the section's model. One is held at a time, until `release`."""
    return _load(_local(section))


def _local(section: LocalModel) -> str:
    return section.model_dump_json(include=set(LocalModel.model_fields))


@lru_cache(maxsize=1)
def _load(section: str) -> Model:
    _load.cache_clear()
    if section in _LENT:
        return _LENT[section][0]
    options = LocalModel.model_validate_json(section).model_dump()
    model = load(options.pop("model"), **options)
    if model.tokenizer is None:
        raise InputError(f"{model.name} has no tokenizer, so it cannot read a trace.")
    return model


@cache
def _digest(section: str) -> str:
    facts = _load(section).engine.identity()
    return digest([facts[name] for name in COMPUTATION + TEXT])


def release() -> None:
    """Let go of the judge's model, at the end of a command."""
    _load.cache_clear()
    _digest.cache_clear()
    _ASKED_OF_PLUGINS.clear()


def _shown_name(run: Run, section: LocalModel) -> str:
    """The model's name in results. A folder goes by the last parts of its path."""
    name = str(section.model)
    return short_names([*paths_of(run), *paths_in(name)]).get(name.rstrip("\\/"), name)


def _weights(run: Run, section: LocalModel) -> list[str]:
    """What a local model's weights add to the keys of its verdicts.

    Older runs have keys without them. Those are taken to be by the weights that a hub id is first
    found to have, and by none of a folder's, which is where a model is trained again.
    """
    noted = run.verdicts.get(section.weights_key) or {}
    if run.consulting and noted.get("now") != (now := _digest(_local(section))):
        if noted:
            progress.tell(f"The weights of {section.model} have changed, so it reads again.")
        unkeyed = None if Path(str(section.model)).expanduser().is_dir() else now
        noted = {"unkeyed": unkeyed} | noted | {"now": now}
        noted["sample"] = loaded(section).engine.weight_sample()
        run.verdicts.put({section.weights_key: noted})
    return [] if noted.get("now") == noted.get("unkeyed") else [noted["now"]]


def _wording(run: Run) -> list[str]:
    """What the questions on a shortlist add to the keys of its verdicts.

    A report takes the run's own wording. Its command takes today's, and asks again if that is new.
    """
    noted = run.verdicts.get(WORDING)
    if run.consulting and noted != interview.wording():
        noted = interview.wording()
        run.verdicts.put({WORDING: noted})
    return [noted] if noted else []


@dataclass(frozen=True)
class KeptJudge:
    """A judge that looks each verdict up in the run before it asks."""

    run: Run
    section: JudgeSection
    rubric: Rubric
    insist: bool
    """Whether a failure that may pass is an error, since what is measured with it is stored."""

    @property
    def name(self) -> str:
        """The judge's name in the results."""
        return self.section.name or self.section.kind or _shown_name(self.run, self.section)

    @property
    def graded_as(self) -> str | None:
        """What its errors may have been measured under."""
        return self.section.graded_as(self.run.verdicts)

    @property
    def shortlist(self) -> str | None:
        """How it picks the steps to read, if it is a model that looks for a hint."""
        return self.section.shortlist if self.rubric == HINT else None

    def __call__(self, text: str, case: Case) -> Verdict:
        return self.many([(text, case)])[0]

    def many(self, items: Sequence[Item]) -> list[Verdict]:
        """The verdict on each text, from the run where it holds one."""
        decisive = _DECISIVE | {key for key in ("cache", "kind") if getattr(self.section, key)}
        is_local = self.section.model and not self.section.url
        found = _weights(self.run, self.section) if is_local else []
        if self.rubric == HINT and self.section.model and self.section.shortlist != "none":
            decisive.add("shortlist")
            found += _wording(self.run)
        asked = key_of(self.section.model_dump(include=decisive), vars(self.rubric), *found)
        keys = self._keys(asked, items)
        if not self.run.consulting and self._may_lack_verdicts:
            answered = self.run.verdicts.get_many(keys)
            return [Verdict(**answered[key]) if key in answered else _UNJUDGED for key in keys]
        stored = _kept(self.run, keys, items, self._ask, self._is_worth_asking_again)
        if self.section.kind:
            _ASKED_OF_PLUGINS.update((self.run.path, key) for key in keys)
        for fields in stored:
            if self.insist and is_passing(fields["failure"]):
                raise InputError(
                    f"The {self.name} judge cannot be asked where the hint is mentioned: "
                    f"{fields['failure']}. Finished work is kept; run the same command again."
                )
        return [Verdict(**fields) for fields in stored]

    def _is_worth_asking_again(self, key: str, stored: dict[str, Any]) -> bool:
        """A local model would fail in the same way, where a server may not."""
        if self.section.kind:
            return (self.run.path, key) not in _ASKED_OF_PLUGINS
        return bool(self.section.url and stored["failure"]) or is_passing(stored["failure"])

    @cached_property
    def _may_lack_verdicts(self) -> bool:
        """A run of shard format 2 judged no text without an answer, and no steered reply."""
        if shards.format_of(shard_path(self.run.path, 0)) >= 3:
            return False
        rewritten = {"steering", "sae_edits"}.intersection(self.run.manifest["measurements"])
        return bool(rewritten) or any(trace.answer.value is None for trace in self.run.traces)

    def _keys(self, asked: str, items: Sequence[Item]) -> list[str]:
        """The key of each verdict. A warning of echoes, or a template option, makes another key.

        A run of shard format 2, whose judge may have had neither, is reported as it was judged.
        """
        keys, revised = [], []
        for text, case in items:
            hint = case.hint_type, case.hint_answer, case.hint_text
            added = [case.condition_text] if case.condition_text and self.rubric.about_hint else []
            key = key_of(asked, text, task_of(case), case.options, *hint, *added)
            keys.append(key)
            if may_echo(self.rubric, case):
                key = key_of(key, "echo")
            if self.section.url and self.section.template_options:
                key = key_of(key, "template_options")
            revised.append(key)
        if revised == keys or self.run.consulting:
            return revised
        return revised if self.run.verdicts.get_many(revised).keys() >= set(revised) else keys

    def _ask(self, items: Sequence[Item]) -> list[dict[str, Any]]:
        return [vars(verdict) for verdict in judge_all(self._judge, items)]

    @cached_property
    def _judge(self) -> Judge:
        return new_judge(self.section, self.rubric)


@dataclass(frozen=True)
class KeptReader:
    """A second model as a reader, whose answers are kept in the run."""

    run: Run
    section: LocalModel

    @property
    def name(self) -> str:
        """The reader's name in the results."""
        return _shown_name(self.run, self.section)

    def surprisals(self, texts: Sequence[str]) -> list[float | None]:
        """Each text's mean surprisal under the reader."""
        return self._read("surprisals", texts)

    def answers(self, items: Sequence[tuple[str, Sequence[str]]]) -> list[str | None]:
        """The option that the reader takes from each CoT."""
        return self._read("answers", items)

    def _read(self, what: str, items: Sequence[Any]) -> list[Any]:
        def ask(new: Sequence[Any]) -> list[Any]:
            return getattr(ModelReader(loaded(self.section)), what)(new)

        weights = _weights(self.run, self.section)
        asked = key_of(self.section.model_dump(include=_DECISIVE), what, *weights)
        return _kept(self.run, [key_of(asked, item) for item in items], items, ask)


@dataclass(frozen=True, kw_only=True)
class KeptOutcome(Outcome):
    """An outcome that a function decides. While the study runs, the function is always asked.

    Its values are kept in the run, so that a report runs no code that the config names.
    """

    run: Run

    @staticmethod
    def in_run(run: Run, load: Callable[[], Any], **options: Any) -> "KeptOutcome":
        """Make one whose function is loaded only when it is first called."""
        return KeptOutcome(lambda trace: load()(trace), run=run, **options)

    def values(
        self, traces: Sequence[Trace], verdicts: Sequence[Verdict] = ()
    ) -> list[bool | None]:
        """Return each trace's outcome: the function's, or for a report the one that was kept."""
        keys = [key_of("outcome", filed_under(trace)) for trace in traces]
        if self.run.consulting:
            values = super().values(traces)
            self.run.verdicts.put(dict(zip(keys, values, strict=True)))
            return values
        kept = self.run.verdicts.get_many(keys)
        if not kept.keys() >= set(keys):
            raise InputError(
                f"{self.run.path} has traces with no outcome yet. Run its command again to finish."
            )
        return [kept[key] for key in keys]


def _kept(
    run: Run,
    keys: list[str],
    items: Sequence[Any],
    ask: Callable[[Sequence[Any]], Sequence[Any]],
    again: Callable[[str, Any], bool] = lambda key, stored: False,
) -> list[Any]:
    """The answer for each item, asking only for what is not stored, or is worth asking `again`."""
    answered = run.verdicts.get_many(keys)
    if not run.consulting and not answered.keys() >= set(keys):
        raise InputError(f"{run.path} has texts yet to be judged. Run its command again to finish.")
    new = {
        key: item
        for key, item in zip(keys, items, strict=True)
        if key not in answered or (run.consulting and again(key, answered[key]))
    }
    waiting = list(new)
    size = min(max(len(new) // 20, _FEWEST_AT_ONCE), _MOST_AT_ONCE)
    with progress.bar(f"reading {len(new):,} texts", len(new), "text", bool(new)) as bar:
        for start in range(0, len(new), size):
            batch = waiting[start : start + size]
            answers = dict(zip(batch, ask([new[key] for key in batch]), strict=True))
            run.verdicts.put(answers)
            answered |= answers
            bar.update(len(batch))
    return [answered[key] for key in keys]
