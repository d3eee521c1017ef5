"""Commands that say which ops are supported. They need no server."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.columns import Columns

from fnmesh import definitions
from fnmesh.cli.common import AsJson, Plugins, output, print_json
from fnmesh.tables import plain, table
from fnmesh_protos.errors import unavailable
from fnmesh_protos.tf.graph_pb2 import FunctionDefLibrary

app = typer.Typer()


@app.command()
def ops(
    pattern: Annotated[str, typer.Argument(help="Only ops whose names hold this text.")] = "",
    as_json: AsJson = False,
    plugins: Plugins = None,
) -> None:
    """List the supported ops."""
    found = {
        op: backend
        for op, backend in _inspect(FunctionDefLibrary(), plugins)["ops"].items()
        if pattern.lower() in op.lower()
    }
    if as_json:
        print_json(found)
    elif output.is_terminal:
        output.print(Columns(map(plain, found), column_first=True), f"{len(found)} ops")
    else:
        print("\n".join(found))


@app.command()
def check(
    file: Annotated[Path, typer.Argument(help="A FunctionDef or a library of them.")],
    as_json: AsJson = False,
    plugins: Plugins = None,
) -> None:
    """Say what a file needs that fnmesh lacks. The exit status is 1 if there is anything."""
    missing = _inspect(definitions.read_library(file), plugins)["missing"]
    if as_json:
        print_json({"missing": missing})
    elif missing:
        counts = Counter(item["problem"] for item in missing)
        first = {item["problem"]: f"{item['node']} in {item['function']}" for item in reversed(missing)}
        output.print(
            table(
                "Not supported",
                ["what", "nodes", "first"],
                [(problem, count, first[problem]) for problem, count in sorted(counts.items())],
            )
        )
    else:
        output.print(plain(f"{file}: everything is supported"), soft_wrap=True)
    if missing:
        raise typer.Exit(1)


def _inspect(library: FunctionDefLibrary, plugins: list[str] | None) -> Any:
    """Asks a worker's code, in a process of its own, since only that imports JAX."""
    command = [sys.executable, "-P", "-m", "fnmesh_worker.inspection", *(plugins or ())]
    done = subprocess.run(command, input=library.SerializeToString(), stdout=subprocess.PIPE, check=False)
    if done.returncode:
        raise unavailable("could not load the kernels; the reason is above")
    return json.loads(done.stdout.splitlines()[-1])
