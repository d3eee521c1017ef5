"""The coordinator's part in staging, which `fnmesh_protos.transport.staging` describes."""

import secrets
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from fnmesh_protos import dtypes
from fnmesh_protos.errors import Error
from fnmesh_protos.transport import link, staging
from fnmesh_protos.transport.staging import Staged
from fnmesh_protos.v1.link_pb2 import Expect, Message
from fnmesh_protos.v1.mesh_pb2 import CallRequest, StagingPlace
from fnmesh_server.api.model_calls import RoutedCalls
from fnmesh_server.api.requests import to_operation
from fnmesh_server.cluster.links import WorkerLinks
from fnmesh_server.coordinator import Coordinator, OnAnswer
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.membership import Membership
from fnmesh_server.state.outcomes import CallKey
from fnmesh_server.transactions.calls import Answer, Planned
from fnmesh_server.transactions.operations import CallFunction, Goal, Request


def outlines_of(request: CallRequest) -> dict[int, Staged]:
    """Returns what stands for each chunked argument, by its position."""
    return {
        position: Staged(
            dtypes.from_enum(value.chunked.dtype), tuple(value.chunked.shape), value.chunked.size
        )
        for position, value in enumerate(request.args)
        if value.HasField("chunked")
    }


class _Part(NamedTuple):
    """A staged tensor, or one shard of it."""

    position: int  # of the whole among the arguments or the results
    start: int  # in the bytes of the whole
    tensor: Staged


def _parts(staged: Mapping[int, Staged]) -> list[_Part]:
    return [_Part(position, *part) for position, whole in staged.items() for part in whole.parts()]


class Stager:
    def __init__(
        self,
        coordinator: Coordinator,
        catalog: Catalog,
        membership: Membership,
        links: WorkerLinks,
        routed: RoutedCalls,
    ) -> None:
        self._coordinator = coordinator
        self._catalog = catalog
        self._membership = membership
        self._links = links
        self._routed = routed

    def plan(self, key: CallKey, request: CallRequest, staged: Mapping[int, Staged], then: OnAnswer) -> None:
        """Finds the plan that a call would get now. It takes no locks, so a slow upload delays nobody."""
        # The coordinator itself converts numbers that have no dtype of their own.
        is_passed_on = all(x.nbytes and not request.args[i].convertible for i, x in staged.items())
        if not is_passed_on or self._coordinator.knows(key) or not self._coordinator.gate.is_open():
            raise staging.lost()
        try:
            operation = to_operation(request, key.namespace, self._catalog, staged)
        except Error:  # it is reported when the call comes again
            raise staging.lost() from None
        if self._routed.takes(operation) or (
            isinstance(operation, CallFunction) and operation.source.parallelism
        ):
            raise staging.lost()
        self._coordinator.submit(Request(operation, goal=Goal.PLAN), then)

    def reserve(self, planned: Answer, staged: Mapping[int, Staged]) -> list[StagingPlace]:
        """Has the workers of a plan expect the arguments that they use. Returns where to send those."""
        if not isinstance(planned, Planned) or planned.plan is None:
            return []
        parts, used = _parts(staged), {}
        for worker, share in planned.plan.parts.items():
            taken = {id(planned.tensors[i]) for i in share.tensors}
            if own := [part for part in parts if id(part.tensor) in taken]:
                used[worker] = own
        if not all(map(self.address_of, used)):
            return []
        places = []
        for worker, expected in used.items():
            key = secrets.token_bytes(staging.KEY_BYTES)
            for index, part in enumerate(expected):
                part.tensor.homes[worker] = key, index
            places.append(place := self._place(worker, key, expected))
            self._links.send(worker, Message(expect=Expect(key=key, sizes=place.sizes)))
        return places

    def discard(self, places: Iterable[StagingPlace]) -> None:
        for place in places:
            self._links.send(place.worker, Message(discard=place.key))

    def places_of(self, results: Mapping[int, Staged]) -> list[StagingPlace]:
        """Returns where results wait, given by their positions. If any part is lacking, it frees the rest."""
        found: dict[tuple[str, bytes], dict[int, _Part]] = defaultdict(dict)
        for part in (parts := _parts(results)):
            for worker, (key, index) in part.tensor.homes.items():
                found[worker, key][index] = part
        places = [self._place(*home, [own[i] for i in sorted(own)]) for home, own in found.items()]
        if all(part.tensor.homes for part in parts):
            return places
        self.discard(places)
        return []

    def address_of(self, worker: str) -> str:
        """Returns the address of a worker's tensor port, or "" if it has none or is not up."""
        member = self._membership.workers.get(worker)
        if member is None or not member.is_up or not member.join.tensor_port:
            return ""
        return link.join_address(link.split_address(member.join.address)[0], member.join.tensor_port)

    def _place(self, worker: str, key: bytes, parts: Sequence[_Part]) -> StagingPlace:
        return StagingPlace(
            worker=worker,
            address=self.address_of(worker),
            key=key,
            positions=[part.position for part in parts],
            starts=[part.start for part in parts],
            sizes=[part.tensor.nbytes for part in parts],
        )
