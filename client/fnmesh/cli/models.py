"""Commands that load and unload models, and the parts of other commands that deal with them."""

import contextlib
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TransferSpeedColumn

import fnmesh
from fnmesh.cli import literals
from fnmesh.cli.common import AsJson, errors, output, print_json
from fnmesh.cli.options import AnyMesh, ServedMesh, with_group
from fnmesh.handles.models import read_specs
from fnmesh.reports.tables import plain, table
from fnmesh_graph.pictures.labels import short_size
from fnmesh_protos import dtypes, model_files
from fnmesh_protos.errors import invalid, not_found
from fnmesh_protos.v1.mesh_pb2 import ModelInfo

app = typer.Typer()

_NAMED = re.compile(r"\w+=")
_STEM_LENGTH = 64
# Where there is no terminal for a bar, a line is logged whenever this much more has been loaded.
_LOG_BYTES = 256 << 20


@app.command()
@with_group
def load(
    source: Annotated[
        str, typer.Argument(help="A SavedModel's folder, to upload, or a URL, for the server.")
    ],
    name: Annotated[str | None, typer.Option(help="By default, the name of the folder.")] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Take the place of a model of that name.")
    ] = False,
    warm_up: Annotated[
        list[str] | None,
        typer.Option("--warmup", metavar="INPUT=VALUE", help="An input of a call to try first. Repeatable."),
    ] = None,
    signature: Annotated[str, typer.Option(help="The signature to warm up.")] = model_files.DEFAULT_SIGNATURE,
    replicas: Annotated[int, typer.Option(min=1, metavar="N", help="Workers that each hold a copy.")] = 1,
    watch: Annotated[
        bool, typer.Option("--watch", help="Have the server read the folder, and load each new version.")
    ] = False,
    as_json: AsJson = False,
    *,
    served: ServedMesh,
) -> None:
    """Load a SavedModel onto a mesh. Of a folder of numbered versions, the newest is loaded."""
    warmup = (
        {signature: {key: literals.parse(text) for key, text in map(_split, warm_up)}} if warm_up else None
    )
    with served.connect() as mesh:
        model = load_showing_progress(
            mesh, source, name=name, replace=replace, warmup=warmup, replicas=replicas, watch=watch
        )
    print_model(model.info, as_json)


@app.command()
@with_group
def unload(
    name: Annotated[str, typer.Argument(help="A loaded model.")],
    as_json: AsJson = False,
    *,
    served: ServedMesh,
) -> None:
    """Remove a model from a mesh. Calls that are running finish."""
    with served.connect() as mesh:
        if (model := mesh.models.get(name)) is None:
            raise not_found(f"no model is named {name!r}; `fnmesh ls` lists them")
        model.unload()
    if as_json:
        print_json({"unloaded": name})
    else:
        output.print(plain(f"unloaded {name}"), soft_wrap=True)


def is_model_source(text: str) -> bool:
    """Returns whether it is meant as a SavedModel, rightly or not: a Keras file should get a load's
    advice.
    """
    return model_files.is_url(text) or os.path.isdir(text) or model_files.is_model_file(Path(text).name)


def load_showing_progress(mesh: fnmesh.Mesh, source: str, **options: Any) -> fnmesh.Model:
    columns = TextColumn("Loading"), BarColumn(), DownloadColumn(binary_units=True), TransferSpeedColumn()
    logged = 0

    def advance(done: int, total: int) -> None:
        nonlocal logged
        bar.update(task, completed=done, total=total)
        if bar.disable and done - logged >= _LOG_BYTES:
            logged = done
            errors.print(f"loaded {done >> 20:,} of {total >> 20:,} MiB")

    with Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as bar:
        task = bar.add_task("", total=None)
        with warnings.catch_warnings(record=True) as caught:
            model = mesh.load(source, progress=advance, **options)
    for warning in caught:
        errors.print(plain(f"warning: {warning.message}"), soft_wrap=True)
    return model


@contextlib.contextmanager
def borrowed_signature(options: AnyMesh, source: str, key: str | None) -> Iterator[fnmesh.Signature]:
    """Yields a signature of the mesh's model of that name, or of the model at that place, which it loads for
    the block.
    """
    with contextlib.ExitStack() as stack:
        mesh = stack.enter_context(options.open([source] if model_files.is_url(source) else []))
        if (model := mesh.models.get(source)) is None:
            if not is_model_source(source):
                raise not_found(
                    f"there is no file or folder {source!r}, and no model of that name; see `fnmesh ls`"
                )
            stem = re.sub(r"[^\w.-]", "_", Path(source).name)[:_STEM_LENGTH]
            model = load_showing_progress(mesh, source, name=f"{stem}#{os.urandom(4).hex()}")
            stack.callback(model.unload)
        only = next(iter(model.signatures)) if len(model.signatures) == 1 else model_files.DEFAULT_SIGNATURE
        yield model.signatures[key or only]


def parse_inputs(signature: fnmesh.Signature, texts: Sequence[str]) -> dict[str, Any]:
    """Parses `NAME=VALUE` for each input. The only input of a signature needs no name."""
    names = list(signature.inputs)
    if len(names) == len(texts) == 1 and not (_NAMED.match(texts[0]) or texts[0].startswith(f"{names[0]}=")):
        texts = [f"{names[0]}={texts[0]}"]
    wanted = {name: spec.dtype for name, spec in signature.inputs.items()}
    return {name: literals.parse(text, wanted.get(name)) for name, text in map(_split, texts)}


def model_json(info: ModelInfo) -> dict[str, Any]:
    def specs(listed: Any) -> Mapping[str, Any]:
        return {
            name: {"dtype": dtypes.name(spec.dtype), "shape": spec.shape}
            for name, spec in read_specs(listed).items()
        }

    return {
        "name": info.name,
        "version": info.version,
        "source": info.source,
        "size": info.size,
        "lost": info.lost,
        "signatures": {
            key: {"inputs": specs(item.inputs), "outputs": specs(item.outputs)}
            for key, item in sorted(info.signatures.items())
        },
    }


def print_model(info: ModelInfo, as_json: bool) -> None:
    if as_json:
        print_json(model_json(info))
        return
    output.print(
        plain(f"{info.name}, version {info.version}: {short_size(info.size)} of state\n"), soft_wrap=True
    )
    for key, item in sorted(info.signatures.items()):
        rows = [
            (kind, name, repr(spec))
            for kind, specs in (("input", item.inputs), ("output", item.outputs))
            for name, spec in read_specs(specs).items()
        ]
        output.print(plain(f"Signature {key}"), soft_wrap=True)
        output.print(table("", ["kind", "name", "type"], rows))


def _split(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise invalid(f"{text!r} does not name an input; write it as NAME=VALUE")
    return name, value
