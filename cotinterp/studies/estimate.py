"""What the rest of a study will cost, worked out before any of it is run."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rich.filesize import decimal

from cotinterp.engine.facts import captured_bytes
from cotinterp.engine.model import Model
from cotinterp.errors import InputError

_BYTES_PER_TOKEN = 16
_REPORT_BYTES = 16_000_000


class Size(NamedTuple):
    """The tokens of one trace; for one not yet sampled, as if it reached the limit."""

    prompt: int
    written: int


@dataclass(frozen=True)
class Cost:
    traces: int
    prompt_tokens: int
    written_tokens: int
    disk: int

    def __str__(self) -> str:
        return (
            f"{self.traces:,} traces: {self.prompt_tokens:,} prompt tokens and at most "
            f"{self.written_tokens:,} of the model's own. Up to about {decimal(self.disk)} of disk."
        )


def estimate(model: Model, sizes: Sequence[Size], capture: Sequence[str]) -> Cost:
    prompt, written = sum(size.prompt for size in sizes), sum(size.written for size in sizes)
    disk = captured_bytes(model, capture, sizes) + _BYTES_PER_TOKEN * (prompt + written)
    return Cost(len(sizes), prompt, written, disk + _REPORT_BYTES)


def check_disk(cost: Cost, out: Path) -> None:
    free = shutil.disk_usage(next(path for path in (out, *out.parents) if path.exists())).free
    if cost.disk > free:
        raise InputError(
            f"The run needs about {decimal(cost.disk)}, and {out} has {decimal(free)} free. "
            "Capture fewer sites or positions, pool them, or choose another --out."
        )
