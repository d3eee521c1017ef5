"""A loaded model: its own library of functions, and a private scope for its variables and tables."""

from collections.abc import Mapping
from dataclasses import dataclass

from fnmesh_graph.graph import Arg
from fnmesh_graph.library import Entry, Library
from fnmesh_protos import dtypes, tensors
from fnmesh_protos.errors import not_found
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.tf.graph_pb2 import FunctionDef
from fnmesh_protos.tf.saved_model_pb2 import SignatureDef
from fnmesh_protos.v1 import journal_pb2
from fnmesh_protos.v1.mesh_pb2 import CallResponse
from fnmesh_server.state import weights
from fnmesh_server.state.resources import Scope
from fnmesh_storage import model_functions

DEFAULT_SIGNATURE = "serving_default"


@dataclass(frozen=True)
class ModelSignature:
    key: str
    function: str
    inputs: Mapping[str, Arg]  # in the order of the function's arguments
    defaults: Mapping[str, Tensor]
    response: bytes  # a CallResponse that names the results
    outputs: tuple[str, ...]
    packs: frozenset[str]  # the variables that its engine may keep a packed copy of


class Model:
    def __init__(self, record: journal_pb2.Model, scope: Scope) -> None:
        self.record = record
        self.name: str = record.name
        self.scope = scope
        self.library = Library({item.signature.name: Entry(item) for item in record.library.function})
        self.only_reads = weights.only_reads(record.library.function)
        by_rank = sorted(record.signatures, key=lambda key: (key != DEFAULT_SIGNATURE, key))
        runs = weights.first_equals(self.library, map(model_functions.function_name, by_rank))
        packs = weights.packed_variables(map(self.library.find, dict.fromkeys(runs.values())))
        self.signatures = {}
        for key in sorted(record.signatures):
            function = runs[model_functions.function_name(key)]
            self.signatures[key] = _signature(
                key, record.signatures[key], self.library.find(function), packs[function]
            )
        self.main_signature = self.signatures[by_rank[0]]

    def signature(self, key: str) -> ModelSignature:
        if (found := self.signatures.get(key or DEFAULT_SIGNATURE)) is None:
            raise not_found(
                f"the model {self.name!r} has no signature {key or DEFAULT_SIGNATURE!r}; "
                f"use one of {', '.join(map(repr, self.signatures))}"
            )
        return found


def _signature(
    key: str, described: SignatureDef, function: FunctionDef, packs: frozenset[str]
) -> ModelSignature:
    inputs = {}
    names = model_functions.flatten(described.inputs)
    for position, (name, arg) in enumerate(zip(names, function.signature.input_arg)):
        # As in TensorFlow, the placeholder's shape binds, and the signature's only describes.
        attrs = function.arg_attr[position].attr if position in function.arg_attr else {}
        shapes = attrs["_output_shapes"].list.shape if "_output_shapes" in attrs else []
        shape = tensors.shape_from_proto(shapes[0]) if shapes else None
        inputs[name] = Arg(name, dtypes.from_enum(arg.type), shape)
    outputs = tuple(model_functions.flatten(described.outputs))
    return ModelSignature(
        key,
        function.signature.name,
        inputs,
        {name: tensors.from_proto(value) for name, value in described.defaults.items() if name in inputs},
        CallResponse(result_names=outputs).SerializeToString(),
        outputs,
        packs,
    )
