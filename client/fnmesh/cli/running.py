"""Commands that run or explain a function in a file, or a model."""

import contextlib
import os
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import fnmesh
from fnmesh import definitions
from fnmesh.cli import literals, models
from fnmesh.cli.common import (
    AsJson,
    Namespace,
    OptionalAddress,
    Plugins,
    TlsCa,
    TlsCert,
    TlsKey,
    errors,
    output,
    print_json,
    tls_of,
)
from fnmesh.plans import short_device
from fnmesh.tables import table
from fnmesh_graph.definitions import source_name
from fnmesh_protos import dtypes, model_files
from fnmesh_protos.errors import invalid, not_found
from fnmesh_protos.literals import convert, to_array
from fnmesh_protos.tf.graph_pb2 import FunctionDef, FunctionDefLibrary

app = typer.Typer()

File = Annotated[Path, typer.Argument(help="A FunctionDef or a library of them, in binary or text.")]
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
Workers = Annotated[int, typer.Option(min=1, help="The size of the private mesh.")]
# So that a negative number is an argument.
_ARGUMENTS_FIRST = {"ignore_unknown_options": True}


@app.command(context_settings=_ARGUMENTS_FIRST)
def run(
    file: Annotated[
        str, typer.Argument(help="A file of functions, a SavedModel, or the name of a model at --address.")
    ],
    args: Arguments = None,
    name: FunctionName = None,
    signature: Annotated[str | None, typer.Option(help="A model's; by default, serving_default.")] = None,
    with_plan: Annotated[bool, typer.Option("--explain", help="Also show what ran where.")] = False,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Give up, and undo, after this long.")
    ] = None,
    as_json: AsJson = False,
    workers: Workers = 2,
    plugins: Plugins = None,
    address: OptionalAddress = None,
    namespace: Namespace = "default",
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
) -> None:
    """Run a function or a model's signature, and print its results."""
    tls = tls_of(tls_ca, tls_cert, tls_key)
    variables = {}
    if models.is_model_source(file) or (address is not None and not os.path.exists(file)):
        urls = [file] if model_files.is_url(file) else []
        with (
            open_mesh(address, namespace, tls, workers, plugins, urls) as mesh,
            models.borrowed(mesh, file) as model,
        ):
            chosen = models.choose_signature(model, signature)
            plan = chosen.explain() if with_plan else None
            results = chosen(models.parse_inputs(chosen, args or []), timeout=timeout)
    else:
        library = definitions.read_library(file)
        definition = _choose(library, name)
        with (
            open_mesh(address, namespace, tls, workers, plugins) as mesh,
            _prepared(mesh, library, definition, args or []) as (function, values),
        ):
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
def explain(
    file: File,
    args: Arguments = None,
    name: FunctionName = None,
    picture: Annotated[Path | None, typer.Option("--svg", metavar="FILE", help="Also draw the plan.")] = None,
    workers: Workers = 2,
    plugins: Plugins = None,
    address: OptionalAddress = None,
    namespace: Namespace = "default",
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
) -> None:
    """Show where each node of a function would run, and why. The arguments are optional."""
    library = definitions.read_library(file)
    definition = _choose(library, name)
    with (
        open_mesh(address, namespace, tls_of(tls_ca, tls_cert, tls_key), workers, plugins) as mesh,
        _prepared(mesh, library, definition, args) as (function, values),
    ):
        plan = function.explain(*values)
    output.print(plan)
    if picture is not None:
        plan.draw(picture)


def open_mesh(
    address: str | None,
    namespace: str,
    tls: fnmesh.TLS | None,
    workers: int,
    plugins: list[str] | None,
    allow: Sequence[str] = (),
) -> fnmesh.Mesh:
    if address is not None:
        return fnmesh.connect(address, namespace=namespace, tls=tls)
    with errors.status(f"Starting {workers} workers"):
        return fnmesh.local(workers, plugins=plugins or (), allow=allow)


def _choose(library: FunctionDefLibrary, name: str | None) -> FunctionDef:
    by_name = {function.signature.name: function for function in library.function}
    if not by_name or (name is not None and name not in by_name):
        raise not_found(f"the file has no function {name or ''!r}; it has {', '.join(by_name) or 'none'}")
    return library.function[-1] if name is None else by_name[name]


@contextlib.contextmanager
def _prepared(
    mesh: fnmesh.Mesh, library: FunctionDefLibrary, definition: FunctionDef, texts: list[str] | None
) -> Iterator[tuple[fnmesh.Function, list[Any]]]:
    """Registers the function and makes its arguments, and afterwards leaves the mesh as it was."""
    args = definition.signature.input_arg
    if texts is not None and len(texts) != len(args):
        wanted = ", ".join(
            f"{arg.name}: {dtypes.name(dtypes.from_enum(arg.type))}" for arg in args if arg.type
        )
        raise invalid(
            f"{definition.signature.name} takes {len(args)} arguments ({wanted}), but {len(texts)} are given"
        )
    with contextlib.ExitStack() as stack:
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
                values.append(
                    None if text is None else literals.parse(text, is_string=dtype == dtypes.STRING)
                )
        yield functions[definition.signature.name], values


def _variable(
    mesh: fnmesh.Mesh, stack: contextlib.ExitStack, definition: FunctionDef, arg: str, text: str | None
) -> fnmesh.Variable:
    """A new variable takes its dtype, and by default its device, from the first node that uses it."""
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
    value = 0.0 if text is None else literals.parse(written, is_string=dtype == dtypes.STRING)
    if text is not None and dtype is not None and not isinstance(value, np.ndarray):
        try:
            value = convert(to_array(value), dtype)
        except fnmesh.Error as error:
            raise invalid(f"the variable {arg} {error.message}") from None
    variable = mesh.variable(f"{arg}/{uuid.uuid4().hex[:8]}", value, device)
    stack.callback(variable.delete)
    return variable
