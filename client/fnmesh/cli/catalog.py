"""Commands that list, show and remove what a running mesh holds."""

from typing import Annotated

import typer
from google.protobuf import json_format

import fnmesh
from fnmesh.cli import models, support
from fnmesh.cli.common import (
    DEFAULT_ADDRESS,
    Address,
    AsJson,
    Namespace,
    TlsCa,
    TlsCert,
    TlsKey,
    output,
    print_json,
    tls_of,
)
from fnmesh.plans import short_device
from fnmesh.tables import plain, table
from fnmesh_graph.building import function_debug_string
from fnmesh_protos import dtypes
from fnmesh_protos.errors import not_found
from fnmesh_protos.tensors import describe_shape
from fnmesh_protos.tf.graph_pb2 import OpDef

app = typer.Typer()


@app.command()
def ls(
    as_json: AsJson = False,
    address: Address = DEFAULT_ADDRESS,
    namespace: Namespace = "default",
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
) -> None:
    """List the functions, variables and models on a mesh."""
    with fnmesh.connect(address, namespace=namespace, tls=tls_of(tls_ca, tls_cert, tls_key)) as mesh:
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
                "lost": v.info.lost,
            }
            for v in variables
        ]
        print_json(
            {"functions": functions, "variables": listed, "models": list(map(models.model_json, loaded))}
        )
        return
    output.print(
        table(
            "Functions",
            ["name", "inputs", "outputs"],
            [(f["name"], ", ".join(f["inputs"]), ", ".join(f["outputs"])) for f in functions],
        )
    )
    rows = [
        (
            v.name,
            dtypes.name(v.dtype) + describe_shape(v.shape),
            "lost" if v.info.lost else short_device(v.device),
        )
        for v in variables
    ]
    output.print(table("Variables", ["name", "type", "device"], rows))
    summaries = [
        (
            info.name,
            info.version,
            ", ".join(sorted(info.signatures)),
            "lost" if info.lost else f"{info.size:,}",
        )
        for info in loaded
    ]
    output.print(table("Models", ["name", "version", "signatures", "bytes"], summaries))


@app.command()
def show(
    name: Annotated[str, typer.Argument(help="A function or a model on the mesh, or a SavedModel's folder.")],
    as_json: AsJson = False,
    address: Address = DEFAULT_ADDRESS,
    namespace: Namespace = "default",
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
) -> None:
    """Print a function's definition, or a model's signatures. A folder or URL needs no mesh."""
    if models.is_model_source(name):
        models.print_model(support.inspect_model(name), as_json)
        return
    with fnmesh.connect(address, namespace=namespace, tls=tls_of(tls_ca, tls_cert, tls_key)) as mesh:
        if name not in mesh.functions and (model := mesh.models.get(name)) is not None:
            models.print_model(model.info, as_json)
            return
        definition = _find(mesh, name).definition()
    if as_json:
        print_json(json_format.MessageToDict(definition, preserving_proto_field_name=True))
    else:
        output.print(plain(function_debug_string(definition)), soft_wrap=True)


@app.command()
def rm(
    names: Annotated[list[str], typer.Argument(help="Functions; each loses one registration.")],
    variables: Annotated[
        bool, typer.Option("--variable", help="The names are variables, to delete.")
    ] = False,
    as_json: AsJson = False,
    address: Address = DEFAULT_ADDRESS,
    namespace: Namespace = "default",
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
) -> None:
    """Remove functions or variables from a mesh. If a name is unknown, none is removed."""
    with fnmesh.connect(address, namespace=namespace, tls=tls_of(tls_ca, tls_cert, tls_key)) as mesh:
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
    if (function := mesh.functions.get(name)) is None:
        raise not_found(f"no function is named {name!r}; `fnmesh ls` lists them")
    return function


def _describe(arg: OpDef.ArgDef) -> str:
    kind = dtypes.name(dtypes.from_enum(arg.type)) if arg.type else arg.type_attr or arg.type_list_attr
    return f"{arg.name}: {kind}"
