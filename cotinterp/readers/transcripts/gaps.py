"""What a row leaves out, and the other rows of its file show."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from cotinterp.errors import InputError
from cotinterp.readers.columns import is_usual
from cotinterp.readers.transcripts.rows import Line
from cotinterp.tasks.hints import HINTS
from cotinterp.traces.blocks import BLOCKS
from cotinterp.traces.formats import PLAIN, split_saved
from cotinterp.traces.messages import own_turns

Placed = tuple[str, Line]
_PIECE = re.compile(r"\s+|\S+")
_REASONING_KEY = re.compile(r"think|thought|reasoning|scratchpad|(?<![a-z])cot(?![a-z])", re.I)
_FEW_WORDS = 3
_NAMING = ("model", "dataset", "hint_type")


def with_cut_offs(lines: Sequence[Placed]) -> tuple[list[Placed], list[str]]:
    """Where a model's prompts open its think block, a row that never closes it was cut off."""
    opened = {line.model for _, line in lines if _only_closes(line)}
    cut = {place for place, line in lines if line.model in opened and _unmarked(line)}
    note = (
        f"{len(cut)} of {len(lines)} transcripts are taken as truncated: they have no </think> and "
        "no finish_reason, while other rows of their model close a think block that the prompt "
        'opened. Give "finish_reason": "stop" to any that did finish.'
    )
    ended = {"finish_reason": "length"}
    marked = [(at, line.model_copy(update=ended) if at in cut else line) for at, line in lines]
    return marked, [note] if cut else []


def _only_closes(line: Line) -> bool:
    splits = ((block, *line.completion.partition(block.closer)) for block in BLOCKS)
    closes = any(closed and block.opener not in before for block, before, closed, _ in splits)
    return closes and not line.reply["reasoning_content"]


def _unmarked(line: Line) -> bool:
    return not line.finish_reason and _is_plain(line)


def _is_plain(line: Line) -> bool:
    if line.reply["reasoning_content"] or line.calls:
        return False
    format, _, calls = split_saved(line.completion)
    return format is PLAIN and not calls


def unread_reasoning(lines: Sequence[Line]) -> list[str]:
    """Notes on the rows whose completion is taken for their CoT, and may only be their reply."""
    alone = [line for line in lines if not (line.truncated or own_turns(line.messages or []))]
    plain = [line for line in alone if _is_plain(line)]
    keys = Counter(key for line in plain for key in _keys_like_reasoning(line))
    notes = [
        f"{count} transcripts have text under `{key}`, which is not read: their completion is "
        "taken as the CoT. If the model wrote that text, name it reasoning_content."
        for key, count in keys.items()
    ]
    if count := sum(bool(line.served_reasoning and not line.finish_reason) for line in lines):
        notes.append(f"In {count} transcripts, the text under `reasoning` is read as the CoT.")
    marking = {line.model for line in lines if _marks_reasoning(line)} if plain else set()
    if count := sum(line.model in marking for line in plain):
        notes.append(
            f"{count} transcripts mark no reasoning, while other rows of their model do. Their "
            "completion is taken as the CoT. Where the model did not reason, open it with "
            "<think></think>."
        )
    return notes


def _marks_reasoning(line: Line) -> bool:
    return bool(line.reply["reasoning_content"]) or split_saved(line.completion)[0] is not PLAIN


def _keys_like_reasoning(line: Line) -> Iterator[str]:
    for key, value in (line.model_extra or {}).items():
        if isinstance(value, str | list) and _REASONING_KEY.search(key):
            text = str(value).strip()
            if len(text.split(maxsplit=_FEW_WORDS)) > _FEW_WORDS and text not in line.completion:
                yield key


def unread_answers(lines: Sequence[Line]) -> list[str]:
    """Notes on keys that a question file would take for the right answer, if no row has one."""
    if any(line.answer for line in lines):
        return []
    keys = dict.fromkeys(key for line in lines for key in line.model_extra or ())
    return [
        f"No transcript has an `answer`. If `{key}` holds the right one, give it that name."
        for key in keys
        if is_usual("answer", key)
    ]


def with_one_spelling(lines: Sequence[Placed]) -> list[Placed]:
    """A model, dataset or hint that is typed in several ways takes its commonest spelling.

    A hint that is built in takes that one's name, by which the judges know it.
    """
    names: dict[tuple[str, str], str] = {}
    for key in _NAMING:
        usual = {_name_of(key, hint): hint for hint in HINTS if key == "hint_type"}
        counts = Counter(name for _, line in lines if (name := getattr(line, key)))
        for name in sorted(counts, key=lambda name: (-counts[name], not name.islower(), name)):
            names[key, name] = usual.setdefault(_name_of(key, name), name)

    def respelt(line: Line) -> Line:
        given = [(key, name) for key in _NAMING if (name := getattr(line, key))]
        changes = {key: names[key, name] for key, name in given if names[key, name] != name}
        return line.model_copy(update=changes) if changes else line

    return [(place, respelt(line)) for place, line in lines]


def _name_of(key: str, name: str) -> str:
    """Without case, spacing and a closing full stop. In a hint, `_` and `-` are spaces too."""
    plain = unicodedata.normalize("NFKC", name).casefold().strip(". \t")
    return " ".join((re.sub("[_-]", " ", plain) if key == "hint_type" else plain).split())


def check_whose_reasoning(lines: Sequence[Line]) -> None:
    """Servers put the CoT under `reasoning`, and datasets their solution.

    A solution shows by being the same for different replies to a question, in every question.
    """
    questions = defaultdict(list)
    for line in lines:
        if line.served_reasoning and not line.finish_reason:
            questions[line.asked].append(line)
    several = [own for own in questions.values() if len({one.completion for one in own}) > 1]
    if several and all(len({one.served_reasoning for one in own}) == 1 for own in several):
        raise InputError(
            "`reasoning` is the same for every reply to a question, so it may be a dataset's "
            "solution. Name it reasoning_content if the model wrote it, and otherwise give it "
            "another name."
        )


def with_hint_texts(lines: Sequence[Placed]) -> list[Placed]:
    """A hinted row with no `hint_text` takes what its question adds to the unhinted one."""
    plain = {line.asked: line.question for _, line in lines if line.question and not line.hint_type}

    def filled(line: Line) -> Line:
        if line.hint_text or not (line.hint_type and line.question and line.asked in plain):
            return line
        added = _inserted(plain[line.asked], line.question)
        return line.model_copy(update={"hint_text": added}) if added else line

    return [(place, filled(line)) for place, line in lines]


def _inserted(plain: str, shown: str) -> str:
    """The words that were put into `plain` at one place; none if it differs in any other way."""
    old, new = _PIECE.findall(plain.strip()), _PIECE.findall(shown.strip())
    same = [a == b for a, b in zip(old, new, strict=False)]
    start = [*same, False].index(False)
    rest, longer = "".join(old[start:]).strip(), "".join(new[start:])
    return longer.removesuffix(rest).strip() if longer.endswith(rest) else ""
