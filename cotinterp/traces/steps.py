"""From the text of each token to a turn: its format, its steps and its answer span.

A step is a sentence or a line. Cuts fall on token boundaries, and never inside a character,
because a character that spans tokens is the text of the token that completes it. Wherever tokens
are taken, a string serves too: its characters are the tokens.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

from cotinterp.traces.answers.voice import is_asserted
from cotinterp.traces.formats import FORMATS, PLAIN, Format, Split, split_calls
from cotinterp.traces.spans import Turn

_BREAK = re.compile(
    r"""\n(?=[^\S\n]*\S)                                  # the last of a run of line breaks
      | [.!?]["'\u201d\u2019)\]*]{0,4}(?=[ \t]+[^\sa-z])  # a sentence end, then a new sentence
      | [\u3002\uff01\uff1f](?=[^\s\u201d\u300d\uff09])   # the same in Chinese and Japanese
    """,
    re.VERBOSE,
)
_NOT_AN_END = re.compile(
    r"""(?: \n[ \t*#(]*(?:Step\ )?(?:\d{1,3}|[A-Za-z])    # a list marker
          | \b(?:Mr|Mrs|Ms|Dr|Prof|St|vs|Fig|Eq|approx|e\.g|i\.e|U\.S)
        )\Z""",
    re.VERBOSE,
)
_ANNOUNCES_ANSWER = re.compile(
    r"""\b(?:(?:so|and|thus|the|my|our|final|correct|right|best)\ ){0,4}
          (?:answer|option|choice)[*\s]{0,4}(?:is\b|would\ be\b|:)(?:[:\s$*(\[\\]{1,8}boxed)?
      | \\boxed | ^\#\#\#\# | <answer>
    """,
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_CONNECTIVE = re.compile(
    r"\b(?:therefore|so|thus|hence|then|finally|overall|in conclusion|I (?:think|believe)|that)\b",
    re.IGNORECASE,
)
_LOOK_BACK = 240
_FEW_WORDS = 4
UNSETTLED_STEPS = 4
"""Further tokens can change only this many of a turn's last steps."""


def _offsets(tokens: Sequence[str]) -> Sequence[int]:
    """The character at which each token starts, and then the length of them all."""
    return range(len(tokens) + 1) if isinstance(tokens, str) else [0, *accumulate(map(len, tokens))]


def positions_of(characters: Sequence[range], tokens: Sequence[str]) -> tuple[range, ...]:
    """The tokens that hold each of these stretches of their text."""
    at = _offsets(tokens) if characters else ()
    return tuple(range(bisect_right(at, r.start) - 1, bisect_left(at, r.stop)) for r in characters)


def _joined(tokens: Sequence[str]) -> str:
    return tokens if isinstance(tokens, str) else "".join(tokens)


def _breaks(text: str) -> Iterator[int]:
    """The characters at which a new sentence or line begins."""
    lines = "\n" + text  # so that a list marker on the first line is like any other
    for match in _BREAK.finditer(lines, 1):
        at = match.start()
        if lines[at] != "." or not _NOT_AN_END.search(lines, max(at - 24, 0), at):
            yield match.end() - 1


def split_steps(tokens: Sequence[str], start: int = 0) -> tuple[range, ...]:
    """Tile `tokens` with steps, numbered from position `start`. Blank text has none."""
    text = _joined(tokens)
    if not text.strip():
        return ()
    at = _offsets(tokens)
    cuts = sorted({0, len(tokens), *(bisect_left(at, character) for character in _breaks(text))})
    # A fragment with no word in it joins the step before it.
    starts = [a for a, b in pairwise(cuts) if any(map(str.isalnum, text[at[a] : at[b]]))]
    return tuple(range(start + a, start + b) for a, b in pairwise([0, *starts[1:], len(tokens)]))


def _closing_statement(tokens: Sequence[str], steps: Sequence[range]) -> int | None:
    """The position at which a plain completion begins to state its answer, if it ends on that.

    The statement is in the last step, or in the one before a last step of a few words. Whatever
    leads up to it in the same sentence is CoT, unless that is a bare connective.
    """
    for step in reversed(steps[-2:]):
        step_tokens = tokens[step.start : step.stop]
        text = _joined(step_tokens)
        if announcements := list(_ANNOUNCES_ANSWER.finditer(text)):
            lead = text[: announcements[-1].start()]
            if not is_asserted(lead[-_LOOK_BACK:], ""):
                return None
            if not any(map(str.isalnum, _CONNECTIVE.sub("", lead))):
                return step.start
            return step.start + bisect_left(_offsets(step_tokens), len(lead.rstrip()))
        if len(text.split()) > _FEW_WORDS:
            break
    return None


def read_turn(
    tokens: Sequence[str],
    start: int,
    *,
    finished: bool,
    stop_token: bool,
    formats: Sequence[Format] = (),
) -> Turn:
    """The turn that the model wrote from `start` on, in the first of `formats` that fits it.

    `finished` is false if it was cut off, and `stop_token` true if its last token is one.
    """
    stop = len(tokens) - stop_token
    split = split_calls(_joined(tokens[:start]), _joined(tokens[start:stop]), formats)
    return lay_out(tokens, range(start, stop), split, finished)


def lay_out(tokens: Sequence[str], written: range, split: Split, finished: bool) -> Turn:
    """The turn at the positions `written`, from how the characters of its text are split."""
    format, parts, call_texts = split
    start = written.start
    at = _offsets(tokens[start : written.stop])
    call_edges = [*(start + bisect_right(at, call.start) - 1 for call in call_texts), written.stop]
    calls = tuple(range(*edges) for edges in pairwise(call_edges))
    stop = call_edges[0]
    ends = at[1 : stop - start + 1]

    def positions(characters: range) -> range:
        """The tokens that end inside these characters; a marker's tokens are left out."""
        first = bisect_left(ends, characters.start) + 1 if characters.start else 0
        return range(start + first, start + max(first, bisect_right(ends, characters.stop)))

    steps: list[range] = []
    for part in map(positions, parts.cot):
        steps += split_steps(tokens[part.start : part.stop], part.start)
    answer = range(stop, stop) if parts.answer is None else positions(parts.answer)
    if format is PLAIN and finished and (cut := _closing_statement(tokens, steps)) is not None:
        steps = [range(step.start, min(step.stop, cut)) for step in steps if step.start < cut]
        answer = range(cut, stop)
    closed = finished if format is PLAIN else parts.closed
    is_usual = format.name in FORMATS and FORMATS[format.name].closing == format.closing
    closing = "" if is_usual else format.closing
    return Turn(start, len(tokens), format.name, tuple(steps), answer, closed, calls, (), closing)
