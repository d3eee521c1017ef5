"""Commands that say which ops are supported. They need no server."""

import json
import os
import subprocess
from collections import Counter
from typing import Annotated, Any

import typer
from google.protobuf import json_format
from rich.columns import Columns

from fnmesh import definitions
from fnmesh.cli import models
from fnmesh.cli.common import AsJson, Plugins, output, print_json
from fnmesh.reports.tables import plain, table
from fnmesh_graph import graph_defs
from fnmesh_graph.graph_defs.conversion import PLACEHOLDERS
from fnmesh_protos.errors import Error, unavailable
from fnmesh_protos.settings import module_command
from fnmesh_protos.tf.graph_pb2 import FunctionDefLibrary
from fnmesh_protos.transport import rpc
from fnmesh_protos.v1.mesh_pb2 import Failure, ModelInfo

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
        for op, backend in _inspect("library", b"", plugins)["ops"].items()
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
    file: Annotated[
        str, typer.Argument(help="A FunctionDef or a library of them, a GraphDef, or a SavedModel.")
    ],
    inputs: Annotated[
        list[str] | None,
        typer.Option("--input", metavar="TENSOR", help="A GraphDef's; by default, every placeholder."),
    ] = None,
    outputs: Annotated[
        list[str] | None,
        typer.Option("--output", metavar="TENSOR", help="A GraphDef's; by default, every node counts."),
    ] = None,
    as_json: AsJson = False,
    plugins: Plugins = None,
) -> None:
    """Say what a file needs that fnmesh lacks. The exit status is 1 if there is anything."""
    if models.is_model_source(file):
        missing = _inspect("model", os.fsencode(file), plugins)["missing"]
    else:
        library = _read_functions(file, inputs, outputs)
        missing = _inspect("library", library.SerializeToString(), plugins)["missing"]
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


def inspect_model(source: str) -> ModelInfo:
    return json_format.ParseDict(_inspect("signatures", os.fsencode(source), None)["model"], ModelInfo())


def _read_functions(file: str, inputs: list[str] | None, outputs: list[str] | None) -> FunctionDefLibrary:
    try:
        return definitions.read_library(file)
    except Error as error:
        try:
            graph = definitions.read_graph(file)
        except Error:
            raise error from None
    fed = inputs or [node.name for node in graph.node if node.op in PLACEHOLDERS]
    targets = [] if outputs else graph_defs.sinks(graph)
    return graph_defs.to_library(graph, "graph", fed, outputs or [], targets)


def _inspect(kind: str, subject: bytes, plugins: list[str] | None) -> Any:
    """Asks a worker's code, in a process of its own, since only that imports JAX and reads models."""
    command = module_command("fnmesh_worker.inspection", kind, *(plugins or ()))
    done = subprocess.run(command, input=subject, stdout=subprocess.PIPE, check=False)
    if done.returncode:
        raise unavailable("could not load the kernels; the reason is above")
    report = json.loads(done.stdout.splitlines()[-1])
    if "failure" in report:
        raise rpc.from_failure(json_format.ParseDict(report["failure"], Failure()))
    return report
