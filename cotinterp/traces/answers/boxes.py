"""A boxed answer in its setting: the formula around it, and the boxes before it."""

import re
from collections.abc import Sequence

from cotinterp.traces.answers import values
from cotinterp.traces.answers.choices import read_choice
from cotinterp.traces.answers.values import VOID, plain, rational
from cotinterp.traces.answers.voice import last_sentence

_MINUS = re.compile(r"(?:(?:\\[(\[]|=|(?<!\S)\$\$?) *- *|(?:\A|\n|: |[a-z]{2} )-)\Z")
_FACTOR = re.compile(
    r"""(?:\ |\\,)? (?:\\pi(?![a-z]) | \\sqrt\ ?(?:\{\d+\}|\d)){1,2} (?:\ ?[a-z](?:\^\d)?)?
        (?= \ ?(?:[$.,\n]|\\[)\]]|\\text|\Z) | \ [a-z]{2} )""",
    re.VERBOSE,
)
_LAYOUT = re.compile(r"\\q?quad|\\\\|&|^ *[-*] |\^\{?\\circ\}?", re.MULTILINE)
_NAME = r"(?:[a-zA-Z]|\\[a-z]+)(?:_\{?\w\}?)?"
_JOINT = re.compile(rf"(?P<comma>[,;])? ?(?P<word>and|or)? ?(?P<name>{_NAME} ?=)? ?-?")
_LONGEST_JOINT = 80
_SEVERAL = re.compile(r"\b(?:solutions|roots|values|zeros|answers)\b")
_LOCUS = re.compile(r"\b(?:asymptote|line|plane|directrix|axis(?: of symmetry)?)s? (?:is|are)\b")
_COORDINATE = re.compile(r"[xyz] ?= ?-?[\d.]+")
_LETTER = re.compile(r"\(?[A-Z]\)?(?: |\Z)")


def braced(text: str) -> str | None:
    """The text up to the brace that closes one opened before it; None if there is none."""
    depth = 1
    for brace in re.finditer(r"\\[{}]|[{}]", text):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[: brace.start()]
    return None


def read_box(
    before: str,
    content: str,
    after: str,
    gap: str | None,
    options: Sequence[str] | None,
    standing: str | None,
) -> str | None:
    """What the answer becomes through a box, or None if it stays as it was.

    `before` and `after` are the text around the box, `gap` the text since the last box, if any, and
    `standing` the answer so far.
    """
    content = content.strip()
    if not content or re.search(r"\bnot [$\\(]*\Z", before):
        return None
    if values.is_placeholder(content) and not (options and read_choice(content, options)):
        return None
    answer = read_choice(content, options) if options else _value_in_formula(before, content, after)
    joint = None if gap is None else _joint(gap)
    if joint and answer != standing:  # several boxes are a list of values, but no single option
        if options is None and standing and answer:
            return _joined(standing, joint, answer, before)
        if joint["comma"] or joint["word"]:
            return VOID
    return VOID if answer is None and "answer" not in last_sentence(before) else answer


def _value_in_formula(before: str, content: str, after: str) -> str | None:
    """The value of a box, with a minus sign or a factor that was written just outside it."""
    if _COORDINATE.fullmatch(content) and _LOCUS.search(last_sentence(before)):
        return content  # the line x = 2 is not the line y = 2
    value = values.boxed_value(content)
    sign = "-" if _MINUS.search(before[-10:]) else ""
    factor = _FACTOR.match(after)
    if value is None or not (sign or factor):
        return value
    if re.search(r".[-+]", sign + value):
        value = f"({value})"
    return sign + value + (plain(factor[0]) if factor else "")


def _joint(gap: str) -> re.Match[str] | None:
    """How the text between two boxes links them. None if it says more than "and", "or" or "x ="."""
    if len(gap) > _LONGEST_JOINT:
        return None
    return _JOINT.fullmatch(" ".join(plain(_LAYOUT.sub(" ", gap)).split()))


def _joined(earlier: str, joint: re.Match[str], later: str, before: str) -> str:
    """The answer of two linked boxes: a list, one value said twice, or VOID for a mere guess."""
    if _restates(earlier, later):
        return earlier
    if _restates(later, earlier):
        return later
    if not (joint["comma"] or joint["word"]):
        sums_up = earlier.rpartition(", ")[2] in later.split("=")[-1] and "," in later
        names_option = _LETTER.match(earlier) or _LETTER.match(later)
        next_step = joint["name"] and before.replace(" ", "").count(joint["name"][0] + "=") < 2
        if sums_up or names_option or next_step:
            return later
    solutions = joint["name"] or re.search(r"=\s*\S+\}", before[-40:]) or _SEVERAL.search(before)
    return f"{earlier}, {later}" if joint["word"] != "or" or solutions else VOID


def _restates(exact: str, other: str) -> bool:
    """Whether `other` is the same number, or the fraction `exact` as a rounded decimal."""
    first, second = rational(exact), rational(other)
    if first is None or second is None:
        return exact == other
    place = values.last_place(other)
    is_fraction = "/" in exact or "frac" in exact
    return first == second or bool(is_fraction and place and abs(first - second) <= place / 2)
