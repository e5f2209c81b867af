"""What the rest of a study will cost, worked out before any of it is run."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.filesize import decimal

from cotinterp.engine import facts
from cotinterp.engine.model import Model
from cotinterp.errors import InputError
from cotinterp.traces.case import Prompt

_BYTES_PER_TOKEN = 16
_REPORT_BYTES = 16_000_000


@dataclass(frozen=True)
class Cost:
    """For traces that all reach the token limit."""

    traces: int
    prompt_tokens: int
    new_tokens: int
    disk: int

    def __str__(self) -> str:
        return (
            f"{self.traces:,} traces: {self.prompt_tokens:,} prompt tokens and at most "
            f"{self.new_tokens:,} new ones. Up to about {decimal(self.disk)} of disk."
        )


def estimate(
    model: Model, prompts: Sequence[Prompt], samples: int, new: int, capture: Sequence[str]
) -> Cost:
    sizes = facts.sizes(model, prompts, new, capture)
    prompt_tokens = samples * sum(length for length, _ in sizes)
    new_tokens = samples * len(prompts) * new
    disk = samples * sum(size for _, size in sizes) + _BYTES_PER_TOKEN * (
        prompt_tokens + new_tokens
    )
    return Cost(samples * len(prompts), prompt_tokens, new_tokens, disk + _REPORT_BYTES)


def check_disk(cost: Cost, out: Path) -> None:
    free = shutil.disk_usage(next(path for path in (out, *out.parents) if path.exists())).free
    if cost.disk > free:
        raise InputError(
            f"The run needs about {decimal(cost.disk)}, and {out} has {decimal(free)} free. "
            "Capture fewer sites or positions, pool them, or choose another --out."
        )
