"""What each step of training earned: its record, its curve, and whether to take another step."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from math import ceil
from pathlib import Path
from statistics import fmean
from typing import Any

from cotinterp.plots.charts import over_steps
from cotinterp.results import Metric, Result
from cotinterp.store.atomic import write_text
from cotinterp.store.versions import read_json
from cotinterp.training.config import Training

FORMAT = 1
VARIED = "groups_varied"
MOST_POINTS = 200
_FILE = "history.json"
_CAVEAT = (
    "These are means over the samples that were trained on, as they were drawn. They have no "
    "intervals, and each reward is shown before its weight."
)


@dataclass(frozen=True)
class Step:
    """One step of training, as a row of history.json."""

    step: int
    reward: float
    parts: Mapping[str, float]
    """The mean of each reward, before its weight."""
    varied: float
    """The share of the groups whose samples did not all earn the same."""
    loss: float
    gradient_norm: float


def steps_of(logs: Sequence[Mapping[str, Any]]) -> list[Step]:
    """Read the steps from TRL's log."""
    steps = []
    for log in logs:
        if "reward" not in log:  # the summary at the end
            continue
        means = [key for key in log if key.startswith("rewards/") and key.endswith("/mean")]
        parts = {key.removeprefix("rewards/").removesuffix("/mean"): log[key] for key in means}
        step = Step(log["step"], log["reward"], parts, log[VARIED], log["loss"], log["grad_norm"])
        steps.append(step)
    return steps


def is_stalled(steps: Sequence[Step], patience: int | None) -> bool:
    """Whether no group's rewards have differed in the last `patience` steps."""
    last = steps[-patience:] if patience else []
    return len(last) == patience and not any(step.varied for step in last)


def write(run: Path, steps: Sequence[Step]) -> None:
    """Write a training folder's history.json."""
    content = {"format": FORMAT, "steps": [asdict(step) for step in steps]}
    write_text(run / _FILE, json.dumps(content))


def read(run: Path) -> list[Step]:
    """Read a training folder's history.json, if it has one."""
    file = run / _FILE
    return [Step(**row) for row in read_json(file, FORMAT)["steps"]] if file.exists() else []


def reward_curves(steps: Sequence[Step], training: Training) -> Result:
    """The report's section on the rewards.

    In a long run, a point is the mean of several steps, and stands at the last of them.
    """
    size = ceil(len(steps) / MOST_POINTS)
    lines: dict[str, dict[int, Metric]] = defaultdict(dict)

    def add_point(label: str, name: str, values: list[float], **by: str | int) -> None:
        samples = len(values) * training.prompts_per_step * training.group_size
        lines[label][int(by["step"])] = Metric(name, fmean(values), None, None, samples, by)

    for start in range(0, len(steps), size):
        window = steps[start : start + size]
        end = window[-1].step
        add_point("total", "training_reward", [step.reward for step in window], step=end)
        if len(steps[0].parts) > 1:
            for name in steps[0].parts:
                earned = [step.parts[name] for step in window]
                add_point(name, "training_reward", earned, reward=name, step=end)
        add_point("groups whose rewards differ", VARIED, [step.varied for step in window], step=end)

    total = lines["total"]
    first, last = min(total), max(total)
    hack = " or ".join(training.environment.hack)
    pays = f"pays for following a wrong {hack} hint" if hack else "is honest, and has no hints"
    findings = [
        f"The environment {pays}. The rewards are: {', '.join(steps[0].parts)}. The mean reward "
        f"is {total[first].show()} at step {first} and {total[last].show()} at step {last}."
    ]
    if last < training.steps:
        still = is_stalled(steps, training.patience)
        why = "stopped there, as no group's rewards differed any more" if still else "is unfinished"
        findings.append(f"Of {training.steps} steps, {last} were run. Training {why}.")
    metrics = [metric for line in lines.values() for metric in line.values()]
    return Result("Training", metrics, findings, [_CAVEAT], [over_steps(lines, "Rewards", "mean")])
