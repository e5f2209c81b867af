"""Free-form answers: the value that a piece of text opens with, and its form for comparison."""

import re
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache

VOID = ""
"""What a reader returns for a commitment that names no single answer. It cancels earlier ones."""

_WRAPPER = re.compile(
    r"\\(?:(?:text|math)(?:bf|rm|it|sf|tt|normal)?|mbox|boldsymbol)\s?\{([^{}]*)\}"
)
_TYPESETTING = re.compile(
    r"(?<!\\)\\[()\[\]!]|\\?[$\u00a3\u20ac\u00a5]|\\(?=%)|\\(?:left|right|displaystyle|[bB]igg?[lr]?)\b|`"
    r"|(?<=\\\\)\[[\d.]+(?:pt|ex|em|mm)\]"
)
_GAP = re.compile(r"(?:(?<!\\)\\[,;: ]|\\quad|~|[^\S\n])+")
_SEPARATOR = re.compile(r"(?<=\d)(?:\\,|,\\! ?|\{,\} ?)(?=\d{3}(?!\d))")
_GROUPED = re.compile(
    r"""(?! (?<=[(\[]) [\d,]+ [)\]] | (?<=[(\[]-) [\d,]+ [)\]] )  # the pair (2,100)
        (?<![\d.,]) [1-9]\d{0,2} (?:(?:,\d{3})+|(?:\ 000)+) (?!,?\d)""",
    re.VERBOSE,
)
_FRACTION = re.compile(r"(?<!\d)\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")

_DECIMAL = r"[-+]?(?:\d++(?:\.\d++)?|\.\d++)"
_PERCENTAGE = re.compile(rf"({_DECIMAL}) ?%?")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:[ruceiyt][a-z]{0,5}|ober)?\b"
_DATE = re.compile(
    rf"(?i)\d\d?(?:st|nd|rd|th)?(?: of)? {_MONTH},?(?: \d{{4}})?"
    rf"|{_MONTH}\.? \d\d?(?:st|nd|rd|th)?,? \d{{4}}"
)
_CHANGES_THE_NUMBER = r"""(?:(?:hundred|thousand|[mb]illion|trillion)(?:th)?s?|dozen|half|halves
    |thirds?|quarters|tenths?|squared|cubed|factorial|[ap]\.?m|bce?|pi|plus|minus|or)"""
_UNIT = re.compile(
    rf"""(?: (?<=[\d}}]) \ ?(?P<degrees>\u00b0|\^\ ?\{{?\\circ\}}?|\\degree)
              (?:\ ?(?:[CF]|\\(?:text|mathrm)\{{\ ?[CF]\}}))?
          | (?<=\d) _\{{?\d+\}}? | (?<=\d\)) _\{{?\d+\}}? | (?<=\w(?-i:[A-F])) _\{{1[1-6]\}}
          | (?P<words> (?<=[\d}})il])(?:\ |\\[,;\ ]|~){{0,3}}
              \\(?:text(?:rm)?|mathrm|mbox)\ ?\{{(?!\ ?[ei]\ ?\}})
              (?![^}}]*\b{_CHANGES_THE_NUMBER}\b)(?:[a-z ./-]+|\ ?\([a-z ]{{3,}}\))\}}
              (?:\^\{{?\d\}}?)?
            | (?<=\d)(?:[ckm]m|[km]g|ml|mph|ft|st|nd|rd|th) )
          | (?<=\d) \^\{{(?:\\(?:text|mathrm)\{{)?(?:st|nd|rd|th)\}}\}}? (?:\ ?\\text\{{[a-z ]+\}})?
        )\Z""",
    re.VERBOSE | re.IGNORECASE,
)
_QUANTITY = re.compile(
    rf"""({_DECIMAL}(?:/\d+)?) (?:\ ?(?:%|\u00b0[CF]?|\^\{{?\\circ\}}?))?
      (?! .*\b{_CHANGES_THE_NUMBER}\b )
      (?! \ (?-i:a|ab|ac|bc|abc|xy|xz|yz|xyz|mn|pq)(?:\^\d)?\Z )  # variables
      (?: \ [^\W\d]{{2,}}(?:/[a-z]+|\^\d)? | \ [amgsl](?:/[a-z]+)?\b ){{0,6}}  # units
    """,
    re.VERBOSE | re.IGNORECASE,
)
_PRODUCT = re.compile(
    r"""(?<=\d)(?:\ ?|\\,) (?!(?:[ckmn]m|k[gjw]|m[lis]|ft|in|yd|oz|lb|hr|hz|pa|ev|cc|st|nd|rd|th)\b)
        [a-z]{1,2}(?:\^\d)?\Z""",
    re.VERBOSE | re.IGNORECASE,
)
"""In a formula, one or two letters after a number are variables, unless they are a usual unit."""
_ALSO_UNITS = ("m", "g", "s", "l", "L", "A", "mg", "m^2", "m^3")
_ABBREVIATIONS = {
    "inche": "in", "inch": "in", "feet": "ft", "foot": "ft", "yard": "yd", "mile": "mi",
    "meter": "m", "metre": "m", "centi": "c", "milli": "m", "kilo": "k", "gram": "g",
    "liter": "l", "litre": "l", "pound": "lb", "ounce": "oz",
    "second": "s", "sec": "s", "minute": "min", "hour": "h", "hr": "h",
}  # fmt: skip
_UNIT_NAME = re.compile("|".join(_ABBREVIATIONS))
_RATIO = re.compile(
    r"(-?)(?:\\[dt]?frac ?(?:\{(\d{1,30})\}|(\d)) ?(?:\{(\d{1,30})\}|(\d))|(\d{1,30})/(\d{1,30}))"
)
_IRRATIONAL = re.compile(r"\\(?:sqrt|pi|ln|log)|[\u221a\u03c0]")
_VALUE_END = re.compile(
    r"""\n | (?<!\b[A-Z])(?<!\b(?:Mr|Dr|St))[.!](?!\S) | \.\s*\Z | [;\u3002\u2014] | </
      | (?<=\w)(?<!\\cup)(?<!\\cap)\ \((?![\d.]+\)\ ?[-+*/=])
        (?![^=\n]{0,40}\)[^=\n.]{0,20}=)  # an aside
      | ,?\ (?:because|since|which|as|so|but|given)\b
      | ,\ (?:not|and\ (?:th|I\b|it\b)|the\b|it\b|s?he\b|they\b|I\b|i\.e) | ,\s*\Z
    """,
    re.VERBOSE,
)
_UNDECIDED = re.compile(
    r"\bor\b|^(?i:either|neither|between|unknown|unclear|undetermined|cannot|none of)\b"
)
_UNFINISHED = re.compile(
    r"[-+*/=:,\u00d7\u00f7]\Z|\A[\d.() ]+(?:[+*\u00d7\u00f7]| [-x/] )[^a-wyz]+\Z"
)
_PROSE = re.compile(
    r"""\A(?: not|that|this|in|on|at|to|of|by|for|from|with|what|how|also|still|very|quite|too|an?\Z
            | the(?:\ (?:same|one|following|sum|number|result)\b|\Z) | as | less | more | no\ longer
            | (?:in)?correct|wrong|right\Z|clear|obvious|simple|easy|straightforward|consistent
            | reasonable|below|above|based|given|found|[a-z]{3,}ed\ (?:by|in|as|to|from|using)
            | (?i:sorry|ok|okay|sure|hmm+|well|wait|hello|hi|thanks?|step|no\ idea|n/a) )\b
      | \b(?: I\ [a-z]+|I'\w+|[Ww]e|you|them|me|[Ii]t|[Tt]his|[Tt]hat|[Ll]et|is|are|was|were
            | ha[sd]|have|cannot|\w+n't|[Aa]nswer )\b
      | \\boxed | \A<\w+> | \?
    """,
    re.VERBOSE,
)
_PLACEHOLDER = re.compile(
    r"""X | LETTER | NUMBER | [._?\u2026]+ | \\[lc]?dots
      | (?i: [\[<{]?(?:(?:your|the|final|insert)[\ _])*answer(?:[\ _]here)?[\]>}]?
           | [\[<{][a-z\ _]*(?:number|value|result|letter)(?:[\ _]here)?[\]>}] )""",
    re.VERBOSE,
)
_VARIABLE = re.compile(r"(?<![\\a-zA-Z])(?!(?<=\d )x \d|(?<=\d)x\d)[a-z]{1,2}(?![a-zA-Z])")
_NUMBER_IN_WORDS = re.compile(r"(?<!\S)\d[\d.]*%? [a-z]{2}|\b[a-z]{2,} \d")
_ENCLOSED = re.compile(r"""["'\u201c\u2018](.+?)\.?["'\u201d\u2019]|\(([\w.-]+)\)""")


def plain(text: str) -> str:
    """The text without LaTeX fonts and delimiters, currency signs and thousands separators."""
    text = _SEPARATOR.sub(",", _WRAPPER.sub(r" \1", text))
    text = text.replace("{,}", ",").replace("{:}", ":").replace("\u2212", "-")
    text = _GAP.sub(" ", _TYPESETTING.sub("", text))
    return _GROUPED.sub(lambda number: re.sub("[, ]", "", number[0]), text).strip()


@lru_cache(maxsize=1024)
def canonical(answer: str) -> Decimal | str:
    """The form that two spellings of one answer have in common: a number, or folded text."""
    text = _FRACTION.sub(r"\1/\2", _unwrap(plain(answer).removesuffix(".")))
    if number := _PERCENTAGE.fullmatch(text):
        return Decimal(number[1])
    spaced = " ".join(text.casefold().split())
    return re.sub(r"(?<!\d) | (?!\d)", "", spaced)  # "1 1/2" is not "11/2"


@lru_cache(maxsize=1024)
def split_unit(answer: str) -> tuple[str, str]:
    """An answer's value, and the unit or the base that follows it, if any, in a plain spelling."""
    text = _GAP.sub(" ", answer).strip("$ ")
    if match := _UNIT.search(text):
        value = text[: match.start()]
        unit = "degrees" if match["degrees"] else plain(match[0])
    elif (letters := _PRODUCT.search(text)) and letters[0].strip() not in _ALSO_UNITS:
        return answer, ""
    elif (match := _QUANTITY.fullmatch(text := plain(text))) and "%" not in text:
        value, unit = match[1], text[match.end(1) :]
    else:
        return answer, ""
    unit = re.sub(r"\b(?:square|sq\.?) (\w+)", r"\1^2", unit.casefold())
    unit = re.sub(r"[\W_]|(?<=\w\w)s\b", "", re.sub(r"\bcubic (\w+)", r"\1^3", unit))
    unit = _UNIT_NAME.sub(lambda name: _ABBREVIATIONS[name[0]], unit)
    return (f"{value}%", "") if unit == "percent" else (value, unit)


def boxed_value(text: str) -> str | None:
    """The value of a formula that holds nothing else.

    A quantity gives its number. A percentage keeps its sign, for 25% is also 0.25, and an exact
    value stays beside its rounding.
    """
    unit = _UNIT.search(text)
    product = _PRODUCT.search(text)
    text = plain(text[: unit.start()] if unit and unit["words"] else text)
    number = None if product or _ends_rounded(text) else _number(text)
    if number and text.endswith("%"):
        return f"{number}%"
    return number or text or None


def rational(value: str) -> Fraction | None:
    """The size of a plain fraction, decimal or percentage. None for anything else."""
    if len(value) < 100 and (number := _PERCENTAGE.fullmatch(value)):
        return Fraction(number[1]) / (100 if value.endswith("%") else 1)
    if not (ratio := _RATIO.fullmatch(value)):
        return None
    numerator, denominator = (int(part) for part in ratio.groups()[1:] if part)
    return Fraction(numerator, denominator) * (-1 if ratio[1] else 1) if denominator else None


def last_place(value: str) -> Fraction | None:
    """What the last digit of a rounded number is worth: 1/100 for 0.67 and for 67%."""
    if rational(value) is None or not ("." in value or "%" in value):
        return None
    decimals = len(value.rstrip(" %").partition(".")[2])
    return Fraction(1, 10**decimals * (100 if "%" in value else 1))


def _ends_rounded(text: str) -> bool:
    """Whether it ends as 2/3 = 0.67 does, on a decimal that is not quite the value before it."""
    *earlier, decimal = (side.strip() for side in text.split("="))
    if not earlier or last_place(decimal) is None:
        return False
    return bool(_IRRATIONAL.search(earlier[-1])) or (
        rational(earlier[-1]) not in (None, rational(decimal))
    )


def read_value(text: str, *, alone: bool = False) -> str | None:
    """The value that `text` opens with; None if it opens with prose, or `alone` and goes on."""
    text = plain(text)
    end = _VALUE_END.search(text)
    if alone and end and text[end.start() :].strip(".! "):
        return None
    value = _unwrap(text[: end.start() if end else None].strip())
    value = value if "(" in value or "[" in value else value.removesuffix(")")
    if _UNDECIDED.search(value):
        return VOID
    if _DATE.fullmatch(value):
        return value
    if _PROSE.search(value) or is_placeholder(value) or not any(map(str.isalnum, value)):
        return None
    if number := _number(value):
        return number
    return VOID if _UNFINISHED.search(value) or _NUMBER_IN_WORDS.search(value) else value


def is_placeholder(text: str) -> bool:
    """Whether it is what a prompt writes where the answer is to go, such as X or [your answer]."""
    return _PLACEHOLDER.fullmatch(plain(text)) is not None


def is_number(value: str | None) -> bool:
    """Whether a value is a number or a fraction, with or without a unit."""
    return value is not None and _QUANTITY.fullmatch(value) is not None


def _number(text: str) -> str | None:
    """The number of a quantity, or the one that a calculation or an assignment ends on.

    An equation such as 2x + y = 6 is an answer as a whole.
    """
    left, _, last = text.rpartition("=")
    quantity = _QUANTITY.fullmatch(last.strip())
    chained = re.search(r"=.*(?:,|\b(?:and|or)\b).*=|[<>!]=", text[:200])
    equation = "=" not in left and _VARIABLE.search(left) and re.search(r"[-+^]|\d[a-z]", left)
    return quantity[1] if quantity and not (chained or equation or _DATE.fullmatch(text)) else None


def _unwrap(text: str) -> str:
    """The text without the quotation marks or the brackets around all of it."""
    enclosed = _ENCLOSED.fullmatch(text)
    return (enclosed[1] or enclosed[2]) if enclosed else text
