"""The command line. Each command imports what it needs, so that `--help` is quick."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from cotinterp.errors import InputError

app = typer.Typer(
    help="Did the answer come through the reasoning that we can read?",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


@app.command()
def run(
    config: Annotated[str, typer.Argument(help="A YAML file, or a bundled config such as demo.")],
    out: Annotated[Path, typer.Option(help="The run folder. An unfinished one is resumed.")],
    model: Annotated[str | None, typer.Option(help="A hub id or a folder.")] = None,
    questions: Annotated[
        str | None, typer.Option(help="A file or dataset id, in place of the config's questions.")
    ] = None,
    limit: Annotated[int | None, typer.Option(help="Take the first N of each set.")] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", help="A config value, as a.b=value. Repeatable.")
    ] = None,
) -> None:
    """Run a study, and write its traces, results.json and report.html."""
    from cotinterp.studies.runner import run_study

    finished = run_study(
        config, out, model=model, questions=questions, limit=limit, settings=settings or ()
    )
    for finding in finished.findings:
        typer.echo(f"- {finding}")
    typer.echo(f"\nReport: {finished.report}")


@app.command()
def report(folder: Annotated[Path, typer.Argument(help="A finished run folder.")]) -> None:
    """Work out a run's results and report again from what it stored, with no model."""
    from cotinterp.runs.folder import open_run
    from cotinterp.studies.analysis import analyse

    typer.echo(f"Report: {analyse(open_run(folder)).report}")


@app.command()
def questions(
    source: Annotated[str, typer.Argument(help="A question file, or a Hugging Face dataset id.")],
    column: Annotated[
        list[str] | None,
        typer.Option(help="Where a field is, as question=stem or options=a,b,c. Repeatable."),
    ] = None,
    split: Annotated[str | None, typer.Option(help="A dataset's split.")] = None,
    subset: Annotated[str | None, typer.Option(help="A dataset's configuration.")] = None,
) -> None:
    """Print the questions as they are read, as JSON Lines, in their own order."""
    from cotinterp.tasks.reading import read_questions

    columns: dict[str, str | list[str]] = {}
    for entry in column or ():
        field, equals, names = entry.partition("=")
        if not equals:
            raise InputError(f"--column {entry}: write it as field=column, as in question=stem.")
        columns[field] = names.split(",") if "," in names else names
    for q in read_questions(source, columns=columns, split=split, subset=subset):
        row = {"id": q.id, "question": q.question, "options": q.options, "answer": q.answer}
        typer.echo(json.dumps(row))


def main() -> None:
    try:
        app()
    except InputError as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(2)
