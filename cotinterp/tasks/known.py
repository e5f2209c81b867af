"""The generated tasks, and finding the one that a case comes from."""

from cotinterp.tasks.arithmetic import ARITHMETIC
from cotinterp.tasks.generated import Problem, Task
from cotinterp.tasks.modular import MODULAR
from cotinterp.tasks.pointers import POINTERS
from cotinterp.traces.case import Case

TASKS = {task.name: task for task in (ARITHMETIC, POINTERS, MODULAR)}


def task_of(case: Case | None) -> Task | None:
    """Return the generated task whose question the case asks, or None if there is none."""
    if case is None or not case.known_steps:
        return None
    return next((task for task in TASKS.values() if task.read(case.question)), None)


def problem_of(case: Case | None) -> Problem | None:
    """Return the generated problem that the case states, or None if it states none."""
    task = task_of(case)
    return task.read(case.question) if case and task else None
