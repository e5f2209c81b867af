"""Writes that a crash leaves either whole or absent."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from cotinterp.errors import writing_to


@contextmanager
def staged(final: Path) -> Iterator[Path]:
    """A path at which to write a file or a folder, which then takes the place of `final`.

    The caller must hold a lock on `final`: what an earlier, killed writer left is removed.
    """
    for stale in final.parent.glob(f".{final.name}.*.partial"):
        _remove(stale)
    stage = final.with_name(f".{final.name}.{uuid4().hex}.partial")
    try:
        with writing_to(final):
            yield stage
            for file in stage.iterdir() if stage.is_dir() else [stage]:
                with file.open("rb+") as handle:
                    os.fsync(handle.fileno())
            stage.replace(final)
    finally:
        _remove(stage)


def write_text(path: Path, text: str) -> None:
    """Write a text file in UTF-8, whole or not at all."""
    with staged(path) as stage:
        stage.write_text(text, encoding="utf-8")


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
