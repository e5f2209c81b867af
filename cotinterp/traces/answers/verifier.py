"""Comparing two LaTeX answers with math-verify, in a process of its own.

SymPy may never finish on what a model writes. math-verify guards against that with an alarm signal,
which works only on the main thread of a Unix process and cancels the caller's own alarm. So the
work is done by a child process that runs this file, and ends itself when it takes too long.
"""

import atexit
import faulthandler
import json
import logging
import os
import signal
import subprocess
import sys
import threading
from functools import cache, lru_cache
from typing import Any

SECONDS = 10.0
"""The most time that one comparison may take."""
_ROUNDING = 1e-5
_log = logging.getLogger(__name__)


class _Verifier:
    """The child process, which answers one question at a time."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: subprocess.Popen[str] | None = None
        atexit.register(self._stop)

    def ask(self, answer: str, gold: str) -> bool | None:
        """Whether the child finds the two equal; None if the time ran out."""
        with self._lock:
            reply = ""
            try:
                child = self._running()
                assert child.stdin and child.stdout
                print(json.dumps([answer, gold, SECONDS]), file=child.stdin, flush=True)
                reply = child.stdout.readline()
            finally:
                if not reply:  # also after Ctrl-C, or its late reply would answer the next question
                    self._stop()
        return json.loads(reply) if reply else None

    def _running(self) -> subprocess.Popen[str]:
        """The child, which is started anew if it has ended."""
        if self._child is None or self._child.poll() is not None:
            self._child = subprocess.Popen(
                [sys.executable, "-P", __file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
            )
            if not (self._child.stdout and self._child.stdout.readline()):
                raise ImportError("math-verify could not be started. Its own error is shown above.")
        return self._child

    def _stop(self) -> None:
        if child := self._child:
            self._child = None
            child.kill()
            child.communicate()


@cache
def _verifier(process: int) -> _Verifier:
    """The verifier of the process with this id, so that a fork does not share its parent's."""
    return _Verifier()


@lru_cache(maxsize=2**16)
def verified(answer: str, gold: str) -> bool:
    """Whether math-verify finds the two equal within `SECONDS`. The first call takes seconds."""
    equal = _verifier(os.getpid()).ask(answer, gold)
    if equal is None:
        _log.warning("%.60r could not be compared with %.60r in time: unequal.", answer, gold)
    return bool(equal)


@lru_cache(maxsize=4096)
def _expression(latex: str) -> Any:
    """The SymPy expression of some LaTeX, or None.

    Only the LaTeX reader is used: math-verify's other one would evaluate the text as Python. It is
    not to remove units, for it would take the variables of 2m and 3t for some.
    """
    from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse

    tidying = LatexNormalizationConfig(units=False, malformed_operators=True, nits=True)
    reader = LatexExtractionConfig(boxed_match_priority=0, normalization_config=tidying)
    parsed = parse(f"$\\boxed{{{latex}}}$", [reader], "no_fallback", "first_match", 0)
    return parsed[0] if parsed else None


def _far_apart(first: Any, second: Any) -> bool:
    """Whether two numbers differ by more than rounding. math-verify takes all tiny ones for 0."""
    import sympy

    values = [
        side.rhs if isinstance(side, sympy.Eq) and side.lhs.is_Symbol else side
        for side in (first, second)
    ]
    if not all(isinstance(value, sympy.Expr) and value.is_number for value in values):
        return False
    if any(value.has(sympy.UnevaluatedExpr) for value in values):  # 9% may stand for 9
        return False
    one, other = (value.evalf(30, chop=1e-100) for value in values)
    return (abs(one - other) - _ROUNDING * abs(other)).is_positive is True


def _value_for_equation(answer: Any, gold: Any) -> bool:
    """Whether a mere value is given for an equation such as x + y = 6. math-verify accepts 6."""
    import sympy

    equation = isinstance(gold, sympy.Eq) and isinstance(gold.lhs, sympy.Add)
    return equation and bool(gold.lhs.free_symbols) and isinstance(answer, sympy.Expr)


def _equal(answer: str, gold: str) -> bool:
    """math-verify's verdict, less the two kinds of case that it wrongly accepts."""
    from math_verify import verify

    ours, theirs = _expression(answer), _expression(gold)
    if ours is None or theirs is None or _value_for_equation(ours, theirs):
        return False
    equal = verify(theirs, ours, allow_set_relation_comp=True, timeout_seconds=None)
    return bool(equal) and not _far_apart(ours, theirs)


def _serve() -> None:
    """Answer each line of standard input, until the parent closes it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    logging.disable()
    replies, sys.stdout = sys.stdout, open(os.devnull, "w")  # noqa: PTH123, SIM115
    _equal("1+1", "2")  # imports and builds the parser, off the clock
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        answer, gold, seconds = json.loads(line)
        faulthandler.dump_traceback_later(seconds, exit=True, file=sys.stdout)
        equal = _equal(answer, gold)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(equal), file=replies, flush=True)


if __name__ == "__main__":
    _serve()
