"""Commands that list, show and remove what a running mesh holds."""

from collections.abc import Sequence
from typing import Annotated

import typer
from google.protobuf import json_format

import fnmesh
from fnmesh.cli import models, support
from fnmesh.cli.common import AsJson, output, print_json
from fnmesh.cli.options import ServedMesh, with_group
from fnmesh.reports.plans import short_device
from fnmesh.reports.tables import plain, table
from fnmesh_graph.building import function_debug_string
from fnmesh_graph.pictures.labels import counted, short_size
from fnmesh_protos import dtypes
from fnmesh_protos.errors import Error, not_found
from fnmesh_protos.tensors import describe_shape
from fnmesh_protos.tf.graph_pb2 import OpDef

app = typer.Typer()


@app.command()
@with_group
def ls(
    as_json: AsJson = False,
    *,
    served: ServedMesh,
) -> None:
    """List the functions, variables and models on a mesh."""
    with served.connect() as mesh:
        functions = [
            {
                "name": name,
                "inputs": list(map(_describe, function.signature.input_arg)),
                "outputs": list(map(_describe, function.signature.output_arg)),
            }
            for name, function in mesh.functions.items()
        ]
        variables = list(mesh.variables.values())
        loaded = [model.info for model in mesh.models.values()]
    if as_json:
        listed = [
            {
                "name": v.name,
                "dtype": dtypes.name(v.dtype),
                "shape": v.shape,
                "device": v.device,
                "shards": [shard._asdict() for shard in v.shards],
                "lost": v.info.lost,
            }
            for v in variables
        ]
        print_json(
            {"functions": functions, "variables": listed, "models": list(map(models.model_json, loaded))}
        )
        return
    listings: dict[tuple[str, ...], Sequence[Sequence[object]]] = {
        ("Functions", "name", "inputs", "outputs"): [
            (f["name"], ", ".join(f["inputs"]), ", ".join(f["outputs"])) for f in functions
        ],
        ("Variables", "name", "type", "device"): [
            (v.name, dtypes.name(v.dtype) + describe_shape(v.shape), _place(v)) for v in variables
        ],
        ("Models", "name", "version", "replicas", "signatures", "size"): [
            (
                m.name,
                ", ".join(map(str, m.versions)),
                m.replicas,
                ", ".join(sorted(m.signatures)),
                "lost" if m.lost else short_size(m.size),
            )
            for m in loaded
        ],
    }
    for (title, *columns), rows in listings.items():
        if rows:
            output.print(table(title, columns, rows))
    if not any(listings.values()):
        output.print(plain(f"the namespace {served.namespace!r} is empty"), soft_wrap=True)


@app.command()
@with_group
def show(
    name: Annotated[str, typer.Argument(help="A function or a model on the mesh, or a SavedModel's folder.")],
    as_json: AsJson = False,
    *,
    served: ServedMesh,
) -> None:
    """Print a function's definition, or a model's signatures. A folder or URL needs no mesh."""
    if models.is_model_source(name):
        models.print_model(support.inspect_model(name), as_json)
        return
    try:
        mesh = served.connect()
    except Error as error:
        raise Error(
            error.code, f"{name!r} is not a SavedModel's folder, so a mesh was asked: {error}"
        ) from None
    with mesh:
        if name not in mesh.functions and (model := mesh.models.get(name)) is not None:
            models.print_model(model.info, as_json)
            return
        if (function := mesh.functions.get(name)) is None:
            raise not_found(f"no folder, function or model is named {name!r}; `fnmesh ls` lists the mesh's")
        definition = function.definition()
    if as_json:
        print_json(json_format.MessageToDict(definition, preserving_proto_field_name=True))
    else:
        output.print(plain(function_debug_string(definition)), soft_wrap=True)


@app.command()
@with_group
def rm(
    names: Annotated[list[str], typer.Argument(help="Functions; each loses one registration.")],
    variables: Annotated[
        bool, typer.Option("--variable", help="The names are variables, to delete.")
    ] = False,
    as_json: AsJson = False,
    *,
    served: ServedMesh,
) -> None:
    """Remove functions or variables from a mesh. If a name is unknown, none is removed."""
    with served.connect() as mesh:
        if not variables:
            removals = [_find(mesh, name).remove for name in names]
        elif unknown := [name for name in names if name not in mesh.variables]:
            raise not_found(f"no variable is named {unknown[0]!r}; `fnmesh ls` lists them")
        else:
            removals = [mesh.variables[name].delete for name in names]
        for remove in removals:
            remove()
    if as_json:
        print_json({"removed": names})
    else:
        output.print(plain(f"removed {', '.join(names)}"), soft_wrap=True)


def _find(mesh: fnmesh.Mesh, name: str) -> fnmesh.Function:
    if (function := mesh.functions.get(name)) is not None:
        return function
    if name in mesh.models:
        raise not_found(f"{name!r} is a model, not a function; use `fnmesh unload`")
    if name in mesh.variables:
        raise not_found(f"{name!r} is a variable, not a function; add --variable")
    raise not_found(f"no function is named {name!r}; `fnmesh ls` lists them")


def _place(variable: fnmesh.Variable) -> str:
    if variable.info.lost:
        return "lost"
    if not variable.shards:
        return short_device(variable.device)
    homes = dict.fromkeys(short_device(shard.device) for shard in variable.shards)
    return f"{counted(len(variable.shards), 'shard')} on {', '.join(homes)}"


def _describe(arg: OpDef.ArgDef) -> str:
    kind = dtypes.name(dtypes.from_enum(arg.type)) if arg.type else arg.type_attr or arg.type_list_attr
    return f"{arg.name}: {kind}"
