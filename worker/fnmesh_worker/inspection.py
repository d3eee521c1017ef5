"""Prints, as JSON, the supported ops and what a library or a model needs beyond them.

The first argument says what is on standard input: a `library`; the path or URL of a `model`; or that of
a model whose `signatures` are wanted instead. The other arguments name plugins.
"""

import json
import os
import sys
from collections.abc import Iterator
from typing import Any

from google.protobuf import json_format

from fnmesh_graph import definitions, ops, plugins, signatures, support
from fnmesh_graph.library import Entry, Library
from fnmesh_graph.rewrites.datasets import lowering as datasets
from fnmesh_protos import model_files
from fnmesh_protos.errors import Error
from fnmesh_protos.tf.graph_pb2 import FunctionDefLibrary, NodeDef
from fnmesh_protos.transport import rpc
from fnmesh_protos.v1.mesh_pb2 import ModelInfo
from fnmesh_storage import model_functions
from fnmesh_storage.files import Access
from fnmesh_storage.saved_model import OBJECT_GRAPH_KEY, SavedModel, open_saved_model
from fnmesh_worker import kernels
from fnmesh_worker.kernels.registry import KERNELS, fixed_attrs


def supported_ops() -> dict[str, str]:
    """Returns what runs each op."""
    found = {op: kernel.backend.value for op, kernel in KERNELS.items()} | dict.fromkeys(
        [*ops.LOWERED, *plugins.EXPANSIONS], "rewritten"
    )
    return {op: found[op] for op in sorted(found) if not op.startswith("_")}


def missing(library: FunctionDefLibrary) -> Iterator[dict[str, str]]:
    functions = {definition.signature.name for definition in library.function}
    fixed = {op: fixed_attrs(op) for op in KERNELS}
    for definition in library.function:
        name = definition.signature.name
        try:
            nodes = definitions.live_nodes(definition)
            refused = {error.node: error.message for error in support.refusals(definition, fixed)}
        except Error as error:
            nodes = []
            yield {"function": name, "node": error.node or "", "problem": error.message}
        for node in nodes:
            yield from (
                {"function": name, "node": node.name, "problem": problem}
                for problem in _problems(node, functions, refused)
            )
    entries = Library({definition.signature.name: Entry(definition) for definition in library.function})
    for refusal in datasets.refusals(library.function, entries.find):
        yield {"function": refusal.function or "", "node": refusal.node or "", "problem": refusal.message}


def _problems(node: NodeDef, functions: set[str], refused: dict[str | None, str]) -> Iterator[str]:
    yield from (f"op or function {callee}" for callee in definitions.callees(node) if callee not in functions)
    if not signatures.is_op(node.op) or node.op in ops.LOWERED or node.op in plugins.EXPANSIONS:
        return
    if node.op not in KERNELS:
        yield "; ".join(filter(None, [f"op {node.op}", support.installation(node.op)]))
    elif node.name in refused:
        yield refused[node.name]
    elif not any(value.HasField("placeholder") for value in node.attr.values()):
        try:
            signatures.resolve_attrs(signatures.signature(node.op), node.attr)
        except Error as error:
            yield error.message


def describe(source: str, model: SavedModel) -> ModelInfo:
    name, numbered = model_files.name_and_version(
        source if model_files.is_url(source) else os.path.abspath(source)
    )
    entries = model.variables.entries.values() if model.variables else ()
    return ModelInfo(
        name=name,
        version=next(version for version in (model.version, numbered, 1) if version is not None),
        source=source,
        size=sum(entry.stored_bytes for entry in entries if entry.key != OBJECT_GRAPH_KEY),
        signatures={key: model_functions.describe(item) for key, item in model.signatures.items()},
    )


def report(kind: str, subject: bytes, modules: list[str]) -> dict[str, Any]:
    if kind != "signatures":
        kernels.load_all()
        plugins.load(modules)
        plugins.start_worker()
    if kind == "library":
        library = FunctionDefLibrary.FromString(subject)
    else:
        source = os.fsdecode(subject)
        # This runs as the user, who may read anything that they name.
        with open_saved_model(Access(["/", source]).folder(source)) as model:
            if kind == "signatures":
                return {"model": json_format.MessageToDict(describe(source, model))}
            library = model_functions.cut_model(model).everything()
    return {"ops": supported_ops(), "missing": list(missing(library))}


def main() -> None:
    try:
        print(json.dumps(report(sys.argv[1], sys.stdin.buffer.read(), sys.argv[2:])))
    except Error as error:
        print(json.dumps({"failure": json_format.MessageToDict(rpc.to_failure(error))}))


if __name__ == "__main__":
    main()
