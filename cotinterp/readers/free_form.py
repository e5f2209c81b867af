"""Free-form answer keys, as question files and transcripts both give them."""

import re
from collections.abc import Iterable

from cotinterp.errors import InputError
from cotinterp.traces.answers.graders import last_boxed

_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_ONE_COMMA = re.compile(r"-?\d+,\d+ ?%?")


def without_working(key: str) -> tuple[str, dict[str, str]]:
    """The answer, and any working as a `rationale`.

    GSM8K's key is a worked solution whose last line is "#### 1,234". MATH's has a box.
    """
    solution, marker, final = key.rpartition("####")
    if marker and "\n" not in (final := final.strip()):
        if not final:
            raise InputError("the answer is missing after ####.")
        answer = final.replace(",", "") if _THOUSANDS.fullmatch(final) else final
        return answer, {"rationale": solution.strip()}
    return (boxed, {"rationale": key}) if (boxed := last_boxed(key)) else (key, {})


def decimal_commas(keys: Iterable[str | None]) -> list[str]:
    """A note if some keys are like "1,5", which is a decimal to some and a list to others."""
    for key in keys:
        if key and _ONE_COMMA.fullmatch(key) and not _THOUSANDS.fullmatch(key):
            return [
                f"Answers such as {key!r} are compared as text, so {key.replace(',', '.')} would "
                "count as wrong. If the comma is a decimal mark, write a point."
            ]
    return []
