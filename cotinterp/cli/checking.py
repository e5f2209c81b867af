"""The commands that check a model or a question file before a run."""

import json
from typing import Annotated

import typer

from cotinterp.errors import InputError


def doctor(
    model: Annotated[str, typer.Argument(help="A hub id or a folder.")],
    device: Annotated[str | None, typer.Option(help="By default CUDA, if there is one.")] = None,
    dtype: Annotated[str | None, typer.Option(help="float32, bfloat16 or float16.")] = None,
    device_map: Annotated[str | None, typer.Option(help="auto, for several GPUs.")] = None,
    trust_remote_code: Annotated[bool, typer.Option(help="Run the model's own code.")] = False,
) -> None:
    """Check that a model can be studied. Exits with 1 if a check fails."""
    from cotinterp.engine.doctor import examine
    from cotinterp.engine.loading import load

    loaded = load(model, device, dtype, device_map=device_map, trust_remote_code=trust_remote_code)
    typer.echo(loaded)
    failed = False
    for name, status, detail in examine(loaded):
        typer.echo(f"{status:5} {name:17} {detail}")
        failed |= status == "FAIL"
    raise typer.Exit(int(failed))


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
    from cotinterp.readers.questions import read_questions

    columns: dict[str, str | list[str]] = {}
    for entry in column or ():
        field, equals, names = entry.partition("=")
        if not equals:
            raise InputError(f"--column {entry}: write it as field=column, as in question=stem.")
        columns[field] = names.split(",") if "," in names else names
    for q in read_questions(source, columns=columns, split=split, subset=subset):
        row = {"id": q.id, "question": q.question, "options": q.options, "answer": q.answer}
        typer.echo(json.dumps(row))


COMMANDS = (doctor, questions)
