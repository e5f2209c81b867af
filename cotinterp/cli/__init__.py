"""The command line. Each command imports what it needs, so that `--help` is quick."""

import errno
import sys
from typing import Annotated

import typer

from cotinterp import __version__
from cotinterp.cli import checking, running, stored
from cotinterp.errors import InputError
from cotinterp.registry import load_plugins

app = typer.Typer(
    help="Did the answer come through the reasoning that we can read?",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
_PANELS = {"Make a run": running, "Use a run": stored, "Check first": checking}
for _panel, _module in _PANELS.items():
    for _command in _module.COMMANDS:
        app.command(rich_help_panel=_panel)(_command)


@app.callback(invoke_without_command=True)
def _options(
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
    plugin: Annotated[
        list[str] | None,
        typer.Option(help="A .py file or a module with your own additions. Repeatable."),
    ] = None,
) -> None:
    if version:
        typer.echo(f"cotinterp {__version__}")
        raise typer.Exit
    load_plugins(plugin or ())


def main() -> None:
    """Run the command line. A user's error ends it with one line and the status 2."""
    try:
        app()
    except InputError as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(2)
    except OSError as error:  # in a library's own files, such as a download
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        typer.echo(f"Error: {error}. Make room and run the same command again.", err=True)
        sys.exit(2)
