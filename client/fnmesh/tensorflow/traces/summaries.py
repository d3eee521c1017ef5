"""Carries what a function gives to `tf.summary` back to the client, whose writers own the event files.

On the mesh, a writer is a variable that lasts for one call. Each summary op appends its operands to it, and
the call returns it as one more result. So a call that fails writes no event.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fnmesh_graph import ops
from fnmesh_protos import dtypes, tensors
from fnmesh_protos.tf.graph_pb2 import AttrValue, FunctionDef, NodeDef
from fnmesh_protos.tf.tensor_pb2 import DT_INT32, DT_STRING

# The arguments of each op, after its writer. None stands for the dtype in its attribute `T`.
_TAGGED = {"step": tf.int64, "tag": tf.string}
_OPERANDS: dict[str, dict[str, Any]] = {
    "WriteSummary": {"step": tf.int64, "tensor": None, "tag": tf.string, "summary_metadata": tf.string},
    "WriteScalarSummary": {**_TAGGED, "value": None},
    "WriteHistogramSummary": {**_TAGGED, "values": None},
    "WriteImageSummary": {**_TAGGED, "tensor": None, "bad_color": tf.uint8},
    "WriteAudioSummary": {**_TAGGED, "tensor": tf.float32, "sample_rate": tf.float32},
    "WriteRawProtoSummary": {"step": tf.int64, "tensor": tf.string},
    "FlushSummaryWriter": {},
}
_STRING = AttrValue(type=DT_STRING)

# What a call is given in a writer's place.
PLACEHOLDER = np.array(b"", object)


class _Write(NamedTuple):
    op: str
    dtypes: dict[str, Any]  # of its operands
    attrs: dict[str, int]


class Summaries:
    """The summary ops of one trace."""

    def __init__(self, concrete: Any) -> None:
        first = len(concrete.inputs) - len(concrete.captured_inputs)
        self._writers = {i: x for i, x in enumerate(concrete.captured_inputs, first) if is_writer(x)}
        self._writes: list[_Write] = []

    def rewrite(self, main: FunctionDef, functions: Iterable[FunctionDef]) -> None:
        """Changes a trace's functions so that `main` returns a record for each writer."""
        if not self._writers:
            return
        for function in sorted(functions, key=lambda function: function.signature.name):
            for node in [node for node in function.node_def if node.op in _OPERANDS]:
                self._append_instead(function, node)
        for position in self._writers:
            _return_record(main, position)

    def write(self, records: Iterable[Any]) -> None:
        """Runs the summary ops of a call, given its last results."""
        for writer, record in zip(self._writers.values(), records):
            fields = iter(record)
            for number in fields:
                op, types, attrs = self._writes[int(number)]
                operands = {name: tf.io.parse_tensor(next(fields), dtype) for name, dtype in types.items()}
                getattr(tf.raw_ops, op)(writer=writer, **operands, **attrs)

    def _append_instead(self, function: FunctionDef, node: NodeDef) -> None:
        types = {name: dtype or _own_dtype(node) for name, dtype in _OPERANDS[node.op].items()}
        attrs = {name: value.i for name, value in node.attr.items() if name.startswith("max_")}
        nodes, (writer, *rest) = _Nodes(function, node.name), node.input
        fields = [nodes.constant("number", np.array(b"%d" % len(self._writes), object))]
        self._writes.append(_Write(node.op, types, attrs))
        for (name, dtype), source in zip(types.items(), rest):
            kind = AttrValue(type=dtype.as_datatype_enum)
            fields.append(nodes.add(name, "SerializeTensor", [source], T=kind) + ":serialized:0")
        added = nodes.add("fields", "Pack", fields, N=AttrValue(i=len(fields)), T=_STRING) + ":output:0"
        earlier = nodes.read(writer, after=rest[len(types) :])
        operands = [earlier, added, nodes.constant("axis", np.array(0, np.int32))]
        joined = nodes.add(
            "joined", "ConcatV2", operands, N=AttrValue(i=2), T=_STRING, Tidx=AttrValue(type=DT_INT32)
        )
        inputs = [writer, f"{joined}:output:0"]
        node.CopyFrom(NodeDef(name=node.name, op="AssignVariableOp", input=inputs, attr={"dtype": _STRING}))


class _Nodes:
    """Adds nodes to a function, with names below a common one."""

    def __init__(self, function: FunctionDef, scope: str) -> None:
        self._function, self._scope = function, scope

    def add(self, name: str, op: str, inputs: Sequence[str], /, **attrs: AttrValue) -> str:
        node = NodeDef(name=f"{self._scope}/record/{name}", op=op, input=inputs, attr=attrs)
        self._function.node_def.append(node)
        return node.name

    def constant(self, name: str, value: tensors.Tensor) -> str:
        proto = tensors.to_proto(value)
        attrs = {"dtype": AttrValue(type=proto.dtype), "value": AttrValue(tensor=proto)}
        return self.add(name, "Const", [], **attrs) + ":output:0"

    def read(self, handle: str, after: Sequence[str]) -> str:
        return self.add("read", "ReadVariableOp", [handle, *after], dtype=_STRING) + ":value:0"


def is_writer(tensor: Any) -> bool:
    # Only a handle's text says what kind of resource it names.
    return bool(tensor.dtype == tf.resource) and "SummaryWriterInterface" in str(tensor)


def _own_dtype(node: NodeDef) -> Any:
    return tf.as_dtype(node.attr["T"].type) if "T" in node.attr else tf.float32


def _return_record(main: FunctionDef, position: int) -> None:
    arg = main.signature.input_arg[position]
    users = [node for node in main.node_def if arg.name in node.input]
    nodes, any_length = _Nodes(main, arg.name), AttrValue(shape={"dim": [{"size": -1}]})
    anonymous = AttrValue(s=ops.ANONYMOUS.encode())
    handle = nodes.add("handle", "VarHandleOp", [], dtype=_STRING, shape=any_length, shared_name=anonymous)
    handle += ":resource:0"
    empty = nodes.constant("empty", np.empty(0, dtypes.STRING))
    begun = nodes.add("begin", "AssignVariableOp", [handle, empty], dtype=_STRING)
    for node in users:
        node.input[:] = [*(handle if text == arg.name else text for text in node.input), f"^{begun}"]
    result = main.signature.output_arg.add(name=f"{arg.name}_record", type=DT_STRING)
    main.ret[result.name] = nodes.read(handle, after=[f"^{begun}", *(f"^{node.name}" for node in users)])
    arg.type = DT_STRING
    arg.ClearField("handle_data")
    main.arg_attr.pop(position, None)
