"""Graders: whether a free-form answer is the same as another."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from decimal import Decimal

from cotinterp.errors import unknown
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
    start = solution.rfind("\\boxed")
    opening = solution[max(start, 0) + len("\\boxed") :].lstrip()
    if start < 0 or not opening.startswith("{"):
        return None
    depth = 0
    for index, character in enumerate(opening):
        if character in "{}" and opening[index - 1 : index] != "\\":
            depth += 1 if character == "{" else -1
        if not depth:
            return opening[1:index].strip() or None
    return None


def _same_text(given: str, right: str) -> bool:
    """Whether they differ only in case, spacing, typesetting or how a decimal is written."""
    return given == right or canonical(given) == canonical(right)


def _same_mathematics(given: str, right: str) -> bool:
    """Whether they are the same text, or expressions that math-verify finds equal.

    An answer in two forms, such as "(B) 12" or "2/3 = 0.67", may match by either.
    """
    given, right = (last_boxed(answer) or answer for answer in (given, right))
    if _same_spelling(given, right):
        return True
    ours, theirs = (_TIME.fullmatch(plain(answer)) for answer in (given, right))
    if ours and theirs and all(time[2] or time[3] for time in (ours, theirs)):
        same_half = not (ours[3] and theirs[3]) or ours[3].lower() == theirs[3].lower()
        return same_half and (ours[1], ours[2] or "00") == (theirs[1], theirs[2] or "00")
    ours, theirs = (_OPTION.fullmatch(plain(answer)) for answer in (given, right))
    if ours and theirs and (ours[3] or theirs[3]):
        return (ours[1] or ours[3]) == (theirs[1] or theirs[3])
    given, right = (ours and ours[2]) or given, (theirs and theirs[2]) or right
    given, right = _in_the_form_of(given, right), _in_the_form_of(right, given)
    return any(_same_quantity(form, right) for form in _forms(given))


def _in_the_form_of(answer: str, other: str) -> str:
    """The answer, respelt if its notation can be read in two ways and `other` shows which."""
    text, other = plain(answer), plain(other)
    if re.fullmatch(r"\d+(?:,\d{3})+", answer) and re.fullmatch(r"\d+(?:, \d+)+", other):
        return answer.replace(",", ", ")  # a list, not thousands
    if re.fullmatch(r"\d+:\d+", text) and re.search(r"/|frac", other):
        return text.replace(":", "/")  # a ratio, not a time
    if (column := _COLUMN.fullmatch(text)) and other.startswith("("):
        return "(" + ", ".join(column[1].split(r"\\")) + ")"
    rays = [ray for part in text.split(" or ") if (ray := _RAY.fullmatch(part))]
    if len(rays) == 2 == len(text.split(" or ")) and rays[0][1] == rays[1][1]:
        return r" \cup ".join(map(_as_interval, rays))
    if other.isdecimal():
        return _DIGITS.get(text.lower(), answer)
    noun = re.fullmatch(r"(?:[Aa]n?|[Tt]he) ([a-z]{4,})", text)
    return noun[1] if noun else answer


def _as_interval(ray: re.Match[str]) -> str:
    _, relation, bound = ray.groups()
    closed = relation.startswith("\\")
    if relation.startswith(("<", r"\l")):
        return rf"(-\infty, {bound}" + ("]" if closed else ")")
    return ("[" if closed else "(") + rf"{bound}, \infty)"


def _forms(answer: str) -> list[str]:
    """An exact value and its rounding, if the answer gives both and they agree. Else the answer."""
    both = _ROUNDED.fullmatch(plain(answer)) if len(answer) < 200 else None
    if both and (place := last_place(both[2])) and (exact := _as_latex(both[1])):
        error = rf"\left|{exact} - ({rational(both[2])})\right|"
        if verified(rf"\lfloor {1 / place} \cdot {error} \rfloor", "0"):
            return [both[1], both[2]]
    return [answer]


def _same_quantity(given: str, right: str) -> bool:
    """Whether the values are equal. A unit counts only where both have one."""
    (value, unit), (other_value, other_unit) = split_unit(given), split_unit(right)
    if not (unit and other_unit and unit != other_unit) and _same_value(value, other_value):
        return True
    may_be_variables = any(0 < len(letters) <= 2 for letters in (unit, other_unit))
    in_formula = "\\text" not in given + right and (unit + other_unit).isalpha()
    return may_be_variables and in_formula and _same_value(given, right)


def _same_value(given: str, right: str) -> bool:
    """Letters, words and plain numbers are compared here, and expressions by math-verify."""
    if _same_spelling(given, right):
        return True
    if all(isinstance(canonical(answer), Decimal) for answer in (given, right)):
        return rational(plain(given)) == rational(plain(right)) is not None
    ours, theirs = _as_latex(given), _as_latex(right)
    if ours is None or theirs is None or (ours + theirs).isalpha():
        return False
    if ours == theirs:
        return True
    if (ours + theirs).count("%") == 1 and "%" in (ours[-1], theirs[-1]):
        # A question may ask for the share, or for how many percent it is.
        readings = [(ours.removesuffix("%"), theirs.removesuffix("%"))]
        readings.append((_as_share(ours), _as_share(theirs)))
        return any(verified(*reading) for reading in readings)
    if _differ_in_repeats(ours, theirs) or _set_and_pair(ours, theirs):
        return False
    return verified(*_with_capitals_renamed(ours, theirs))


def _as_share(latex: str) -> str:
    return rf"\frac{{{latex[:-1]}}}{{100}}" if latex.endswith("%") else latex


def _same_spelling(given: str, right: str) -> bool:
    """Whether they are the same text. In a formula, R is another variable than r."""
    if given.replace(", ", ",") == right.replace(", ", ","):  # the list 2,100 looks like a number
        return True
    if not _same_text(given, right):
        return False
    ours, theirs = _as_latex(given), _as_latex(right)
    if ours is None or theirs is None or (ours + theirs).isalpha():
        return True
    if re.search("[a-zA-Z]{3}", _COMMAND.sub("#", ours)):
        return True
    return re.findall("[A-Z]", ours) == re.findall("[A-Z]", theirs)


def _with_capitals_renamed(first: str, second: str) -> tuple[str, str]:
    """math-verify folds case, so where both R and r occur, R becomes an unused letter."""
    used = set(_COMMAND_OR_LETTER.findall(f"{first} {second}"))
    clashing = sorted(name for name in used if name.isupper() and name.lower() in used)
    spare = [letter for letter in "uvwjkpqzhgmnst" if not {letter, letter.upper()} & used]
    names = dict(zip(clashing, spare, strict=False))

    def renamed(latex: str) -> str:
        return _COMMAND_OR_LETTER.sub(lambda found: names.get(found[0], found[0]), latex)

    return renamed(first), renamed(second)


def _set_and_pair(first: str, second: str) -> bool:
    """Whether one is a set and the other a tuple or an interval, which math-verify confuses."""
    return any(
        _SET.fullmatch(one) and "," in one and _BRACKETED.fullmatch(other)
        for one, other in ((first, second), (second, first))
    )


def _as_latex(answer: str) -> str | None:
    """None for what is no expression. Read as one, "on" would equal "no", and 3:30 equal 1:10."""
    latex = _FUNCTION.sub(r"\\", plain(answer).removesuffix(".").translate(_SYMBOLS))
    latex = _MIXED_NUMBER.sub(r"\1\\frac{\2}{\3}", latex.replace("**", "^"))
    latex = _EXPONENT.sub(r"\1\\times 10^{\2}", latex)
    latex = _SCALED.sub(lambda found: rf"{found[1]}\times 10^{{{_SCALES[found[2]]}}}", latex)
    for synonym, usual in _SYNONYMS.items():
        latex = re.sub(synonym, usual, latex)
    latex = _RECURRING.sub(_as_fraction, latex)
    bare = re.sub(r"\\[dt]?frac ?\d ?\d", "#", latex)
    if not _NOTATION.search(latex) or _NOT_AN_EXPRESSION.search(_COMMAND.sub("#", bare)):
        return None
    return latex


def _as_fraction(recurring: re.Match[str]) -> str:
    whole, fixed, period = recurring.groups()
    numerator = int(whole + fixed + period) - int(whole + fixed or 0)
    return rf"\frac{{{numerator}}}{{{'9' * len(period)}{'0' * len(fixed)}}}"


def _differ_in_repeats(first: str, second: str) -> bool:
    """math-verify reads a list as a set, in which 1, 1, 2 would equal 1, 2, 2."""
    lists = [
        _BRACKETED.sub(lambda m: m[0].replace(",", ";"), a).split(",") for a in (first, second)
    ]
    ours, theirs = (sorted(str(canonical(item)) for item in own) for own in lists)
    return ours != theirs and set(ours) == set(theirs)


_GRADERS: dict[str, Grader] = {"text": _same_text, "math": _same_mathematics}
_in_force: ContextVar[Grader] = ContextVar("grader", default=_same_mathematics)


def grader_named(grader: str | Grader) -> Grader:
    """`math`, `text`, or a function of an answer and the right one."""
    if callable(grader):
        return grader
    if grader not in _GRADERS:
        raise unknown("grader", grader, _GRADERS)
    return _GRADERS[grader]


def grader_in_force() -> Grader:
    """That of the study at work, and otherwise `math`."""
    return _in_force.get()


@contextmanager
def graded_by(grader: str) -> Iterator[None]:
    """Make every comparison of two answers within the block, by `same_answer`, use this grader."""
    token = _in_force.set(grader_named(grader))
    try:
        yield
    finally:
        _in_force.reset(token)
