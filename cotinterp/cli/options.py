"""What several commands share: their options, and how they end."""

from pathlib import Path
from typing import Annotated, Any

import typer

Out = Annotated[Path, typer.Option(help="The run folder. An unfinished one is resumed.")]
Model = Annotated[str | None, typer.Option(help="A hub id or a folder.")]
Questions = Annotated[
    str | None, typer.Option(help="A file or dataset id, in place of the config's questions.")
]
Limit = Annotated[int | None, typer.Option(help="Take the first N of each set.")]
Transcripts = Annotated[str, typer.Argument(help="JSON Lines, a sheet, a log or a batch's output.")]
SkipBadRows = Annotated[
    bool, typer.Option("--skip-bad-rows", help="Leave out bad rows, and name them in the report.")
]
Settings = Annotated[
    list[str] | None, typer.Option("--set", help="A config value, as a.b=value. Repeatable.")
]


def announce(finished: Any) -> None:
    """Print a run's findings and where its report is, in the leading process."""
    from cotinterp.studies.processes import is_leader

    if is_leader():
        for finding in finished.findings:
            typer.echo(f"- {finding}")
        typer.echo(f"\nReport: {finished.report}")
