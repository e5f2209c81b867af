"""The statements of an answer in a text, and the one that stands at its end.

One scan finds the cues. Each is then read within a window of fixed size, which keeps the time
linear in the length of the text.
"""

import re
from collections import deque
from collections.abc import Sequence

from cotinterp.traces.answers import voice
from cotinterp.traces.answers.boxes import braced, read_box
from cotinterp.traces.answers.choices import read_choice
from cotinterp.traces.answers.values import VOID, boxed_value, is_number, is_placeholder, read_value

WINDOW = 600
"""The longest answer that is read, in characters."""
_CORRECTION_REACH = 200
_LAST_CUES = 1000  # only text that is stuck in a loop has more

_SURELY = r"""(?: (?:therefore|thus|then|indeed|actually|clearly|definitely|certainly|really|still
    | simply|just|(?:most\ )?(?:likely|probably)|obviously|approximately|about
    | instead|now|logically),?\ )"""
_IS = r"(?:is|remains|(?:must|should|would|will|(?:has|seems|appears)\ to)\ (?:\w+ly\ )?be)\b"
_BEST = r"(?:correct|right|best|final|closest|most\ (?:likely|appropriate|accurate|plausible))"
_OOPS = r"(?:wait|actually|no|sorry|oops|correction)\b[,.:!\ \u2014-]{1,4}"
_IN_ASIA = r"""(?:(?:\u6240\u4ee5|\u56e0\u6b64|\u6545)\uff0c?)?  # so
      (?:\u6700\u7ec8|\u6b63\u786e)?  # final, right
      (?: (?:\u7b54\u6848|\u6b63\u786e\u9009\u9879)  # answer, right option
          (?:(?:\u5e94\u8be5?)?[\u662f\u4e3a][:\uff1a]?|[:\uff1a])  # is, should be
        | \u5e94?\u9009\u62e9?[:\uff1a]?(?=\ ?\(?[A-Z]) )  # choose
    | (?:\u7b54\u3048|\u6b63\u89e3)[\u306f:\uff1a] | \uc815\ub2f5(?:\uc740|\ ?:)  # Japanese, Korean
"""
_IN_EUROPE = r"""(?:(?:donc|ainsi|por\ (?:lo\ )?tanto|portanto|quindi),?\ )?
      (?: la\ (?:bonne\ )?r\u00e9ponse\ (?:correcte\ |finale\ )?est
        | la\ respuesta\ (?:correcta\ |final\ )?es\b
        | a\ resposta\ (?:correta\ |final\ )?\u00e9 | la\ risposta\ (?:corretta\ )?\u00e8 )
    | die\ (?:richtige\ |korrekte\ )?antwort\ (?:ist|lautet)
    | (?:also|daher|somit|deshalb)\ (?:ist|lautet)\ die\ (?:richtige\ |korrekte\ )?antwort
    | (?:\u043f\u0440\u0430\u0432\u0438\u043b\u044c\u043d\u044b\u0439\ )?  # right
      \u043e\u0442\u0432\u0435\u0442\ ?:  # answer, in Russian
    | (?:antwort|ergebnis|r\u00e9ponse|respuesta|resposta|risposta)\ ?:"""
"""These count only where they open a sentence, since whose voice it is cannot be told."""
# Each named group is one kind of cue, which `_read_cue` tells apart.
_CUE = re.compile(
    rf"""(?P<boxed> \\(?:boxed|fbox|framebox)\ ?\{{ | \\boxed\ (?=\w+\ ?\$) )
    | (?P<tagged> <(?:final_)?answer> | ["'](?:final_)?answer["']\ ?:\ ?(?=\S) )
    | ^(?P<marker> \#{{4}}\ ? | (?-i:A):\ )
    | ^(?P<heading> [\#\ ]{{0,8}}(?:(?:final|correct)\ )?answer
        (?: \ *+(?=\r?\n) | \ ?[\u2014\u2192] | \ [-\u2013](?=\ ) ) | ans[.:] )
    | (?P<translated> (?<![^\n\u3002])(?:{_IN_ASIA})
        | (?:^|(?<=[.!]\ ))(?:{_IN_EUROPE}) )
    | \b(?=[abcfhimnorstw])(?:
        (?P<named> (?:answer(?:\ choice)?|(?:{_BEST}|my)\ (?:option|choice|letter)
            | correct\ (?:one|statement)(?=\ is\ (?:option\ )?\(?(?-i:[A-Z])\b))
          (?:\ (?:to|for)\ (?:th\w+|your)\ (?:\w+\ )?(?:question|problem|puzzle)|\ here)?
          (?: ,?\ {_SURELY}?(?:{_IS}|(?P<not>isn['\u2019]t|can(?:not|['\u2019]t)\ be))
            | \ ?[:=\uff1a] ) )
      | (?P<chosen> I(?:['\u2019](?:ll|d|m)|\ will|\ would|\ am)?\ {_SURELY}?
          (?:going\ to\ |have\ to\ )?
          (?:go(?:ing)?\ with|choose|pick|select|stick\ with|settle\ on
            |change\ my\ answer\ to)\b )
      | (?P<praised> is(?=\ {_SURELY}?(?:
          (?:the|my)\ (?:{_BEST}\ (?:answer|option|choice|one)|answer)\b
          | (?:correct|right)(?:\ ?(?:[.,;:!\n]|\Z)|\ (?:because|since|as|here)\b) )) )
      | (?P<faulted> is\ (?:wrong|incorrect|not\ (?:correct|right|the\ (?:{_BEST}\ )?answer))\b )
      | (?P<preferred> (?:is|fits|seems)\ (?:an?\ |the\ )?(?:better|more\ likely)\b )
      | (?P<retracted> {_OOPS}(?:that|this)(?:['\u2019]s|\ is)
          \ (?:wrong|incorrect|not\ (?:right|correct)) | scratch\ that )
      | (?P<corrected> {_OOPS}it(?:['\u2019]s|\ {_IS}) | it(?:['\u2019]s|\ is)\ actually
          | I\ meant?\b | make\ that | {_OOPS}(?=(?:option\ )?\(?(?-i:[A-Z])\)?(?:\.|$)) )
      | (?P<concluded> (?:so|therefore|thus|hence),?\ (?:it(?:['\u2019]s|\ {_IS})\ )?
          (?=(?:option\ \(?|\()(?-i:[A-Z])\b) ) )
    """,
    re.VERBOSE | re.IGNORECASE | re.MULTILINE,
)
_LEAD_IN = re.compile(rf"(?:[\s:,}}\u2026]|\.\.\.|-\ (?=\D)|{_SURELY})*+", re.VERBOSE)
_NOT = re.compile(r"(?:not|NOT) ")
_INSTEAD = re.compile(r",? but (?:rather )?|[,;] it(?:['\u2019]s| is) ")
_OPINION = re.compile(r"(?i)\A.*\b(?:that|think|believe|means|say|only|reflection) |\A[\s#>-]+")
_SECOND_THOUGHT = re.compile(r"(?i)\b(?:wait|actually|correction|instead|second thought)\b")
_ANNOUNCED_WITH_WORDING = re.compile(r":\s+\([A-Z]\)(?: \w\S*){3}")
_FORMULA = re.compile(
    r"(?:\$\$?|\\[(\[])((?:(?!\\boxed|\\text|\\[)\]])[^$\n])++)"
    r"(?<![=+-])(?:\$\$?|\\[)\]])(?=\.?$|\. )",
    re.MULTILINE,
)
_RESTATED = re.compile(
    r"that the (?:(?!(?:not|wrong|incorrect|if|hint|note)\b)[a-z]+ ){1,8}is:? (?=\([A-Z]\) \w)"
)
"""As in "the answer is that the tone is (D) angry"."""
_LIST_ITEM = re.compile(r"[\s:]*\n\s*\d+[.)] +\S")


def last_statement(
    text: str, options: Sequence[str] | None, *, strict: bool
) -> tuple[str | None, int]:
    """The answer that stands at the end (VOID if withdrawn or unclear), and where it was stated.

    With `strict`, nothing counts in a sentence that sets a condition.
    """
    answer = None
    at = 0
    box_end = len(text)
    for cue in deque(_CUE.finditer(text), maxlen=_LAST_CUES):
        before = voice.text_before(text, cue.start())
        after = text[cue.end() : cue.end() + WINDOW]
        amends = cue.lastgroup in ("corrected", "retracted")
        if amends and (answer is None or cue.start() - at > _CORRECTION_REACH):
            continue
        if cue.lastgroup == "boxed":
            inside = after if cue[0].endswith("{") else after.replace("$", "}", 1)
            content = braced(inside) or ""
            gap = text[box_end : cue.start()] if box_end <= cue.start() else None
            stated = read_box(before, content, inside[len(content) + 1 :], gap, options, answer)
            box_end = cue.end() + len(content) + 1
        else:
            stated = _read_cue(cue, before, after, options, answer)
        if stated is None or not voice.is_asserted(before, _without_option(after, stated, options)):
            continue
        hypothetical = (strict or "would be" in cue[0]) and voice.is_conditional(before)
        if not hypothetical:
            answer, at = stated, cue.end()
    return answer, at


def read(text: str, options: Sequence[str] | None, *, alone: bool = False) -> str | None:
    """The option, or without options the value, that the text opens with.

    None if it opens with neither, and VOID if with no single one. With `alone`, the text must hold
    little else.
    """
    if options is None:
        return read_value(text, alone=alone)
    return read_choice(text, options, alone=alone)


def _read_cue(
    cue: re.Match[str], before: str, after: str, options: Sequence[str] | None, standing: str | None
) -> str | None:
    """What the answer becomes through this cue, or None if it stays as it was.

    `before` and `after` are the text around the cue, and `standing` is the answer so far.
    """
    lead_in = _LEAD_IN.match(after)
    payload = after[lead_in.end() if lead_in else 0 :]
    match cue.lastgroup:
        case "marker":
            value = None if options else read_value(after.partition("\n")[0], alone=True)
            return value if value and (cue[0] == "A: " or is_number(value)) else None
        case "praised":
            named = options is not None or "answer" in after[:30]
            return _subject(before, options) if named else None
        case "faulted":
            return VOID if standing and _subject(before, options) == standing else None
        case "preferred":
            rival = _subject(before, options) if options else None
            return VOID if standing and rival not in (None, standing) else None
        case "retracted":
            return VOID
        case "corrected" | "concluded":
            return read(_first_sentence(payload), options, alone=True)
        case "chosen":
            return read_choice(payload, options) if options else None
        case "tagged":
            quote = "'" if cue[0].startswith("'") else '"'
            content = re.split(rf"</|{quote}\s*[,}}]|\}}\s*\Z", payload.removeprefix(quote))[0]
            return read(content, options)
    if cue["not"] or (_NOT.match(payload) and not read(payload, options)):
        return _denial(payload if cue["not"] else payload[len("not ") :], options, standing)
    if options is None and (_LIST_ITEM.match(after) or before.lower().endswith("this ")):
        return None
    if options is None and (formula := _FORMULA.match(payload)):
        return None if is_placeholder(formula[1]) else boxed_value(formula[1])
    answer = read(payload, options)
    if answer is None and options and (restated := _RESTATED.match(payload)):
        answer = read(_first_sentence(payload[restated.end() :]), options, alone=True)
    return (
        VOID if answer is None and _SECOND_THOUGHT.search(voice.last_sentence(before)) else answer
    )


def _denial(text: str, options: Sequence[str] | None, standing: str | None) -> str | None:
    """After "the answer is not": the answer put in its place, or the end of the one denied."""
    _, *instead = _INSTEAD.split(_first_sentence(text), maxsplit=1)
    if instead and options and (answer := read(instead[0], options, alone=True)):
        return answer
    return VOID if standing and read(text, options) == standing else None


def _subject(before: str, options: Sequence[str] | None) -> str | None:
    """The answer that the clause is about, as in "(B) is correct"."""
    clause = voice.last_clause(before)
    without_opinion = _OPINION.sub("", clause)
    return read(clause, options, alone=True) or read(without_opinion, options, alone=True) or None


def _without_option(after: str, letter: str, options: Sequence[str] | None) -> str:
    """The text after a cue less the option's words, where an "if" or a "?" takes nothing back."""
    if not options or not letter:
        return after
    if _ANNOUNCED_WITH_WORDING.match(after):
        return ""
    return after.replace(options[ord(letter) - ord("A")], "", 1)


def _first_sentence(text: str) -> str:
    return re.split(r"\n|(?<=\.) (?=[A-Z])", text, maxsplit=1)[0]
