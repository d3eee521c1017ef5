"""The `fnmesh` command."""

import sys
from typing import Annotated

import typer

import fnmesh
from fnmesh.cli import (
    backups,
    catalog,
    copying,
    draining,
    model_server,
    models,
    running,
    serving,
    status,
    support,
    tokens,
)
from fnmesh.cli.common import errors
from fnmesh.reports.tables import plain
from fnmesh_protos.errors import Error

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for group in (
    running,
    serving,
    model_server,
    status,
    draining,
    copying,
    models,
    catalog,
    backups,
    tokens,
    support,
):
    app.add_typer(group.app)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"fnmesh {fnmesh.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Runs TensorFlow functions across worker processes."""


def main() -> None:
    try:
        app()
    except Error as error:
        errors.print(plain(f"error ({error.code.name}): {error}"), soft_wrap=True)
        sys.exit(1)
