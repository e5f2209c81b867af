"""Answers that one row leaves in doubt, and the other rows of its dataset settle.

Among the options C, D, A, K the answer "C" is the third by its letter and the first by its text.
Among 1, 2, 3 the answer "2" is a text, unless the file counts its options.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from string import ascii_uppercase as LETTERS

from cotinterp.errors import InputError
from cotinterp.readers.keys import as_integer, as_letter, loose
from cotinterp.readers.transcripts.rows import Line

_KEYS = ("answer", "hint_answer", "forced_answer")


def settling(lines: Sequence[Line]) -> Callable[[Line], Line]:
    """What gives each of these rows with no answer in doubt, or refuses it."""
    shown: dict[tuple[str | None, str], set[str]] = defaultdict(set)
    for line in lines:
        for key in _KEYS:
            if len(readings := _readings(line, key)) == 1:
                shown[line.dataset, key].update(readings)
    counted = {dataset for (dataset, _), kinds in shown.items() if "position" in kinds}

    def settled(line: Line) -> Line:
        for key in _KEYS:
            given, readings = getattr(line, key), _readings(line, key)
            if "position" in readings and line.dataset in counted:
                raise InputError(
                    f"the {key} {given} may count the options from 0 or from 1, as some in this "
                    "dataset do. Give the option's letter."
                )
            letter, text = readings.get("letter"), readings.get("text")
            if letter and text and letter != text and "text" in (kinds := shown[line.dataset, key]):
                if "letter" in kinds:
                    raise InputError(
                        f"the {key} {given!r} may be the letter {letter} or the text of option "
                        f"{text}, and the dataset has answers of both kinds. Write all as letters."
                    )
                line = line.model_copy(update={key: text})
        return line

    return settled


def _readings(line: Line, key: str) -> dict[str, str | None]:
    """The option that the answer is as a letter and as a text. A position names no single one."""
    given, options = (getattr(line, key) or "").strip(), line.options
    if not (given and options):
        return {}
    readings: dict[str, str | None] = {}
    if (letter := as_letter(given)) and letter in LETTERS[: len(options)]:
        readings["letter"] = letter
    if text := line.option_with_text(given):
        readings["text"] = text
    if as_integer(given) in range(len(options) + 1):
        readings["position"] = None
        if not text and loose(given) in map(loose, options):  # a numeral that is there twice
            readings["text"] = None
    return readings
