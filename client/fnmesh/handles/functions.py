"""A handle on a registered function."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import grpc

from fnmesh import gradients, tracing
from fnmesh.handles import requests
from fnmesh.handles.base import Handle
from fnmesh.reports.plans import Plan
from fnmesh.steps import Steps, waits
from fnmesh.tracing import scope, symbols
from fnmesh.transport import arguments
from fnmesh_graph import building
from fnmesh_graph.attrs import Callee
from fnmesh_protos import dtypes
from fnmesh_protos.errors import invalid, unimplemented
from fnmesh_protos.tf.graph_pb2 import FunctionDefLibrary, GradientDef, OpDef
from fnmesh_protos.v1 import mesh_pb2 as pb

_WATCH_PAUSE_SECONDS = 0.25


class Function(Handle):
    """Calls take the options of `Mesh.call`. Inside a trace, a call becomes part of the traced function."""

    def __init__(self, mesh: Any, signature: OpDef) -> None:
        super().__init__(mesh)
        self.signature = signature
        self.name: str = signature.name

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(arg.name for arg in args)
            for args in (self.signature.input_arg, self.signature.output_arg)
        )
        return f"<fnmesh.Function {self.name}({inputs}) -> ({outputs})>"

    def __call__(self, *args: Any, **options: Any) -> Any:
        if tracing.is_tracing():
            return self._add_to_trace(args, options)
        return self.mesh.call(self.name, *args, **options)

    def submit(self, *args: Any, **options: Any) -> Any:
        return self.mesh.submit(self.name, *args, **options)

    @waits
    def explain(self, *args: Any, **options: Any) -> Steps[Plan]:
        """Returns the plan for a call. Its variables decide the devices, and its tensors the bytes."""
        request = requests.call_request(self._transport, self.name, **options)
        given = arguments.spread(request, args) or [None] * len(self.signature.input_arg)
        return requests.explain(self._transport, request, given)

    @waits
    def definition(self) -> Steps[Any]:
        """Returns the FunctionDef, as it was registered."""
        return (yield self._transport.request("GetFunction", self._request())).definition

    @waits
    def debug_string(self) -> Steps[str]:
        return building.function_debug_string((yield self.definition()))

    @waits
    def debug_info(self) -> Steps[Any]:
        """Returns the stack traces that were registered with it, as a GraphDebugInfo."""
        return (yield self._transport.request("GetFunction", self._request())).debug_info

    @waits
    def stack(self, node: str) -> Steps[list[building.Frame]]:
        """Returns where a node was made, outermost frame first."""
        return building.node_frames((yield self.debug_info()), self.name, node)

    @waits
    def vjp(self) -> Steps[Self]:
        """Returns a function from the N inputs and M output gradients to the N input gradients."""
        return self._differentiate(pb.DifferentiateRequest.VJP)

    @waits
    def jvp(self) -> Steps[Self]:
        """Returns a function from the N inputs and their N tangents to the M outputs and their M tangents."""
        return self._differentiate(pb.DifferentiateRequest.JVP)

    def value_and_grad(self, *args: Any, **options: Any) -> Any:
        return gradients.value_and_grad(self, *args, **options)

    @waits
    def set_gradient(self, gradient: "Function | str") -> Steps[None]:
        """Names a function that is used in place of this one's derived gradient."""
        link = GradientDef(
            function_name=self.name, gradient_func=gradient if isinstance(gradient, str) else gradient.name
        )
        yield self.mesh.register(FunctionDefLibrary(gradient=[link]))

    @waits
    def on_removed(self, callback: Callable[[Self], object]) -> Steps[None]:
        """Has `callback(function)` run in the background once any client has removed the function."""
        transport, connection = self._transport, self._transport.connection

        def watch(events: Any) -> Steps[None]:
            while not connection.closed:
                try:
                    events = transport.open("WatchFunction", self._request()) if events is None else events
                    while (event := (yield transport.receive(events))) is not None and not event.removed:
                        pass
                    is_removed = event is not None
                except grpc.RpcError as failure:
                    error = connection.final_error(failure, out_of_patience=False)
                    is_removed = (
                        error is not None and error.code is grpc.StatusCode.NOT_FOUND
                    )  # during an outage
                if is_removed:
                    yield callback(self)
                    return
                events = None
                yield transport.sleep(_WATCH_PAUSE_SECONDS)

        first = transport.open("WatchFunction", self._request())
        yield transport.next_message(first)  # it says that the watch has begun
        transport.spawn(watch(first))

    @waits
    def remove(self) -> Steps[None]:
        """Undoes one registration. Calls that are running finish, and then its plans and code are freed.

        Callers that were already planned keep it until the coordinator restarts, or until another function
        takes its name.
        """
        yield self._transport.change("RemoveFunction", pb.RemoveFunctionRequest(name=self.name))

    def _differentiate(self, mode: "pb.DifferentiateRequest.Mode", wrt: Sequence[int] = ()) -> Steps[Self]:
        request = pb.DifferentiateRequest(function=self.name, mode=mode, wrt=wrt)
        return type(self)(self.mesh, (yield self._transport.change("Differentiate", request)).signature)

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

    def _request(self) -> pb.GetFunctionRequest:
        return pb.GetFunctionRequest(namespace=self.mesh.namespace, name=self.name)
