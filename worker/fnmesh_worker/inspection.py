"""Prints, as JSON, the supported ops and what the library on standard input needs beyond them.

The arguments name plugins.
"""

import json
import sys
from collections.abc import Iterator

from fnmesh_graph import definitions, ops, plugins, signatures
from fnmesh_protos.errors import Error
from fnmesh_protos.tf.graph_pb2 import FunctionDefLibrary, NodeDef
from fnmesh_worker import kernels
from fnmesh_worker.kernels.registry import KERNELS, BoundKernel


def supported_ops() -> dict[str, str]:
    """What runs each op."""
    found = {op: kernel.backend.value for op, kernel in KERNELS.items()} | dict.fromkeys(
        [*ops.LOWERED, *plugins.EXPANSIONS], "rewritten"
    )
    return {op: found[op] for op in sorted(found) if not op.startswith("_")}


def missing(library: FunctionDefLibrary) -> Iterator[dict[str, str]]:
    functions = {definition.signature.name for definition in library.function}
    for definition in library.function:
        name = definition.signature.name
        try:
            nodes = definitions.live_nodes(definition)
        except Error as error:
            nodes = []
            yield {"function": name, "node": error.node or "", "problem": error.message}
        for node in nodes:
            yield from (
                {"function": name, "node": node.name, "problem": problem}
                for problem in _problems(node, functions)
            )


def _problems(node: NodeDef, functions: set[str]) -> Iterator[str]:
    yield from (f"op or function {callee}" for callee in definitions.callees(node) if callee not in functions)
    if not signatures.is_op(node.op) or node.op in ops.LOWERED or node.op in plugins.EXPANSIONS:
        return
    if node.op not in KERNELS:
        yield f"op {node.op}"
    elif not any(value.HasField("placeholder") for value in node.attr.values()):
        try:
            BoundKernel(node.op, signatures.resolve_attrs(signatures.signature(node.op), node.attr))
        except Error as error:
            yield error.message


def main() -> None:
    kernels.load_all()
    try:
        plugins.load(sys.argv[1:])
        plugins.start_worker()
    except Error as error:
        sys.exit(str(error))
    library = FunctionDefLibrary.FromString(sys.stdin.buffer.read())
    print(json.dumps({"ops": supported_ops(), "missing": list(missing(library))}))


if __name__ == "__main__":
    main()
