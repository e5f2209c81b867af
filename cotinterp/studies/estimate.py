"""What the rest of a study will cost, worked out before any of it is run."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from cotinterp.errors import InputError
from cotinterp.studies.sources import Sampled, Source
from cotinterp.studies.study import ConfiguredStudy

_BYTES_PER_TOKEN = 16
_REPORT_BYTES = 16_000_000
LONG_AVERAGE = 4096
"""Under a higher limit, the disk is planned for traces of this average length."""


@dataclass(frozen=True)
class Cost:
    """The size of the work that is left, which prints as a sentence."""

    traces: int
    prompt_tokens: int
    written_tokens: int
    disk: int
    averaged: bool

    def __str__(self) -> str:
        assumed = f", if they average {LONG_AVERAGE:,} tokens or fewer" if self.averaged else ""
        return (
            f"{self.traces:,} traces: {self.prompt_tokens:,} prompt tokens and at most "
            f"{self.written_tokens:,} of the model's own. Up to about {decimal(self.disk)} of "
            f"disk{assumed}."
        )


def estimate(study: ConfiguredStudy, source: Source, shards: Sequence[Sequence[Any]]) -> Cost:
    """What making these shards will cost. This also refuses a prompt that is too long."""
    sizes = [size for shard in shards for size in source.sizes(study, shard)]
    planned = sizes
    if isinstance(source, Sampled):  # most traces will end well before a high limit
        planned = [(prompt, min(written, LONG_AVERAGE)) for prompt, written in sizes]
    disk = study.loaded.engine.captured_bytes(study.capture, planned)
    disk += _BYTES_PER_TOKEN * sum(map(sum, planned)) + _REPORT_BYTES
    prompt_tokens = sum(prompt for prompt, _ in sizes)
    written_tokens = sum(written for _, written in sizes)
    return Cost(len(sizes), prompt_tokens, written_tokens, disk, averaged=planned != sizes)


def check_disk(cost: Cost, out: Path) -> None:
    """Refuse a run that the disk under `out` has no room for."""
    free = shutil.disk_usage(next(path for path in (out, *out.parents) if path.exists())).free
    if cost.disk > free:
        raise InputError(
            f"The run needs about {decimal(cost.disk)}, and {out} has {decimal(free)} free. "
            "Capture fewer sites or positions, pool them, or choose another --out."
        )
