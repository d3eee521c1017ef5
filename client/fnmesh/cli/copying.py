"""The command that copies a mesh's state between a folder and a database."""

import os
import sys
from typing import Annotated

import typer

from fnmesh_protos.settings import checked_state, module_command

app = typer.Typer()

Place = Annotated[str, typer.Argument(help="A folder, or a postgresql:// URL.", show_default=False)]


@app.command("copy-state")
def copy_state(source: Place, destination: Place) -> None:
    """Copy the state of a stopped mesh to an empty folder or database."""
    command = module_command("fnmesh_storage.journal", *map(checked_state, (source, destination)))
    os.execv(sys.executable, command)
