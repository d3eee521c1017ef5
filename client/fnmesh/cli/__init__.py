"""The `fnmesh` command."""

import sys

import typer

from fnmesh.cli import catalog, draining, models, running, serving, status, support
from fnmesh.cli.common import errors
from fnmesh.tables import plain
from fnmesh_protos.errors import Error

app = typer.Typer(
    help="Runs TensorFlow functions across worker processes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for group in (running, serving, status, draining, models, catalog, support):
    app.add_typer(group.app)


def main() -> None:
    try:
        app()
    except Error as error:
        errors.print(plain(f"error ({error.code.name}): {error}"), soft_wrap=True)
        sys.exit(1)
