"""A pytest plugin that checks the package's annotations while the tests run.

Checking every call of every function doubles the tests' time, and mypy already checks all but the
shapes. So by default only functions with tensor shapes are checked, in their first few calls of
each test. With --check-every-call, as in `make test-slow`, nothing is left out.
"""

import inspect
from collections import Counter
from functools import cache, wraps

import jaxtyping
from beartype import BeartypeConf, beartype

checked = beartype(conf=BeartypeConf(is_pep484_tower=True))  # an int may stand for a float
CALLS_CHECKED = 3
_calls = Counter()
_jaxtyped = jaxtyping.jaxtyped


def _where_there_are_shapes(typechecker):
    def decorate(function):
        if not inspect.isfunction(function) or "jaxtyping" not in repr(function.__annotations__):
            return function
        with_checks = cache(lambda: _jaxtyped(function, typechecker=typechecker))

        @wraps(function)
        def call(*args, **kwargs):
            _calls[function] += 1
            chosen = with_checks() if _calls[function] <= CALLS_CHECKED else function
            return chosen(*args, **kwargs)

        return call

    return decorate


def pytest_addoption(parser):
    parser.addoption("--check-every-call", action="store_true", help="check all annotations")


def pytest_load_initial_conftests(args):
    if "--check-every-call" not in args:
        jaxtyping.jaxtyped = _where_there_are_shapes
    jaxtyping.install_import_hook("cotinterp", "typecheck.checked")


def pytest_runtest_setup():
    _calls.clear()
