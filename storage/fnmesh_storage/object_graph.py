"""Restores variables and tables as Python's loader does, through a SavedModel's graph of objects.

A model's saver does not always restore what its signatures use. For Keras 3 it restores a copy of each
variable, and with `experimental_skip_saver` there is no saver.
"""

from collections.abc import Iterator, Sequence, Set

from google.protobuf.message import DecodeError

from fnmesh_graph import ops
from fnmesh_graph.graph_defs import Importer, RestoreStep
from fnmesh_protos import dtypes, tensors
from fnmesh_protos.errors import data_loss
from fnmesh_protos.tf.graph_pb2 import AttrValue, GraphDef, NodeDef
from fnmesh_protos.tf.saved_model_pb2 import MetaGraphDef, TrackableObjectGraph
from fnmesh_protos.tf.tensor_pb2 import DT_STRING
from fnmesh_storage.bundle import BundleReader
from fnmesh_storage.saved_model import OBJECT_GRAPH_KEY, SavedModel

_RESTORE_ALL = "restore"


def restore_steps(model: SavedModel, name: str, wanted: Set[str]) -> list[RestoreStep]:
    """Returns a step for each of the wanted resources whose object has a value in the checkpoint."""
    if not wanted or model.variables is None or OBJECT_GRAPH_KEY not in model.variables.entries:
        return []
    objects = _saved_objects(model.variables)
    nodes = {node.name: node for node in model.graph_def.node}
    graph, writers = GraphDef(), []
    for handle, number in _captured(model.meta_graph).items():
        if handle in nodes and 0 <= number < len(objects):
            keys = {item.name: item.checkpoint_key for item in objects[number].attributes}
            if restoring := list(_restoring(nodes[handle], keys)):
                graph.node.extend(restoring)
                writers.append(restoring[-1].name)
    _add_sources(graph, nodes)
    graph.node.add(name=f"{name}/{_RESTORE_ALL}", op="NoOp", input=[f"^{writer}" for writer in writers])
    steps = Importer(graph, clear_devices=True).restore_steps(name, graph.node[-1].name)
    return [step for step in steps if step.resource in wanted]


def _saved_objects(reader: BundleReader) -> Sequence[TrackableObjectGraph.TrackableObject]:
    content = reader.read(OBJECT_GRAPH_KEY)
    try:
        if content.dtype == dtypes.STRING and content.size == 1:
            return TrackableObjectGraph.FromString(content.item()).nodes
    except DecodeError:
        pass
    raise data_loss(f"the list of objects in {reader.label} is corrupt; copy the model again")


def _captured(meta_graph: MetaGraphDef) -> dict[str, int]:
    """Returns the number of the object behind each node that the graph's calls capture."""
    functions = meta_graph.object_graph_def.concrete_functions
    found: dict[str, int] = {}
    for node in meta_graph.graph_def.node:
        if node.op in ops.CALLS and "f" in node.attr and (callee := node.attr["f"].func.name) in functions:
            inputs = [text.partition(":")[0] for text in node.input if not text.startswith("^")]
            found.update(zip(reversed(inputs), reversed(functions[callee].bound_inputs)))
    return found


def _restoring(handle: NodeDef, keys: dict[str, str]) -> Iterator[NodeDef]:
    """Yields the nodes that a saver would have for one resource. The last one writes it."""
    attrs = dict(handle.attr)
    if handle.op == ops.VARIABLE_HANDLE and "VARIABLE_VALUE" in keys:
        writer, saved = "AssignVariableOp", [keys["VARIABLE_VALUE"]]
        types = {"dtype": attrs.get("dtype", AttrValue())}
    elif handle.op in ops.TABLE_HANDLES and "table" in keys:
        writer, saved = "LookupTableImportV2", [f"{keys['table']}-keys", f"{keys['table']}-values"]
        types = {"Tin": attrs.get("key_dtype", AttrValue()), "Tout": attrs.get("value_dtype", AttrValue())}
    else:
        return
    prefix = f"{handle.name}/from_object_graph"
    columns = {"path": [""], "keys": saved, "slices": [""] * len(saved)}
    for role, texts in columns.items():
        value = tensors.to_proto(tensors.strings([text.encode() for text in texts], (len(texts),)))
        constant = {"dtype": AttrValue(type=DT_STRING), "value": AttrValue(tensor=value)}
        yield NodeDef(name=f"{prefix}/{role}", op="Const", attr=constant)
    yield NodeDef(
        name=f"{prefix}/read",
        op="RestoreV2",
        input=[f"{prefix}/{role}" for role in columns],
        attr={"dtypes": AttrValue(list={"type": [value.type for value in types.values()]})},
    )
    values = [f"{prefix}/read:{slot}" for slot in range(len(saved))]
    yield NodeDef(name=f"{prefix}/write", op=writer, input=[handle.name, *values], attr=types)


def _add_sources(graph: GraphDef, nodes: dict[str, NodeDef]) -> None:
    """Copies the model's own nodes that the graph needs: the handles, and a dense table's special keys."""
    present = {node.name for node in graph.node}
    pending = [text for node in graph.node for text in node.input]
    while pending:
        name = pending.pop().removeprefix("^").partition(":")[0]
        if name not in present and name in nodes:
            present.add(name)
            graph.node.append(nodes[name])
            pending += nodes[name].input
