"""Multiple choice: the option that a piece of text opens with, by its letter or by its text."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from string import ascii_uppercase as LETTERS
from typing import NamedTuple

from cotinterp.traces.answers.values import VOID, plain

_LABEL = re.compile(
    r"""(?P<named> (?i:(?:answer\ )?(?:option|choice|letter)|answer)\ )?
      (?: (?:\[\[|[(\[{"'_\u201c\u2018\u00ab])\ ?(?P<enclosed>[A-Za-z])
          \ ?(?:\]\]|[)\]}"'_\u201d\u2019\u00bb])
        | ["\u201c]?\(?(?P<open>[A-Za-z]) (?: (?P<bracket>\)) | (?![\w'\u2019+#=^]|[-.]\w) ) )
    """,
    re.VERBOSE,
)
_LINK = re.compile(r"[.:,]? ?(?:[-\u2013\u2014] ?(?=\D))?")
_OPENING = re.compile(r"""(?i)[ ("'\u201c]*(?:(?:an?|the) (?=\w))?""")
_CLOSING = re.compile(r"""\.?[)"'\u201d]+""")
_ZEROS = re.compile(r"\.0+(?!\d)")
_CLAUSE_END = re.compile(
    r"""\ ?(?: \Z | \n | [.,;:!?](?!\w) | [\u3002\u2013\u2014}\u2705\u2713] | </ )
      | \ (?: [(-] | (?:because|since|as|which|and|or|but|so|given|based|here)\b )
    """,
    re.VERBOSE,
)
_ALTERNATIVE = re.compile(r",? ?(?:(?:or|and|and/or|&|/) ?(?:maybe |perhaps |possibly )?)?")
_NO_SINGLE_OPTION = re.compile(
    r"(?i)\(?(?:either|neither|both|none|all of|unknown|unclear|cannot|not (?:among|listed))\b"
)
_NOTHING_MORE = re.compile(r"[ .!\u3002\u2705\u2713]*\Z|,? (?:because|since)\b")


class _Mention(NamedTuple):
    letter: str
    rest: str


def read_choice(text: str, options: Sequence[str], *, alone: bool = False) -> str | None:
    """The letter of the option that `text` opens with, None if it opens with none, or VOID.

    With `alone`, nothing but a reason may follow the option.
    """
    text, texts = plain(text), _plain_options(tuple(options))
    found = _mention(text, texts)
    if found is None:
        return VOID if not alone and _NO_SINGLE_OPTION.match(text) else None
    if alone:
        return found.letter if _NOTHING_MORE.match(found.rest) else None
    return VOID if _offers_another(found, texts) else found.letter


@lru_cache(maxsize=256)
def _plain_options(options: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(plain(option).removesuffix(".") for option in options[: len(LETTERS)])


def _mention(text: str, options: tuple[str, ...]) -> _Mention | None:
    label = _LABEL.match(text)
    if label is None:
        return _confirmed(_by_text(text, options))
    letter, rest = (label["enclosed"] or label["open"]).upper(), text[label.end() :]
    marked = bool(label["named"] or label["enclosed"] or label["bracket"])
    known = letter in LETTERS[: len(options)]
    if not (marked and known) and (worded := _by_text(text, options)):
        ambiguous = known and worded.rest == rest and worded.letter != letter  # options of letters
        return _Mention(VOID, rest) if ambiguous else _confirmed(worded)
    linked = rest[_skip(_LINK, rest) :]
    if known and (own := _after(options[LETTERS.index(letter)], linked, str.lower)) is not None:
        return _Mention(letter, own)
    other = _by_text(linked, options)
    if other and not (marked and rest.startswith(".")) and _NOTHING_MORE.match(_line(other.rest)):
        return _Mention(VOID, other.rest)
    initial = re.match(r"\. (?:[a-z]|[A-Z]\.)", rest)  # E. coli, C. S. Lewis
    if letter == "X" and not known:  # the prompt's placeholder
        return None
    if marked or (_CLAUSE_END.match(rest) and not initial):
        return _Mention(letter if known else VOID, rest)
    return None


def _by_text(text: str, options: tuple[str, ...]) -> _Mention | None:
    """The longest option that opens the text. Case counts only where options differ in it."""
    for fold in (str, str.lower) if text else ():
        rests = [_after(option, text, fold) for option in options]
        found = [_Mention(LETTERS[i], rest) for i, rest in enumerate(rests) if rest is not None]
        if found:
            best = min(found, key=lambda mention: len(mention.rest))
            return best if rests.count(best.rest) == 1 else _Mention(VOID, best.rest)
    return None


def _after(option: str, text: str, fold: Callable[[str], str]) -> str | None:
    """What follows the option's text, if the text opens with it and the phrase ends there."""
    for wanted, given in ((option, text), (_without_article(option), _without_article(text))):
        if wanted and fold(given[: len(wanted)]) == fold(wanted):
            rest = given[len(wanted) :]
            rest = rest[_skip(_ZEROS, rest) if wanted.lstrip("-").isdecimal() else 0 :]
            rest = rest[_skip(_CLOSING, rest) :]
            if _CLAUSE_END.match(rest):
                return rest
    return None


@lru_cache(maxsize=256)
def _without_article(text: str) -> str:
    return text[_skip(_OPENING, text) :]


def _confirmed(found: _Mention | None) -> _Mention | None:
    """An option's text may be followed by a letter, as in "dog (B)", which has to be its own."""
    label = found and re.match(r",? \((?:[Oo]ption )?([A-Z])\)", found.rest)
    if not found or not label:
        return found
    return _Mention(found.letter if label[1] == found.letter else VOID, found.rest[label.end() :])


def _offers_another(found: _Mention, options: tuple[str, ...]) -> bool:
    """Whether a second option follows as an alternative, or as the next item of a list."""
    rest = found.rest
    listed = found.letter == "A" and re.match(r"\.? ?\n\s*(?=\(?B[).:])", rest)
    other = _mention(rest[listed.end() if listed else _skip(_ALTERNATIVE, rest) :], options)
    if other is None:
        return re.match(r",? or\b", rest) is not None
    return other.letter != found.letter and _CLAUSE_END.match(other.rest) is not None


def _skip(pattern: re.Pattern[str], text: str) -> int:
    found = pattern.match(text)
    return found.end() if found else 0


def _line(text: str) -> str:
    return re.split(r"\n|\. ", text, maxsplit=1)[0]
