"""Commands that run or explain a function in a file, or a model."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import fnmesh
from fnmesh import definitions
from fnmesh.cli import literals, models
from fnmesh.cli.common import AsJson, output, print_json
from fnmesh.cli.options import AnyMesh, with_group
from fnmesh.reports.plans import short_device
from fnmesh.reports.tables import table
from fnmesh_graph.definitions import source_name
from fnmesh_protos import dtypes
from fnmesh_protos.errors import invalid, not_found
from fnmesh_protos.literals import convert, to_array
from fnmesh_protos.tf.graph_pb2 import FunctionDef, FunctionDefLibrary

app = typer.Typer()

File = Annotated[
    str, typer.Argument(help="A file of functions, a SavedModel, or the name of a model at --address.")
]
Arguments = Annotated[
    list[str] | None,
    typer.Argument(
        help="Literals or .npy files. For a variable: VALUE or VALUE@DEVICE, or @NAME for one on the mesh. "
        "For a model: INPUT=VALUE."
    ),
]
FunctionName = Annotated[
    str | None, typer.Option("--function", help="Which one; by default, the last in the file.")
]
SignatureKey = Annotated[
    str | None, typer.Option(metavar="KEY", help="A model's; by default, serving_default.")
]
# So that a negative number is an argument.
_ARGUMENTS_FIRST = {"ignore_unknown_options": True}


@app.command(context_settings=_ARGUMENTS_FIRST)
@with_group
def run(
    file: File,
    args: Arguments = None,
    name: FunctionName = None,
    signature: SignatureKey = None,
    with_plan: Annotated[bool, typer.Option("--explain", help="Also show what ran where.")] = False,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Give up, and undo, after this long.")
    ] = None,
    as_json: AsJson = False,
    *,
    where: AnyMesh,
) -> None:
    """Run a function or a model's signature, and print its results."""
    variables = {}
    if _is_model(file, where):
        with models.borrowed_signature(where, file, signature) as chosen:
            inputs = models.parse_inputs(chosen, args or [])
            results = chosen(inputs, timeout=timeout)
            plan = chosen.explain(inputs) if with_plan else None
    else:
        with _prepared(where, file, name, args or []) as (function, values):
            plan = function.explain(*values) if with_plan else None
            names = [arg.name for arg in function.signature.output_arg]
            results = dict(zip(names, function(*values, timeout=timeout)))
            passed = zip(function.signature.input_arg, values)
            variables = {
                arg.name: (value, value.read()) for arg, value in passed if isinstance(value, fnmesh.Variable)
            }
    if as_json:
        print_json({key: literals.to_json(array) for key, array in results.items()})
        return
    output.print(
        table(
            "Results",
            ["output", "type", "value"],
            [(key, literals.describe(array), literals.show(array)) for key, array in results.items()],
        )
    )
    if variables:
        rows = [
            (key, short_device(variable.device), literals.show(array))
            for key, (variable, array) in variables.items()
        ]
        output.print(table("Variables afterwards", ["variable", "device", "value"], rows))
    if plan is not None:
        output.print(plan)


@app.command(context_settings=_ARGUMENTS_FIRST)
@with_group
def explain(
    file: File,
    args: Arguments = None,
    name: FunctionName = None,
    signature: SignatureKey = None,
    picture: Annotated[Path | None, typer.Option("--svg", metavar="FILE", help="Also draw the plan.")] = None,
    *,
    where: AnyMesh,
) -> None:
    """Show where each node of a function or a signature would run, and why. The arguments are optional."""
    if _is_model(file, where):
        with models.borrowed_signature(where, file, signature) as chosen:
            plan = chosen.explain(models.parse_inputs(chosen, args or []))
    else:
        with _prepared(where, file, name, args) as (function, values):
            plan = function.explain(*values)
    output.print(plan)
    if picture is not None:
        plan.draw(picture)


def _is_model(file: str, where: AnyMesh) -> bool:
    if models.is_model_source(file):
        return True
    if os.path.exists(file):
        return False
    if where.address is None:
        raise not_found(f"there is no file or folder {file!r}; for a model that is loaded, add --address")
    return True


def _choose(library: FunctionDefLibrary, name: str | None) -> FunctionDef:
    by_name = {function.signature.name: function for function in library.function}
    if not by_name or (name is not None and name not in by_name):
        raise not_found(f"the file has no function {name or ''!r}; it has {', '.join(by_name) or 'none'}")
    return library.function[-1] if name is None else by_name[name]


@contextlib.contextmanager
def _prepared(
    where: AnyMesh, file: str, name: str | None, texts: list[str] | None
) -> Iterator[tuple[fnmesh.Function, list[Any]]]:
    """Registers the function and makes its arguments, and afterwards leaves the mesh as it was."""
    library = definitions.read_library(file)
    definition = _choose(library, name)
    args = definition.signature.input_arg
    if texts is not None and len(texts) != len(args):
        wanted = ", ".join(
            f"{arg.name}: {dtypes.name(dtypes.from_enum(arg.type))}" for arg in args if arg.type
        )
        raise invalid(
            f"{definition.signature.name} takes {len(args)} arguments ({wanted}), but {len(texts)} are given"
        )
    with where.open() as mesh, contextlib.ExitStack() as stack:
        mesh.register(library)
        functions = {item.signature.name: fnmesh.Function(mesh, item.signature) for item in library.function}
        for function in functions.values():
            stack.callback(function.remove)
        values: list[Any] = []
        for position, arg in enumerate(args):
            text = None if texts is None else texts[position]
            dtype = dtypes.from_enum(arg.type) if arg.type else None
            if dtype == dtypes.RESOURCE:
                values.append(_variable(mesh, stack, definition, arg.name, text))
            else:
                values.append(None if text is None else literals.parse(text, dtype))
        yield functions[definition.signature.name], values


def _variable(
    mesh: fnmesh.Mesh, stack: contextlib.ExitStack, definition: FunctionDef, arg: str, text: str | None
) -> fnmesh.Variable:
    """Returns the variable for an argument.

    A new variable takes its dtype, and by default its device, from the first node that uses it.
    """
    if text is not None and text.startswith("@"):
        if (existing := mesh.variables.get(text[1:])) is None:
            raise not_found(
                f"the mesh has no variable {text[1:]!r}; give a value, or the --address of a mesh that has it"
            )
        return existing
    users = [
        node for node in definition.node_def if arg in map(source_name, node.input) and "dtype" in node.attr
    ]
    dtype = dtypes.from_enum(users[0].attr["dtype"].type) if users else None
    written, at, device = (text or "").rpartition("@/")
    written, device = (written, f"/{device}") if at else (text or "", users[0].device if users else "")
    value = 0.0 if text is None else literals.parse(written, dtype)
    if text is not None and dtype is not None and not isinstance(value, np.ndarray):
        try:
            value = convert(to_array(value), dtype)
        except fnmesh.Error as error:
            raise invalid(f"the variable {arg} {error.message}") from None
    variable = mesh.variable(f"{arg}/{uuid.uuid4().hex[:8]}", value, device)
    stack.callback(variable.delete)
    return variable
