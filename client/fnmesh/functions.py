"""A handle on a registered function."""

from typing import TYPE_CHECKING, Any

from fnmesh.arguments import Remote
from fnmesh.calls import CallFuture
from fnmesh.connection import MESH
from fnmesh.plans import Plan
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.tf.graph_pb2 import FunctionDef, OpDef
from fnmesh_protos.v1 import mesh_pb2 as pb

if TYPE_CHECKING:
    from fnmesh.mesh import Mesh


class Function:
    """Calls take the options of `Mesh.call`."""

    def __init__(self, mesh: "Mesh", signature: OpDef) -> None:
        self.mesh = mesh
        self.signature = signature
        self.name: str = signature.name

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(arg.name for arg in args)
            for args in (self.signature.input_arg, self.signature.output_arg)
        )
        return f"<fnmesh.Function {self.name}({inputs}) -> ({outputs})>"

    def __call__(self, *args: Any, **options: Any) -> list[Tensor]:
        return self.mesh.call(self.name, *args, **options)

    def submit(self, *args: Any, **options: Any) -> CallFuture[list[Tensor]]:
        return self.mesh.submit(self.name, *args, **options)

    def explain(self, *args: Any, **options: Any) -> Plan:
        """The plan for a call with these arguments. Only the variables among them affect it."""
        request = self.mesh.call_request(self.name, **options)
        request.namespace = self.mesh.namespace
        given = args or [None] * len(self.signature.input_arg)
        request.args.extend(arg.as_value() if isinstance(arg, Remote) else pb.Value() for arg in given)
        return Plan.from_proto(self.mesh.connection.request(MESH["Explain"], request))

    def definition(self) -> FunctionDef:
        """The FunctionDef, as it was registered."""
        request = pb.GetFunctionRequest(namespace=self.mesh.namespace, name=self.name)
        definition: FunctionDef = self.mesh.connection.request(MESH["GetFunction"], request).definition
        return definition

    def remove(self) -> None:
        """Undoes one registration. Calls that are running finish."""
        connection = self.mesh.connection
        request = pb.RemoveFunctionRequest(
            namespace=connection.namespace, call_id=connection.new_call_id(), name=self.name
        )
        self.mesh.change(MESH["RemoveFunction"], request)
