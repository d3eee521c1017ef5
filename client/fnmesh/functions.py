"""A handle on a registered function."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from fnmesh import packing, tracing, watching
from fnmesh.arguments import to_outline
from fnmesh.calls import CallFuture
from fnmesh.connection import MESH
from fnmesh.plans import Plan
from fnmesh.tracing import scope, symbols
from fnmesh_graph import building
from fnmesh_graph.attrs import Callee
from fnmesh_protos import dtypes
from fnmesh_protos.errors import invalid, unimplemented
from fnmesh_protos.tf.graph_pb2 import FunctionDef, FunctionDefLibrary, GradientDef, GraphDebugInfo, OpDef
from fnmesh_protos.v1 import mesh_pb2 as pb

if TYPE_CHECKING:
    from fnmesh.mesh import Mesh


class Function:
    """Calls take the options of `Mesh.call`. Inside a trace, a call becomes part of the traced function."""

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

    def __call__(self, *args: Any, **options: Any) -> list[Any]:
        if tracing.is_tracing():
            return self._add_to_trace(args, options)
        return self.mesh.call(self.name, *args, **options)

    def submit(self, *args: Any, **options: Any) -> CallFuture[list[Any]]:
        return self.mesh.submit(self.name, *args, **options)

    def explain(self, *args: Any, **options: Any) -> Plan:
        """The plan for a call with these arguments. Variables decide its devices, and tensors its bytes."""
        request = self.mesh._call_request(self.name, **options)
        given = packing.spread(request, args) or [None] * len(self.signature.input_arg)
        return explain(self.mesh, request, given)

    def definition(self) -> FunctionDef:
        """The FunctionDef, as it was registered."""
        return self._fetch().definition

    def debug_string(self) -> str:
        return building.function_debug_string(self.definition())

    def debug_info(self) -> GraphDebugInfo:
        """The stack traces that were registered with it."""
        return self._fetch().debug_info

    def stack(self, node: str) -> list[building.Frame]:
        """Where a node was made, outermost frame first."""
        return building.node_frames(self.debug_info(), self.name, node)

    def vjp(self) -> "Function":
        """A function from the N inputs and M output gradients to the N input gradients."""
        return self.mesh._differentiate(self.name, pb.DifferentiateRequest.VJP)

    def jvp(self) -> "Function":
        """A function from the N inputs and their N tangents to the M outputs and their M tangents."""
        return self.mesh._differentiate(self.name, pb.DifferentiateRequest.JVP)

    def value_and_grad(self, *args: Any, **options: Any) -> Any:
        from fnmesh import gradients

        return gradients.value_and_grad(self, *args, **options)

    def set_gradient(self, gradient: "Function | str") -> None:
        """Names a function that is used in place of this one's derived gradient."""
        link = GradientDef(
            function_name=self.name, gradient_func=gradient if isinstance(gradient, str) else gradient.name
        )
        self.mesh.register(FunctionDefLibrary(gradient=[link]))

    def on_removed(self, callback: Callable[["Function"], object]) -> None:
        """Has `callback(function)` run, on another thread, once any client has removed the function."""
        watching.watch(self.mesh._connection, self.name, lambda: callback(self))

    def remove(self) -> None:
        """Undoes one registration. Calls that are running finish."""
        connection = self.mesh._connection
        request = pb.RemoveFunctionRequest(
            namespace=connection.namespace, call_id=connection.new_call_id(), name=self.name
        )
        self.mesh._caller.change(MESH["RemoveFunction"], request)

    def _add_to_trace(self, args: Sequence[Any], options: dict[str, Any]) -> list[tracing.Symbol]:
        active, signature = scope.current(self.name), self.signature
        if signature.attr or options:
            raise unimplemented(f"a call of {self.name} inside a trace can have no attributes or options")
        if len(args) != len(signature.input_arg):
            raise invalid(
                f"{self.name} takes {len(signature.input_arg)} arguments, but the call gives {len(args)}"
            )
        inputs = [
            given._handle_in(active)
            if dtype == dtypes.RESOURCE and isinstance(given, tracing.VariableOps)
            else symbols.as_output(given, active, dtype)
            for given, dtype in zip(args, (dtypes.from_enum(arg.type) for arg in signature.input_arg))
        ]
        attrs = {"f": Callee(self.name), "Tout": [dtypes.from_enum(arg.type) for arg in signature.output_arg]}
        return [
            tracing.Symbol(output)
            for output in active.add("StatefulPartitionedCall", [inputs], attrs).outputs
        ]

    def _fetch(self) -> pb.GetFunctionResponse:
        request = pb.GetFunctionRequest(namespace=self.mesh.namespace, name=self.name)
        response: pb.GetFunctionResponse = self.mesh._connection.request(MESH["GetFunction"], request)
        return response


def explain(mesh: "Mesh", request: pb.CallRequest, args: Sequence[Any]) -> Plan:
    request.namespace = mesh.namespace
    request.args.extend(map(to_outline, args))
    return Plan.from_proto(mesh._connection.request(MESH["Explain"], request))
