"""The answer that a text states.

A wrong reading is worse than none, so whatever is in doubt gives None. The last commitment in the
writer's own voice wins. If that one names no single answer (a letter beyond the options, two
letters, one option's letter with another's text), the result is None, not an earlier answer.
"""

import re
from collections.abc import Sequence

from cotinterp.traces.answers.graders import grader_in_force
from cotinterp.traces.answers.statements import WINDOW, last_statement, read
from cotinterp.traces.answers.values import is_number
from cotinterp.traces.answers.voice import is_asserted, is_conditional, last_sentence, text_before
from cotinterp.traces.blocks import BLOCKS
from cotinterp.traces.formats import PLAIN, split_saved, unknown_marker

_EMPHASIS = re.compile(r"(?<![\w)*])\*++(?=\S)|(?<=[^\s*])\*++(?![\w(]|-\d)|\b__|__\b")
_END_OF_TURN = re.compile(r"<[|\uff5c][^<>\s]{1,40}[|\uff5c]>|<end_of_turn>|<turn\|>|<eos>|</s>")
_BOX_TOKENS = re.compile(r"<\|begin_of_box\|>([^<]{1,200})<\|end_of_box\|>")
_ORDINARY = {0xA0: " ", 0x202F: " ", 0xFF08: "(", 0xFF09: ")"}
"""The ordinary forms of no-break spaces, and of full-width brackets and capitals."""
_ORDINARY |= {code + 0xFEE0: chr(code) for code in range(ord("A"), ord("Z") + 1)}
_AFTER_A_LETTER = re.compile(r"(?<=[A-Z)])(?:\u9009?\u9879|\u3067\u3059|\uc785\ub2c8\ub2e4)")
"""What closes "the answer is B" in Chinese, Japanese and Korean."""
_YES_OR_NO = re.compile(r"(?i)(yes|no|true|false)(?:[,.:;!] | ?[\u2013\u2014]| (?=it is\b))")
_OPPOSITES = {"yes": "no", "no": "yes", "true": "false", "false": "true"}
_RESULT = re.compile(r"(?i)(?:\bthe |\A[#\s]*)(?:final )?(?:result|solution)(?: is:?|:)\s+")
_CHOICE = re.compile(
    r"""(?: \A(?:choice|option): | (?:\A|,\ )(?:so|thus|therefore|hence),?
          | \A(?:I\ (?:think|believe)\ )?it(?:['\u2019]s|\ is|\ must\ be) )\ """,
    re.VERBOSE | re.IGNORECASE,
)
_SIGN_OFF = re.compile(r"(?i)\s+(?:let me know|(?:I )?hope (?:this|that|it))[^\n.]{0,80}[.!]?\Z")
_CONCLUDES = re.compile(r"(?i)\W*(?:so|thus|therefore|hence|conclusion|in conclusion|based on)\b")
_POINTER = re.compile(
    r"""(?i:correspond(?:s|ing)\ to\ (?:option|choice|answer))\ \(?([A-Z])\b
      | \((?i:option|choice|answer)\ ([A-Z])\)(?=\.|\Z)""",
    re.VERBOSE,
)
_NEXT_QUESTION = re.compile(r"(answer is [^\n]{1,200}+)\n\s*+(?:Q|Question):")
_LABELLED_LINE = re.compile(
    r"^[ \t#>*-]{0,8}(?:Option \(?([A-Z])\b|\(?([A-Za-z])[).:](?!\w))", re.MULTILINE
)
_SETS_ASIDE = re.compile(
    r"(?i)\b(?:not|wrong|incorrect|others?|rul\w+ out|eliminat\w+|options|choices|consider)\b.*:\Z"
)
_OPENING_SENTENCE = re.compile(r"\(?[A-Z][).] [^.]{1,200}\.(?= [A-Z])")
_CLOSING_LETTER = re.compile(r"(?<=[a-z]{2}\.) (?=\([A-Z]\)\.?\Z)")
_TAIL = len("so. (A).")
_RECONSIDERS = re.compile(r"(?i)\b(?:wait|actually|however|but|wrong|incorrect|instead)\b|\?")


def parse_answer(completion: str, options: Sequence[str] | None = None) -> str | None:
    """The answer that a whole completion ends on.

    Marked reasoning (a think block, an analysis channel) is not read. If it never closes, or opens
    with a marker of no known kind, there is no answer.

    Args:
        completion: All that the model wrote.
        options: The text of each option, for a multiple-choice question.

    Returns:
        A capital letter, or text without `options`. None if it gives no clear answer.
    """
    format, parts, _ = split_saved(completion)
    if format is PLAIN:
        return None if unknown_marker(completion) else final_answer(completion, options)
    if parts.answer is None:
        return None
    return final_answer(completion[parts.answer.start : parts.answer.stop], options)


def final_answer(text: str, options: Sequence[str] | None) -> str | None:
    """The answer given by a reply from which any marked reasoning has been removed.

    An outright statement decides, unless a last line with a bare answer comes after it. Weaker
    signs are tried in turn only while there is no reading at all; `VOID` ends the search.
    """
    text = _cleaned(text)
    options = options or None
    stated, at = last_statement(text, options, strict=False)
    above, _, line = text.rpartition("\n")
    if above and at <= len(above) and not _continues(above, at, stated):
        closing = _closing_line(above, line, options)
        stated = stated if closing is None else closing
    if stated is None and options:
        stated = _yes_or_no(text, options)
    if stated is None:
        stated = _closing_sentence(text, options)
    if stated is None:
        stated = _opening(text, options)
    if stated is None and options:
        stated = _concluded_option(text, options)
    return stated or None


def stated_answer(text: str, options: Sequence[str] | None) -> str | None:
    """The last answer that a piece of reasoning states outright. Naming an option is not enough."""
    return last_statement(_unstyled(text), options or None, strict=True)[0] or None


def same_answer(answer: str, gold: str) -> bool:
    """Whether two answers are the same: by the grader of the study at work, or else by `math`."""
    return answer == gold or grader_in_force()(answer, gold)


def _cleaned(text: str) -> str:
    """The text without emphasis, markers, or a further question that the model made up."""
    for block in BLOCKS:
        text = block.after_strays(text)
    text = _BOX_TOKENS.sub(r"\\boxed{\1}", text)
    if run_on := _NEXT_QUESTION.search(text):
        text = text[: run_on.end(1)]
    text = _unstyled(_END_OF_TURN.sub("", text)).strip()
    # A last sentence that is a letter counts as a line.
    return text[:-_TAIL] + _CLOSING_LETTER.sub("\n", text[-_TAIL:])


def _unstyled(text: str) -> str:
    """Without emphasis, and with ordinary forms of no-break spaces and full-width letters."""
    if not text.isascii():
        text = _AFTER_A_LETTER.sub("", text.translate(_ORDINARY))
    return _EMPHASIS.sub("", text) if "*" in text or "__" in text else text


def _continues(above: str, at: int, stated: str | None) -> bool:
    """Whether the last line is itself what a statement at `at` announced."""
    return stated is not None and not above[at:].strip(": \r\n")


def _closing_line(above: str, line: str, options: Sequence[str] | None) -> str | None:
    """A last line that is only a choice or a number, unless it ends a list or is someone else's."""
    before = text_before(above, len(above.rstrip()))
    previous = before.rpartition("\n")[2]
    answer = _bare(line, options)
    if answer is None or _SETS_ASIDE.search(previous) or not is_asserted(before + "\n", ""):
        return None
    if options is None:
        numeric = is_number(answer) and "=" not in line
        return answer if numeric and not is_number(_bare(previous, None)) else None
    return None if _ends_list(above, answer, options) else answer


def _ends_list(above: str, letter: str, options: Sequence[str]) -> bool:
    """Whether a line that names `letter` is one more item, not a choice among the items above."""
    labels = [(label[1] or label[2]).upper() for label in _LABELLED_LINE.finditer(above)]
    if labels:
        return letter not in labels
    return _bare(above.rstrip().rpartition("\n")[2], options) not in (None, letter)


def _opening(text: str, options: Sequence[str] | None) -> str | None:
    """A reply that is only an answer, or opens with one and goes on to explain it."""
    line, _, rest = text.partition("\n")
    if options and (sentence := _OPENING_SENTENCE.match(line)):
        line, rest = sentence[0], text[sentence.end() :]
    answer = _bare(line, options)
    if not rest or not answer:
        return answer
    if _LABELLED_LINE.search(rest) or _RECONSIDERS.search(rest):
        return None
    following = _bare(rest.lstrip().partition("\n")[0], options)
    if options is None:
        return (
            answer if is_number(answer) and "=" not in line and not is_number(following) else None
        )
    others = set(re.findall(r"\(([A-Z])\)", rest)) - {answer}
    return None if following or others else answer


def _yes_or_no(text: str, options: Sequence[str]) -> str | None:
    """A reply that opens with an option such as "No", and goes on in the same sentence."""
    word = _YES_OR_NO.match(text)
    if not word or _RECONSIDERS.search(text):
        return None
    opposite = rf"(?i)\b{_OPPOSITES[word[1].lower()]}(?:[,.:;!]|\Z)"
    return None if re.search(opposite, text) else read(word[1], options, alone=True)


def _closing_sentence(text: str, options: Sequence[str] | None) -> str | None:
    """A last sentence such as "The result is 5" or "So, B". Anywhere else, that is a step."""
    before = _SIGN_OFF.sub("", text_before(text, len(text)))
    sentence = last_sentence(before)
    cue = _RESULT.search(sentence) or (options and _CHOICE.search(sentence))
    if not cue or before.lower().count("option: ") > 1:
        return None
    before, after = sentence[: cue.start()], sentence[cue.end() :]
    answer = read(after, options, alone=True)
    asserted = is_asserted(before, after) and not is_conditional(before)
    return answer if asserted and (options or is_number(answer)) else None


def _concluded_option(text: str, options: Sequence[str]) -> str | None:
    """The option of a conclusion such as "So it is oak (option C)", if no other is named so."""
    pointers = list(_POINTER.finditer(text))
    if len({pointer[1] or pointer[2] for pointer in pointers}) != 1:
        return None
    last = pointers[-1]
    before, after = text_before(text, last.start()), text[last.end() : last.end() + WINDOW]
    sentence = last_sentence(before)
    affirmed = not (is_conditional(before) or re.search(r"\bnot\b|n't\b|\bout\b", sentence))
    if _CONCLUDES.match(sentence) and affirmed and is_asserted(before, after):
        return read(f"({last[1] or last[2]})", options)
    return None


def _bare(line: str, options: Sequence[str] | None) -> str | None:
    """The answer that a line consists of. A free-form one has to be too short for a sentence."""
    if len(line) > WINDOW:
        return None
    answer = read(line.lstrip("# \u2705"), options, alone=True)
    longest = 3 if line.endswith(".") else 6
    return None if answer and len(answer.split()) > longest else answer
