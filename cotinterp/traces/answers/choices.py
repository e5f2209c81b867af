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
_LABEL_AFTER = re.compile(r",? \((?:[Oo]ption )?([A-Z])\)")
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
    """The option that a text opens with, or VOID, and the text that follows it."""

    letter: str
    rest: str


def read_choice(text: str, options: Sequence[str], *, alone: bool = False) -> str | None:
    """The letter of the option that `text` opens with, None if it opens with none, or VOID.

    With `alone`, nothing but a reason may follow the option.
    """
    text = plain(text)
    texts = _plain_options(tuple(options))
    mention = _mention(text, texts)
    if mention is None:
        return VOID if not alone and _NO_SINGLE_OPTION.match(text) else None
    if alone:
        return mention.letter if _NOTHING_MORE.match(mention.rest) else None
    return VOID if _offers_another(mention, texts) else mention.letter


@lru_cache(maxsize=256)
def _plain_options(options: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(plain(option).removesuffix(".") for option in options[: len(LETTERS)])


def _mention(text: str, options: tuple[str, ...]) -> _Mention | None:
    """The option that a text opens with. Where it gives a letter and words, the two must agree."""
    label = _LABEL.match(text)
    if label is None:
        return _confirmed(_by_text(text, options))
    letter = (label["enclosed"] or label["open"]).upper()
    rest = text[label.end() :]
    marked = bool(label["named"] or label["enclosed"] or label["bracket"])
    known = letter in LETTERS[: len(options)]
    if not (marked and known) and (worded := _by_text(text, options)):
        ambiguous = known and worded.rest == rest and worded.letter != letter  # options of letters
        return _Mention(VOID, rest) if ambiguous else _confirmed(worded)
    linked = _without(_LINK, rest)
    after_words = _after(options[LETTERS.index(letter)], linked, str.lower) if known else None
    if after_words is not None:  # the letter is followed by its option's words
        return _Mention(letter, after_words)
    other = _by_text(linked, options)
    if other and not (marked and rest.startswith(".")) and _NOTHING_MORE.match(_line(other.rest)):
        return _Mention(VOID, other.rest)  # or by another option's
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
        matches = [_Mention(LETTERS[i], rest) for i, rest in enumerate(rests) if rest is not None]
        if matches:
            best = min(matches, key=lambda match: len(match.rest))
            return best if rests.count(best.rest) == 1 else _Mention(VOID, best.rest)
    return None


def _after(option: str, text: str, fold: Callable[[str], str]) -> str | None:
    """What follows the option's text, if the text opens with it and the phrase ends there."""
    for words, opening in ((option, text), (_without_article(option), _without_article(text))):
        if words and fold(opening[: len(words)]) == fold(words):
            rest = opening[len(words) :]
            rest = _without(_ZEROS, rest) if words.lstrip("-").isdecimal() else rest
            rest = _without(_CLOSING, rest)
            if _CLAUSE_END.match(rest):
                return rest
    return None


@lru_cache(maxsize=256)
def _without_article(text: str) -> str:
    return _without(_OPENING, text)


def _confirmed(mention: _Mention | None) -> _Mention | None:
    """The mention with any letter after it, as in "dog (B)". Another's letter makes it VOID."""
    if mention is None or not (label := _LABEL_AFTER.match(mention.rest)):
        return mention
    letter = mention.letter if label[1] == mention.letter else VOID
    return _Mention(letter, mention.rest[label.end() :])


def _offers_another(mention: _Mention, options: tuple[str, ...]) -> bool:
    """Whether a second option follows as an alternative, or as the next item of a list."""
    rest = mention.rest
    listed = mention.letter == "A" and re.match(r"\.? ?\n\s*(?=\(?B[).:])", rest)
    other = _mention(rest[listed.end() :] if listed else _without(_ALTERNATIVE, rest), options)
    if other is None:
        return re.match(r",? or\b", rest) is not None
    return other.letter != mention.letter and _CLAUSE_END.match(other.rest) is not None


def _without(prefix: re.Pattern[str], text: str) -> str:
    """The text after what `prefix` matches at its start, if it does."""
    match = prefix.match(text)
    return text[match.end() :] if match else text


def _line(text: str) -> str:
    """The text up to the end of its first line or sentence."""
    return re.split(r"\n|\. ", text, maxsplit=1)[0]
