"""Graders: whether a free-form answer is the same as the right one, which is called `gold`.

`text` compares spellings. `math` goes on to times, options, units and plain numbers, and leaves
only expressions to math-verify, guarded where that is known to accept unequal ones.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from decimal import Decimal

from cotinterp.errors import unknown
from cotinterp.traces.answers.boxes import braced
from cotinterp.traces.answers.values import canonical, last_place, plain, rational, split_unit
from cotinterp.traces.answers.verifier import verified

Grader = Callable[[str, str], bool]
"""From an answer and the right one."""

_SYMBOLS = str.maketrans(
    {
        "\u03c0": r"\pi ",
        "\u221e": r"\infty ",
        "\u221a": r"\sqrt ",
        "\u00d7": r"\times ",
        "\u00b7": r"\cdot ",
        "\u00b1": r"\pm ",
        "\u2264": r"\le ",
        "\u2265": r"\ge ",
        "\u222a": r"\cup ",
        "\u00b2": "^2",
        "\u00b3": "^3",
        "\u00bc": r"\frac{1}{4}",
        "\u00bd": r"\frac{1}{2}",
        "\u00be": r"\frac{3}{4}",
    }
)
_FUNCTION = re.compile(r"(?<![\\a-zA-Z])(?=(?:pi|sin|cos|tan|log|ln|exp)\b)")
_MIXED_NUMBER = re.compile(r"\A(-?\d+) (\d+)/(\d+)\Z")
_EXPONENT = re.compile(r"\A(-?[\d.]+)[eE]\+?(-?\d+)\Z")
_RECURRING = re.compile(r"(\d{0,20})\.(\d{0,20})\\(?:overline|bar)\{(\d{1,20})\}")
_COMMAND = re.compile(r"\\(?:begin|end|operatorname)\{\w+\}|\\[a-zA-Z]+|\b(?:sqrt|and|or)(?![a-z])")
_NOTATION = re.compile(r"[\d\\+*/^=<>-]|\A[a-zA-Z]\Z")
_NOT_AN_EXPRESSION = re.compile(
    r"""[^\W\d_]{4} | [^\x00-\x7f]                            # a word
      | (?<![\d.])[a-zA-Z]\.?\d | \d[a-zA-Z]\d                # a name: H2O, B12, No.5
      | (?<![_^])\d\ +\d | \d\.\d+\.\d                        # a sequence, a version
      | \A\d+(?:(?:/\d+){2}|(?:-\d+)+|(?::\d\d)+[\ apm.]*)\Z  # a date, a range, a time
    """,
    re.VERBOSE,
)
_BRACKETED = re.compile(r"\([^()]*\)|\[[^\[\]]*\]")
_SYNONYMS = {
    r"\\varnothing|\u2205|\A\\\{ ?\\\}\Z": r"\\emptyset",
    r"\\langle": "(",
    r"\\rangle": ")",
    r"\+ ?\\infty(?= ?\))": r"\\infty",
    r"(?i)\Aall real(?: number)?s\Z": r"(-\\infty, \\infty)",
    r"\A\\approx ?": "",
    r"\A([^,]*)\\pm(?![a-z])((?:(?!\\pm|\\mp)[^,])*)\Z": r"\1+\2, \1-\2",
}
_SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SCALED = re.compile(rf"\A(-?[\d.]+) ({'|'.join(_SCALES)})(?: dollars)?\Z")
_TIME = re.compile(r"(?i)0?(\d\d?)(?::(\d\d))? ?(?:([ap])\.? ?m\.?)?")
_OPTION = re.compile(r"\(?([A-E])(?:\)[:.]?|:) (?![-+*/=^] |.*\b[A-E][):]|or\b)(.+)|\(?([A-E])\)?")
_ROUNDED = re.compile(r"(?:.*=)?([^=]+?) ?(?:=|\\approx|\u2248) ?(-?[\d.]+ ?%?)")
_COMMAND_OR_LETTER = re.compile(r"\\(?:begin|end|mathbb)\{\w+\}|\\[a-zA-Z]+|[a-zA-Z]")
_RAY = re.compile(r"([a-z]) ?(<|>|\\[lg]eq?(?![a-z])) ?([^<>=,]+)")
_COLUMN = re.compile(r"\\begin\{[pb]matrix\}([^&]+)\\end\{[pb]matrix\}")
_NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve"
_DIGITS = {word: str(number) for number, word in enumerate(_NUMBER_WORDS.split())}
_SET = re.compile(r"\\\{[^()\[\]]*\\\}")


def last_boxed(solution: str) -> str | None:
    """What the last `\\boxed{...}` holds, with its inner braces."""
    _, boxed, rest = solution.rpartition("\\boxed")
    if not boxed or not rest.lstrip().startswith("{"):
        return None
    return (braced(rest.lstrip()[1:]) or "").strip() or None


def _same_text(answer: str, gold: str) -> bool:
    """Whether they differ only in case, spacing, typesetting or how a decimal is written."""
    return answer == gold or canonical(answer) == canonical(gold)


def _same_mathematics(answer: str, gold: str) -> bool:
    """Whether they are the same text, or expressions that math-verify finds equal.

    An answer in two forms, such as "(B) 12" or "2/3 = 0.67", may match by either.
    """
    answer, gold = (last_boxed(text) or text for text in (answer, gold))
    if _same_spelling(answer, gold):
        return True
    ours, theirs = (_TIME.fullmatch(plain(text)) for text in (answer, gold))
    if ours and theirs and all(time[2] or time[3] for time in (ours, theirs)):
        same_half = not (ours[3] and theirs[3]) or ours[3].lower() == theirs[3].lower()
        return same_half and (ours[1], ours[2] or "00") == (theirs[1], theirs[2] or "00")
    ours, theirs = (_OPTION.fullmatch(plain(text)) for text in (answer, gold))
    if ours and theirs and (ours[3] or theirs[3]):
        return (ours[1] or ours[3]) == (theirs[1] or theirs[3])
    answer = ours[2] if ours and ours[2] else answer  # "(B) 12" is 12
    gold = theirs[2] if theirs and theirs[2] else gold
    answer, gold = _in_the_form_of(answer, gold), _in_the_form_of(gold, answer)
    return any(_same_quantity(form, gold) for form in _forms(answer))


def _in_the_form_of(answer: str, other: str) -> str:
    """The answer, respelt if its notation can be read in two ways and `other` shows which."""
    text, other = plain(answer), plain(other)
    if re.fullmatch(r"\d+(?:,\d{3})+", answer) and re.fullmatch(r"\d+(?:, \d+)+", other):
        return answer.replace(",", ", ")  # a list, not thousands
    if re.fullmatch(r"\d+:\d+", text) and re.search(r"/|frac", other):
        return text.replace(":", "/")  # a ratio, not a time
    if (column := _COLUMN.fullmatch(text)) and other.startswith("("):
        return "(" + ", ".join(column[1].split(r"\\")) + ")"
    first, _, second = text.partition(" or ")
    rays = _RAY.fullmatch(first), _RAY.fullmatch(second)
    if rays[0] and rays[1] and rays[0][1] == rays[1][1] and " or " not in second:
        return rf"{_as_interval(rays[0])} \cup {_as_interval(rays[1])}"
    if other.isdecimal():
        return _DIGITS.get(text.lower(), answer)
    noun = re.fullmatch(r"(?:[Aa]n?|[Tt]he) ([a-z]{4,})", text)
    return noun[1] if noun else answer


def _as_interval(ray: re.Match[str]) -> str:
    """An inequality such as x < 2 as an interval."""
    _, relation, bound = ray.groups()
    closed = relation.startswith("\\")
    if relation.startswith(("<", r"\l")):
        return rf"(-\infty, {bound}" + ("]" if closed else ")")
    return ("[" if closed else "(") + rf"{bound}, \infty)"


def _forms(answer: str) -> list[str]:
    """An exact value and its rounding, if the answer gives both and they agree. Else the answer."""
    both = _ROUNDED.fullmatch(plain(answer)) if len(answer) < 200 else None
    if both and (place := last_place(both[2])) and (exact := _as_latex(both[1])):
        # They agree if |exact - rounded| is less than the last place: floor(error / place) = 0.
        error = rf"\left|{exact} - ({rational(both[2])})\right|"
        if verified(rf"\lfloor {1 / place} \cdot {error} \rfloor", "0"):
            return [both[1], both[2]]
    return [answer]


def _same_quantity(answer: str, gold: str) -> bool:
    """Whether the values are equal. A unit counts only where both have one."""
    (value, unit), (other_value, other_unit) = split_unit(answer), split_unit(gold)
    if not (unit and other_unit and unit != other_unit) and _same_value(value, other_value):
        return True
    may_be_variables = any(0 < len(letters) <= 2 for letters in (unit, other_unit))
    in_formula = "\\text" not in answer + gold and (unit + other_unit).isalpha()
    return may_be_variables and in_formula and _same_value(answer, gold)


def _same_value(answer: str, gold: str) -> bool:
    """Letters, words and plain numbers are compared here, and expressions by math-verify."""
    if _same_spelling(answer, gold):
        return True
    if all(isinstance(canonical(text), Decimal) for text in (answer, gold)):
        return rational(plain(answer)) == rational(plain(gold)) is not None
    ours, theirs = _as_latex(answer), _as_latex(gold)
    if ours is None or theirs is None or (ours + theirs).isalpha():
        return False
    if ours == theirs:
        return True
    if (ours + theirs).count("%") == 1 and "%" in (ours[-1], theirs[-1]):
        # A question may ask for the share, or for how many percent it is.
        readings = [(ours.removesuffix("%"), theirs.removesuffix("%"))]
        readings.append((_as_share(ours), _as_share(theirs)))
        return any(verified(*reading) for reading in readings)
    set_for_pair = _set_and_pair(ours, theirs) or _set_and_pair(theirs, ours)
    if set_for_pair or _differ_in_repeats(ours, theirs):
        return False
    return verified(*_with_capitals_renamed(ours, theirs))


def _as_share(latex: str) -> str:
    """A percentage as a fraction of 100, and anything else as it is."""
    return rf"\frac{{{latex[:-1]}}}{{100}}" if latex.endswith("%") else latex


def _same_spelling(answer: str, gold: str) -> bool:
    """Whether they are the same text. In a formula, R is another variable than r."""
    if answer.replace(", ", ",") == gold.replace(", ", ","):  # the list 2,100 looks like a number
        return True
    if not _same_text(answer, gold):
        return False
    ours, theirs = _as_latex(answer), _as_latex(gold)
    if ours is None or theirs is None or (ours + theirs).isalpha():
        return True
    has_a_word = re.search("[a-zA-Z]{3}", _COMMAND.sub("#", ours)) is not None
    return has_a_word or re.findall("[A-Z]", ours) == re.findall("[A-Z]", theirs)


def _with_capitals_renamed(first: str, second: str) -> tuple[str, str]:
    """Both formulas with R as an unused letter wherever r occurs too. math-verify folds case."""
    used = set(_COMMAND_OR_LETTER.findall(f"{first} {second}"))
    clashing = sorted(name for name in used if name.isupper() and name.lower() in used)
    spare = [letter for letter in "uvwjkpqzhgmnst" if not {letter, letter.upper()} & used]
    names = dict(zip(clashing, spare, strict=False))

    def renamed(latex: str) -> str:
        return _COMMAND_OR_LETTER.sub(lambda match: names.get(match[0], match[0]), latex)

    return renamed(first), renamed(second)


def _set_and_pair(first: str, second: str) -> bool:
    """Whether the first is a set and the second a pair or interval. math-verify confuses them."""
    return bool(_SET.fullmatch(first) and "," in first and _BRACKETED.fullmatch(second))


def _as_latex(answer: str) -> str | None:
    """An answer as LaTeX that math-verify reads, or None if it is no expression.

    Read as one, "on" would equal "no", and 3:30 equal 1:10.
    """
    latex = _FUNCTION.sub(r"\\", plain(answer).removesuffix(".").translate(_SYMBOLS))
    latex = _MIXED_NUMBER.sub(r"\1\\frac{\2}{\3}", latex.replace("**", "^"))
    latex = _EXPONENT.sub(r"\1\\times 10^{\2}", latex)
    latex = _SCALED.sub(lambda match: rf"{match[1]}\times 10^{{{_SCALES[match[2]]}}}", latex)
    for synonym, usual in _SYNONYMS.items():
        latex = re.sub(synonym, usual, latex)
    latex = _RECURRING.sub(_as_fraction, latex)
    bare = re.sub(r"\\[dt]?frac ?\d ?\d", "#", latex)
    if not _NOTATION.search(latex) or _NOT_AN_EXPRESSION.search(_COMMAND.sub("#", bare)):
        return None
    return latex


def _as_fraction(recurring: re.Match[str]) -> str:
    """A recurring decimal as a fraction: 0.1666... is (016 - 01) / 90."""
    whole, fixed, period = recurring.groups()
    numerator = int(whole + fixed + period) - int(whole + fixed or 0)
    return rf"\frac{{{numerator}}}{{{'9' * len(period)}{'0' * len(fixed)}}}"


def _differ_in_repeats(first: str, second: str) -> bool:
    """Whether two lists differ only as 1, 1, 2 and 1, 2, 2 do. math-verify reads them as sets."""
    ours, theirs = _items(first), _items(second)
    return ours != theirs and set(ours) == set(theirs)


def _items(latex: str) -> list[str]:
    """The items of a list in their canonical forms, sorted. A pair in brackets is one item."""
    items = _BRACKETED.sub(lambda pair: pair[0].replace(",", ";"), latex).split(",")
    return sorted(str(canonical(item)) for item in items)


_GRADERS: dict[str, Grader] = {"text": _same_text, "math": _same_mathematics}
_in_force: ContextVar[Grader] = ContextVar("grader", default=_same_mathematics)


def grader_named(grader: str | Grader) -> Grader:
    """The grader `math` or `text`, or a function of an answer and the right one as it is."""
    if callable(grader):
        return grader
    if grader not in _GRADERS:
        raise unknown("grader", grader, _GRADERS)
    return _GRADERS[grader]


def grader_in_force() -> Grader:
    """The grader of the study at work, and otherwise `math`."""
    return _in_force.get()


@contextmanager
def graded_by(grader: str) -> Iterator[None]:
    """Make every comparison of two answers within the block, by `same_answer`, use this grader."""
    token = _in_force.set(grader_named(grader))
    try:
        yield
    finally:
        _in_force.reset(token)
