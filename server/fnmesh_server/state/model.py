"""A loaded model: its own library of functions, and a private scope for each copy of its variables."""

import copy
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from fnmesh_graph.graph import Arg
from fnmesh_graph.library import Entry, Library
from fnmesh_protos import dtypes, tensors
from fnmesh_protos.errors import Error, not_found
from fnmesh_protos.model_files import DEFAULT_SIGNATURE
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.tf.graph_pb2 import FunctionDef
from fnmesh_protos.tf.saved_model_pb2 import SignatureDef
from fnmesh_protos.transport import rpc
from fnmesh_protos.v1 import journal_pb2
from fnmesh_protos.v1.mesh_pb2 import CallResponse
from fnmesh_server.state import weights
from fnmesh_server.state.resources import Scope
from fnmesh_storage import model_functions

# In place of a number of replicas: one on every worker that has room.
EVERY_WORKER = -1


@dataclass(frozen=True)
class ModelSignature:
    key: str
    function: str
    inputs: Mapping[str, Arg]  # in the order of the function's arguments
    defaults: Mapping[str, Tensor]
    response: bytes  # a CallResponse that names the results
    outputs: tuple[str, ...]
    packs: frozenset[str]  # the variables that its engine may keep a packed copy of


class Replica(NamedTuple):
    """One copy of a model's variables and tables."""

    scope: Scope
    worker: str = ""  # where it runs if it has none


class Model:
    """One version of a model."""

    def __init__(self, record: journal_pb2.Model, replicas: Sequence[Replica]) -> None:
        self.record = record
        self.namespace: str = record.namespace
        self.name: str = record.name
        self.version: int = record.version
        self.id = secrets.token_hex(8)  # tells this load from another of the same version
        self.replicas = tuple(replicas)
        self.library = Library({item.signature.name: Entry(item) for item in record.library.function})
        self.only_reads = weights.only_reads(record.library.function)
        by_rank = sorted(record.signatures, key=lambda key: (key != DEFAULT_SIGNATURE, key))
        runs = weights.first_equals(self.library, map(model_functions.function_name, by_rank))
        self.writers = weights.Writers(() if self.only_reads else tuple(dict.fromkeys(runs.values())))
        packs = weights.packed_variables(map(self.library.find, dict.fromkeys(runs.values())))
        self.signatures = {}
        for key in sorted(record.signatures):
            function = runs[model_functions.function_name(key)]
            self.signatures[key] = _signature(
                key, record.signatures[key], self.library.find(function), packs[function]
            )

    @property
    def main_signature(self) -> ModelSignature:
        return self.signatures.get(DEFAULT_SIGNATURE) or next(iter(self.signatures.values()))

    @property
    def is_replicated(self) -> bool:
        """Whether it is meant to have several replicas."""
        return self.only_reads and self.record.wanted_replicas not in (0, 1)

    def with_replicas(self, replicas: Sequence[Replica]) -> Self:
        """Returns the same load with other replicas. It shares its library, and so its plans."""
        changed = copy.copy(self)
        changed.replicas = tuple(replicas)
        return changed

    def refuse(self, key: str, reason: Error) -> None:
        """Leaves a signature out of a model that has not been published."""
        self.record.other_signatures[key].CopyFrom(self.record.signatures[key])
        self.record.refusals[key].CopyFrom(rpc.to_failure(reason))
        del self.record.signatures[key], self.signatures[key]

    def signature(self, key: str) -> ModelSignature:
        key = key or DEFAULT_SIGNATURE
        if (found := self.signatures.get(key)) is not None:
            return found
        if key in self.record.refusals:
            raise rpc.from_failure(self.record.refusals[key])
        raise not_found(
            f"the model {self.name!r} has no signature {key!r}; "
            f"use one of {', '.join(map(repr, self.signatures))}"
        )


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
