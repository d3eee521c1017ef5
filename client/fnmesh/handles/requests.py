"""Builds the requests of calls, and explains one."""

from collections.abc import Mapping, Sequence
from typing import Any

from fnmesh.reports.plans import Plan
from fnmesh.steps import Steps
from fnmesh.transport.arguments import to_outline
from fnmesh.transport.base import Transport
from fnmesh_graph.building.attributes import to_attr_value
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.tf.graph_pb2 import FunctionDef
from fnmesh_protos.v1.mesh_pb2 import CallRequest, CallResponse


def call_request(
    transport: Transport,
    function: Any,
    *,
    call_id: str | None = None,
    keep: bool = False,
    attrs: Mapping[str, Any] | None = None,
    strict_placement: bool = False,
) -> CallRequest:
    """Builds the request for a call.

    `function` is a name, a handle that has one, or a definition to run without registering it.
    """
    is_definition = isinstance(function, FunctionDef)
    return CallRequest(
        function=None if is_definition else function if isinstance(function, str) else function.name,
        definition=function if is_definition else None,
        call_id=call_id,
        keep_results=keep,
        client_id=transport.connection.client_id if keep else None,
        attrs={key: to_attr_value(value) for key, value in attrs.items()} if attrs else None,
        strict_placement=strict_placement,
    )


def explain(transport: Transport, request: CallRequest, args: Sequence[Any]) -> Steps[Plan]:
    request.namespace = transport.connection.namespace
    request.args.extend(map(to_outline, args))
    return Plan.from_proto((yield transport.request("Explain", request)))


def first_result(response: CallResponse, results: list[Tensor]) -> Tensor:
    return results[0]


def all_results(response: CallResponse, results: list[Tensor]) -> list[Tensor]:
    return results


def no_result(response: CallResponse, results: list[Tensor]) -> None:
    return None
