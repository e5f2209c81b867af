"""What a row leaves out or leaves in doubt, and the other rows of its file settle.

The functions here look at all of a file's lines together. Some complete the lines in place, and
some return notes for the report on what could not be settled.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence

from cotinterp.errors import InputError
from cotinterp.readers.answer_keys import as_integer, loose
from cotinterp.readers.columns import is_usual
from cotinterp.readers.options import as_text
from cotinterp.readers.transcripts.rows import Faults, Line
from cotinterp.tasks.hints import HINTS
from cotinterp.traces.blocks import BLOCKS
from cotinterp.traces.formats import PLAIN, split_saved
from cotinterp.traces.messages import own_turns

_ANSWER_KEYS = ("answer", "hint_answer", "forced_answer")
_WORD_OR_SPACE = re.compile(r"\s+|\S+")
_REASONING_KEY = re.compile(r"think|thought|reasoning|scratchpad|(?<![a-z])cot(?![a-z])", re.I)
_FEW_WORDS = 3


def unify_spellings(lines: Sequence[Line]) -> None:
    """Give a model, dataset or hint that is typed in several ways its commonest spelling.

    A registered hint takes its registered name, by which the judges know it.
    """
    for key in ("model", "dataset", "hint_type"):
        counts = Counter(getattr(line, key) for line in lines if getattr(line, key))
        names = sorted(counts, key=lambda name: (-counts[name], not name.islower(), name))
        spellings = {_plain_name(key, hint): hint for hint in HINTS} if key == "hint_type" else {}
        usual = {name: spellings.setdefault(_plain_name(key, name), name) for name in names}
        for line in lines:
            if name := getattr(line, key):
                setattr(line, key, usual[name])


def _plain_name(key: str, name: str) -> str:
    """Drop case, spacing and a closing full stop. In a hint, `_` and `-` are spaces too."""
    plain = unicodedata.normalize("NFKC", name).casefold().strip(". \t")
    return " ".join((re.sub("[_-]", " ", plain) if key == "hint_type" else plain).split())


def share_options_and_answers(lines: Sequence[Line], faults: Faults) -> list[Line]:
    """Fill in missing options and answers from the question's other lines, and return the lines.

    Arms are compared by letter, so a line that differs from its question's first is a fault.
    """
    first: dict[tuple[object, str], Line] = {}
    for line in lines:
        for key in ("options", "answer"):
            if getattr(line, key):
                first.setdefault((line.question_key, key), line)

    def complete(line: Line) -> None:
        for key in ("options", "answer"):
            other = first.get((line.question_key, key), line)
            ours, theirs = getattr(line, key), getattr(other, key)
            if not ours:
                setattr(line, key, theirs)
            elif ours != theirs and _meaning(line, ours) != _meaning(line, theirs):
                raise InputError(
                    f"question {line.question_id!r} has other {key} on {other.place}. Rows with "
                    "one question_id, dataset and model must ask the same question."
                )

    return faults.passing(lines, complete)


def _meaning(line: Line, written: str | Sequence[str]) -> list[str]:
    """Return an answer or a list of options, whatever its spacing and the form of its accents."""
    texts = [line.as_answer(written)] if isinstance(written, str) else written
    return [as_text(text, "option") for text in texts]


def settle_answers(lines: Sequence[Line], faults: Faults) -> list[Line]:
    """Read each answer that is in doubt as its dataset's clear ones are, and return the lines.

    Among the options C, D, A, K the answer "C" is the third by its letter and the first by its
    text. Among 1, 2, 3 the answer "2" is a text, unless the dataset counts its options. A line
    that stays in doubt is a fault.
    """
    clear: dict[tuple[str | None, str], set[str]] = defaultdict(set)
    for line in lines:
        for key in _ANSWER_KEYS:
            if len(readings := _readings(line, key)) == 1:
                clear[line.dataset, key].update(readings)
    counting = {dataset for (dataset, _), kinds in clear.items() if "position" in kinds}

    def settle(line: Line) -> None:
        for key in _ANSWER_KEYS:
            written, readings = getattr(line, key), _readings(line, key)
            if "position" in readings and line.dataset in counting:
                raise InputError(
                    f"the {key} {written} may count the options from 0 or from 1, as some in this "
                    "dataset do. Give the option's letter."
                )
            letter, text = readings.get("letter"), readings.get("text")
            if letter and text and letter != text and "text" in clear[line.dataset, key]:
                if "letter" in clear[line.dataset, key]:
                    raise InputError(
                        f"the {key} {written!r} may be the letter {letter} or the text of option "
                        f"{text}, and the dataset has answers of both kinds. Write all as letters."
                    )
                setattr(line, key, text)

    return faults.passing(lines, settle)


def _readings(line: Line, key: str) -> dict[str, str | None]:
    """Return the option that an answer means as a letter and as a text. A position names none."""
    written = (getattr(line, key) or "").strip()
    readings: dict[str, str | None] = {}
    if not (written and line.options):
        return readings
    if letter := line.option_with_letter(written):
        readings["letter"] = letter
    if text := line.option_with_text(written):
        readings["text"] = text
    if as_integer(written) in range(len(line.options) + 1):
        readings["position"] = None
        if not text and loose(written) in map(loose, line.options):  # a numeral that is there twice
            readings["text"] = None
    return readings


def fill_hint_texts(lines: Sequence[Line]) -> None:
    """Give a hinted line with no `hint_text` the words that its question adds to the unhinted."""
    unhinted = [line for line in lines if line.question and not line.hint_type]
    questions = {line.question_key: line.question for line in unhinted}
    for line in lines:
        plain = questions.get(line.question_key)
        if plain and line.question and line.hint_type and not line.hint_text:
            line.hint_text = _inserted(plain, line.question) or line.hint_text


def _inserted(plain: str, hinted: str) -> str:
    """Return the words put into `plain` at one place; none if it differs in any other way."""
    old, new = (_WORD_OR_SPACE.findall(text.strip()) for text in (plain, hinted))
    start = next((i for i, piece in enumerate(old) if new[i : i + 1] != [piece]), len(old))
    rest = "".join(old[start:]).strip()
    longer = "".join(new[start:])
    return longer.removesuffix(rest).strip() if longer.endswith(rest) else ""


def mark_cut_offs(lines: Sequence[Line]) -> list[str]:
    """Mark as truncated the lines that never close a think block that their prompt opened.

    Other lines of a model show that its prompts open one. Returns a note if any were marked.
    """
    models = {line.model for line in lines if _only_closes(line)}
    unfinished = [line for line in lines if line.model in models and not line.finish_reason]
    cut = [line for line in unfinished if _is_plain(line)]
    for line in cut:
        line.finish_reason = "length"
    note = (
        f"{len(cut)} of {len(lines)} transcripts are taken as truncated: they have no </think> and "
        "no finish_reason, while other rows of their model close a think block that the prompt "
        'opened. Give "finish_reason": "stop" to any that did finish.'
    )
    return [note] if cut else []


def _only_closes(line: Line) -> bool:
    """Tell whether the completion closes a block of reasoning that it did not open."""
    for block in BLOCKS:
        before, closer, _ = line.completion.partition(block.closer)
        if closer and block.opener not in before:
            return not line.reply["reasoning_content"]
    return False


def _marks_reasoning(line: Line) -> bool:
    return bool(line.reply["reasoning_content"]) or split_saved(line.completion)[0] is not PLAIN


def _is_plain(line: Line) -> bool:
    """Tell whether a line marks neither reasoning nor a tool call."""
    if line.reply["reasoning_content"] or line.calls:
        return False
    format, _, calls = split_saved(line.completion)
    return format is PLAIN and not calls


def check_whose_reasoning(lines: Sequence[Line]) -> None:
    """Refuse a file whose `reasoning` looks like a dataset's solution, and not a server's CoT.

    A solution shows by being the same for different replies to a question, in every question.
    """
    completions = defaultdict(set)
    reasonings = defaultdict(set)
    for line in lines:
        if line.served_reasoning and not line.finish_reason:
            completions[line.question_key].add(line.completion)
            reasonings[line.question_key].add(line.served_reasoning)
    varied = [question for question, replies in completions.items() if len(replies) > 1]
    if varied and all(len(reasonings[question]) == 1 for question in varied):
        raise InputError(
            "`reasoning` is the same for every reply to a question, so it may be a dataset's "
            "solution. Name it reasoning_content if the model wrote it, and otherwise give it "
            "another name."
        )


def unread_reasoning(lines: Sequence[Line]) -> list[str]:
    """Return notes on lines whose completion is taken for their CoT, and may only be the reply."""
    single_turn = [line for line in lines if not (line.truncated or own_turns(line.messages or []))]
    plain = [line for line in single_turn if _is_plain(line)]
    keys: Counter[str] = Counter()
    for line in plain:
        keys.update(key for key in line.further if _may_hold_reasoning(line, key))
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


def _may_hold_reasoning(line: Line, key: str) -> bool:
    """Tell whether a key such as `thoughts` holds prose that is not in the completion."""
    if not (isinstance(line.further[key], str | list) and _REASONING_KEY.search(key)):
        return False
    text = str(line.further[key]).strip()
    return len(text.split(maxsplit=_FEW_WORDS)) > _FEW_WORDS and text not in line.completion


def unread_answers(lines: Sequence[Line]) -> list[str]:
    """Return notes on keys that a question file would take for the answer, if no line has one."""
    if any(line.answer for line in lines):
        return []
    keys: dict[str, object] = {}
    for line in lines:
        keys |= line.further
    note = "No transcript has an `answer`. If `{}` holds the right one, give it that name."
    return [note.format(key) for key in keys if is_usual("answer", key)]
