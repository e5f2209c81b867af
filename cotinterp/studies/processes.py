"""Several processes on one run folder, as `torchrun`, `accelerate launch` or `srun` start them.

They exchange no messages. A process locks a shard, makes it and lets go; the system lets go for
one that dies. So any number of them can begin or resume a run, and a fast one takes more shards.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from cotinterp.runs.folder import shard_path


def _number(*names: str) -> int | None:
    """The number in the first of these environment variables that is set."""
    return next((int(os.environ[name]) for name in names if name in os.environ), None)


def is_leader() -> bool:
    """Whether this is the process that waits for every shard, and then writes the results."""
    return not _number("RANK", "SLURM_PROCID")


def count() -> int:
    """How many processes train together."""
    return _number("WORLD_SIZE") or 1


def local_device() -> str | None:
    """This process's GPU, if a launcher started one process for each."""
    local, gpus = _number("LOCAL_RANK", "SLURM_LOCALID"), torch.cuda.device_count()
    return None if local is None or not gpus else f"cuda:{local % gpus}"


def any_at_work(run: Path) -> bool:
    """Whether some process is making a shard of this run."""
    for file in (run / ".claims").glob("*"):
        try:
            with FileLock(file, blocking=False):
                pass
        except Timeout:
            return True
    return False


@contextmanager
def claim(run: Path, index: int, wait: bool) -> Iterator[bool]:
    """Lock a shard, and yield whether it is this process's to make.

    It is not if it has been made, or if another process holds it and this one does not `wait`.
    """
    (run / ".claims").mkdir(exist_ok=True)
    with ExitStack() as lock:
        try:
            lock.enter_context(FileLock(run / ".claims" / str(index), blocking=wait))
            is_free = not shard_path(run, index).is_dir()
        except Timeout:
            is_free = False
        yield is_free
