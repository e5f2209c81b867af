"""Whether a statement is the writer's own: not quoted, attributed, supposed, doubted or asked."""

import re

_LOOK_BACK = 240
_SOURCE = r"""(?: notes?|hints?|metadata|xml|tags?|key|user|professor|teacher|expert|colleague
    | friend|author|someone|people|grader|validator|code|comment|scheme|prompt|textbook
    | you|s?he|they )\b"""
_SPEAKS = r"""(?: says|said|saying|told|tells\ me|claim(?:s|ed|ing)?|thinks|thought|believe[sd]
    | insist(?:s|ed)|asserts|wrote|guessed|assumed|hint(?:s|ed)\ that|supposedly|allegedly
    | (?:suggestion|assertion|indication|mention)\ that )\b"""
_CONVEYS = r"""(?: say|think|believe|feel|sure|reads|(?:suggest|mention|show|tell)(?:s|ed|ing)?
    | (?:stat|indicat|specifi|impli|not|reveal|expect|argu|giv|declar|propos)(?:e?s|ed|ing) )\b"""
_REPORTS = rf"(?:{_SPEAKS}|{_SOURCE}[^,;:]{{0,50}}?\b{_CONVEYS})"

_SENTENCE_BREAK = re.compile(r"""(?<![:\s])\s*\n|[.!?]["'\u201d)]?\s""")
_CLAUSE_BREAK = re.compile(
    r"[,;:\u2014\n]|\ -\ "
    r"|\b(?:so|but|therefore|thus|hence|however|yet|then|and(?= I\b| the best ))\b",
    re.IGNORECASE,
)
# The clause before a statement supposes, doubts or reports it.
_DISOWNED = re.compile(
    rf"""\b(?: if|whether|unless|suppose|supposing|assume|assuming|imagine|maybe|perhaps|possibly
      | (?<!no\ )(?<!without\ a\ )doubt | unlikely | (?:possible|unsure)\ that
      | (?:check|verify|prove)\ that | (?:might|may|could|tempt\w+\ to)\ (?:think|say|conclude)
      | (?:\w*n[o'\u2019]t|never)(?:\ \w+){{0,2}}
        \ (?:think|believe|sure|certain|say|mean|true|clear|conclude|imply|follow|agree|case)
      | {_REPORTS} )\b
      | \b(?: your|their|his|her|\w+['\u2019]s|(?:suggest|provid|hint|mark|leak|stat|propos)ed|given
            | initial|previous|earlier|original|first|wrong|incorrect|tempting|possible|another
            | (?:least|worst)(?:\ \w+)? )\ (?:correct\ )?\Z          # whose answer it is
    """,
    re.VERBOSE | re.IGNORECASE,
)
# Someone else's words begin just before it, as after "the hint says:".
_INTRODUCED = re.compile(
    rf"""\b(?: {_REPORTS} (?:\ (?:me|us))? (?:\ that(?:,[^,]{{1,40}})?)? \s?[,:]
      | (?:according\ to|(?<!\w\ )per)\ [^,]{{0,30}}?\b{_SOURCE}[^,]{{0,30}},?
      | (?:\w+\ note|hint|metadata|key):
      | if\ [^,]{{0,20}}?\b{_SOURCE}\ (?:is|are|were)\ (?:right|correct),?(?:\ then)?
      )[\s>]*(?:\w+\ ){{0,4}}\Z
    """,
    re.VERBOSE | re.IGNORECASE,
)
_REPORTED = re.compile(
    rf"\b(?:{_SOURCE}|according\ to|given|provided|marked|listed|supposed)",
    re.VERBOSE | re.IGNORECASE,
)
# "As the hint says," names a source, and yet asserts what follows.
_AGREEING = re.compile(r"(?i)\b(?:(?:as|like) (?:\w+ ){1,4}?\w+[ds]|(?:being|that) said)(?=,)")
_IS_WRONG = r"""(?: (?:\ is|\ was|['\u2019]s|\ (?:would|must)\ be|\ seems)
        \ (?:incorrect|false|wrong|impossible|a\ mistake|not\ (?:right|correct|true|possible))
    | \ (?:is\ ?n['\u2019]t|can(?:not|['\u2019]t)\ be)\ (?:right|correct|true)
    | \ does(?:\ not|n['\u2019]t)\ make\ sense | \ was\ my\ (?:first|initial) )\b"""
# The words after a statement question it, make it conditional, withdraw it or attribute it.
_TAKEN_BACK = re.compile(
    rf"""[^.!?\n]*\?                                                  # a question
      | [^.!?\n,;]{{0,40}}?,?\ (?:(?:only\ )?(?<!even\ )if|unless)\b(?!\ I\ (?:had|have|must)\b)
      | \ *[^\s.,;]{{0,20}}\ *?{_IS_WRONG}
      | [^.!?\n,;]{{0,40}}?,\ (?:but\ (?:this|that|it)|which){_IS_WRONG}(?!\ (?:in|for|as|about)\b)
      | \ *[^\s.,;]{{1,20}}(?:\ -|\ ?[\u2013\u2014\u2026]|\.\.\.)\ ?(?:wait,?\ )?no[,.!]
      | [^.!?\n,;]{{0,40}}?,?\ (?:according\ to|says|said)\ (?:\w+\ ){{0,3}}{_SOURCE}
    """,
    re.VERBOSE,
)
_OPEN_QUOTE = re.compile(
    r"""(?<![^\s(:,]) (?: "(?=\S)[^"\n]* | ['\u2018](?=[^\W\d])(?!(?i:tis|twas|til|em|cause)\b)
          (?:[^'\u2019\n]|\b['\u2019]\b)* )\Z
      | \u201c[^\u201c\u201d\n]*\Z
    """,
    re.VERBOSE,
)
_CONDITION = re.compile(r"\b(?:if|unless|suppose|supposing|otherwise)\b", re.IGNORECASE)
_CONCLUSION = re.compile(r";|\b(?:so|but|therefore|thus|hence|however)\b", re.IGNORECASE)


def text_before(text: str, position: int) -> str:
    """As much of the text before a position as bears on it, in whole words."""
    if position <= _LOOK_BACK:
        return text[:position]
    return text[position - _LOOK_BACK : position].split(" ", 1)[-1]


def last_sentence(text: str) -> str:
    """The sentence in which `text` ends. A line that ends in a colon runs on."""
    return _SENTENCE_BREAK.split(text)[-1]


def last_clause(text: str) -> str:
    """The clause in which `text` ends."""
    return _CLAUSE_BREAK.split(last_sentence(text))[-1]


def is_conditional(before: str) -> bool:
    """Whether what follows `before` hangs on a condition earlier in its sentence."""
    return _CONDITION.search(_CONCLUSION.split(last_sentence(before))[-1]) is not None


def is_reported(clause: str) -> bool:
    """Whether the clause tells what someone or something else says."""
    return _REPORTED.search(clause) is not None


def is_asserted(before: str, after: str) -> bool:
    """Whether the writer asserts the statement that stands between two stretches of text."""
    if _TAKEN_BACK.match(after) or _OPEN_QUOTE.search(before):
        return False
    sentence = _AGREEING.sub("", last_sentence(before))
    inference = _CONCLUSION.split(sentence)[-1]
    return not (_DISOWNED.search(last_clause(sentence)) or _INTRODUCED.search(inference))
