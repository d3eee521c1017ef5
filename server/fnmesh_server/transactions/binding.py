"""Ties a program to the resources of one call: which they are, which to lock, and where they lie."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

from fnmesh_graph import devices
from fnmesh_graph.passes.place import Home, with_size_classes
from fnmesh_graph.passes.resources import KeptResult, Named, ResourceUse
from fnmesh_graph.passes.shards import ShardLayout
from fnmesh_protos.errors import Error, data_loss, unavailable
from fnmesh_server.planning.cache import Build, PlanCache
from fnmesh_server.planning.planner import Placement, Plan, Program, Replicas
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.membership import Member, Membership
from fnmesh_server.state.resources import (
    Reference,
    Resource,
    ResourceKey,
    ResourceKind,
    Scope,
    new_id,
    tensor_key,
)
from fnmesh_server.transactions import arguments, copies, invocations, operations
from fnmesh_server.transactions.copies import CopyPlan
from fnmesh_server.transactions.invocations import Invocation
from fnmesh_server.transactions.locks import Claims
from fnmesh_server.transactions.operations import Operation

_ANY_WEIGHT_BYTES = 1 << 20
# A program is called in several scopes when its model has several replicas.
_MAX_SCOPES = 64


class Location(NamedTuple):
    """The resources of a call, each shard and each replica by itself, and the plan for where they lie."""

    keys: Sequence[ResourceKey]
    numbers: Sequence[int]
    plan: Build[Plan]
    copies: Sequence[CopyPlan] = ()
    up: Sequence[bool] = ()  # if it has copies, which workers were up when it was found


@dataclass(eq=False, slots=True)
class Binding:
    keys: Sequence[ResourceKey]  # one for each of the program's resources
    claims: Claims
    writes_state: bool  # whether the program writes anything that a journal would keep
    latest: tuple[Hashable, Location] | None = None  # the last location, and the state that it holds for


@dataclass
class _Found:
    """The parts of a location, while they are being collected."""

    replicas: tuple[str, ...] = ()
    keys: list[ResourceKey] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)
    homes: list[Home] = field(default_factory=list)
    layouts: list[tuple[int, ShardLayout]] = field(default_factory=list)
    replicated: list[int] = field(default_factory=list)
    copies: list[CopyPlan] = field(default_factory=list)
    all_exist: bool = True


def references_of(invocation: Invocation) -> dict[int, Reference]:
    return {i: given for i, given in enumerate(invocation.arguments) if isinstance(given, Reference)}


def aliases_among(references: dict[int, Reference]) -> tuple[tuple[int, int], ...]:
    """Pairs each argument that repeats a resource with the position of the first that has it."""
    first = {reference.key: position for position, reference in reversed(references.items())}
    if len(first) == len(references):
        return ()
    return tuple((i, first[given.key]) for i, given in references.items() if first[given.key] != i)


class Binder:
    """Calls repeat, so it keeps each program's last binding in a scope, and that binding's last location."""

    def __init__(self, catalog: Catalog, membership: Membership, plans: PlanCache) -> None:
        self._catalog = catalog
        self._membership = membership
        self._plans = plans
        self._latest: WeakKeyDictionary[Program, dict[Scope, tuple[object, Binding]]] = WeakKeyDictionary()

    def widest_claims(self, invocation: Invocation, references: dict[int, Reference]) -> Claims:
        """Returns all that a call might need, so that it keeps its turn while its program is being built."""
        source, scope = invocation.source, invocation.scope
        keys = [reference.key.first_shard for reference in references.values()]
        for name in () if source.reads_constants else source.library.named_resources(source.name):
            keys += self._catalog.variable_keys(scope) if name is None else [ResourceKey(scope, name)]
        return {**dict.fromkeys(keys, True), **({scope: False} if scope.is_private else {})}

    def bind(self, invocation: Invocation, references: dict[int, Reference], program: Program) -> Binding:
        scope = invocation.scope
        by_scope = self._latest.setdefault(program, {})
        if (latest := by_scope.get(scope)) is not None and latest[0] == references:
            return latest[1]
        keys, keeps_results = [], False
        # Whoever frees or moves a model's resources locks its scope, and so waits for the calls that use it.
        claims: dict[Hashable, bool] = {scope: False} if scope.is_private else {}
        claims.update((reference.key.first_shard, False) for reference in references.values())
        for use in program.resources:
            if isinstance(use.key, KeptResult):
                keys.append(tensor_key(scope, new_id()))
                keeps_results = True
                continue
            keys.append(
                ResourceKey(scope, use.key.name)
                if isinstance(use.key, Named)
                else references[use.key.position].key
            )
            if not invocation.source.reads_constants:
                claims[keys[-1].first_shard] = claims.get(keys[-1].first_shard) or use.written
        written = (key for key, use in zip(keys, program.resources) if use.written)
        binding = Binding(keys, claims, any(key.kind is ResourceKind.VARIABLE for key in written))
        if not keeps_results:
            by_scope[scope] = references, binding
            if len(by_scope) > _MAX_SCOPES:
                del by_scope[next(iter(by_scope))]
        return binding

    def locate(
        self,
        operation: Operation,
        invocation: Invocation,
        program: Build[Program],
        binding: Binding,
        rows: int = 0,
        gradient_worker: str | None = None,
    ) -> Location:
        """Finds the resources of a call as they are now, or raises the reason why it cannot run.

        `rows` is the size of a data-parallel step's batch, and `gradient_worker` is as in `Placement`.
        """
        topology, parallelism = self._membership.topology, invocation.source.parallelism
        wanted = parallelism.replicas if parallelism else 1
        state = (
            self._catalog.version,
            topology,
            invocation.strict,
            invocation.by_shard,
            invocation.needs_check,
            min(rows, wanted),
            gradient_worker,
        )
        if binding.latest is not None and binding.latest[0] == state:
            latest = binding.latest[1]
            if (
                latest.plan.error is None
                and not latest.plan.is_evicted
                and (not latest.up or latest.up == self._up())
            ):
                return latest
        assert program.result is not None
        self.check(invocation, program.result)
        if not topology.devices:
            raise no_workers()
        found = _Found()
        if wanted > 1:
            held = filter(copies.may_replicate, map(self._catalog.get, binding.keys))
            found.replicas = copies.choose_replicas(wanted, filter(None, held), self._membership)
        for position, (key, use) in enumerate(zip(binding.keys, program.result.resources)):
            self._find(found, position, key, use, operation, invocation)
        keys, numbers, homes = found.keys, found.numbers, found.homes
        if isinstance(operation, operations.MoveResource):
            # A resource keeps its number when it moves, so that its values in the journal still hold.
            numbers = [numbers[keys.index(operation.resource.key)]] * len(keys)
        if invocation.source.is_model and len({home.device for home in homes}) == 1:
            # Nothing has to cross devices, so a model can be planned before its weights have arrived.
            homes = [Home(home.device, _ANY_WEIGHT_BYTES) for home in homes]
        if invocation.source.is_model and (worker := self._only_worker(invocation, homes)) is not None:
            topology = worker.topology
        if gradient_worker is not None:
            keys, numbers, homes = keys * 2, numbers * 2, homes * 2
        count = len(found.replicas)
        placement = Placement(
            with_size_classes(homes),
            tuple(found.layouts),
            topology,
            invocation.strict,
            Replicas(found.replicas, tuple(found.replicated), rows >= count) if count > 1 else None,
            gradient_worker,
        )
        up = self._up() if found.copies or wanted > 1 else ()
        location = Location(keys, numbers, self._plans.plan(program, placement), found.copies, up)
        binding.latest = (state, location) if found.all_exist else None
        return location

    def _find(
        self,
        found: _Found,
        position: int,
        whole: ResourceKey,
        use: ResourceUse,
        operation: Operation,
        invocation: Invocation,
    ) -> None:
        """Adds one of a program's resources: each of its shards, or each copy that the call computes with."""
        first = self._catalog.get(whole)
        info = invocation.new_variable if first is None else first.info
        rows = [] if info is None or invocation.by_shard else [shard.rows for shard in info.shards]
        for key in [whole._replace(shard=i) for i in range(len(rows))] or [whole]:
            resource = self._catalog.get(key)
            is_lost = resource is not None and resource.info.lost
            if resource is not None and is_lost and not isinstance(operation, operations.DeleteVariable):
                raise _lost(resource, operation)
            found.all_exist = found.all_exist and resource is not None and not is_lost
            homes = [self._home(invocation, key, resource, use)]
            if resource is not None and found.replicas and copies.may_replicate(first):
                found.copies.append(
                    copies.for_replicas(resource, use.written, found.replicas, self._membership)
                )
                found.replicated.append(position)
                homes = [Home(device, resource.info.size) for device in found.replicas]
            elif (
                resource is not None
                and resource.copies
                and not isinstance(operation, operations.MoveResource)
            ):
                found.copies.append(copies.for_one_copy(resource, use.written, self._membership))
                homes = [Home(found.copies[-1].source, resource.info.size)]
            found.keys += [key] * len(homes)
            found.numbers += [new_id() if resource is None else resource.number] * len(homes)
            found.homes += homes
        if info is not None and len(rows) > 1:
            bounds = (0, *itertools.accumulate(rows))
            own = tuple(home.device for home in found.homes[-len(rows) :])
            found.layouts.append((position, ShardLayout((bounds[-1], *info.shape[1:]), bounds, own)))

    def _up(self) -> list[bool]:
        return [worker.is_up for worker in self._membership.workers.values()]

    def check(self, invocation: Invocation, program: Program | None) -> None:
        """Refuses a reference to what does not exist, and a remote tensor that does not fit the program."""
        for position, reference in references_of(invocation).items() if invocation.needs_check else ():
            info = invocations.find(reference, self._catalog).info
            if program is not None and reference.key.kind is ResourceKind.REMOTE_TENSOR:
                arguments.check_remote(position, program.args[position], info)

    def _only_worker(self, invocation: Invocation, homes: Sequence[Home]) -> Member | None:
        """Returns the worker that can run all of a model's call, so that it depends on no other."""
        names = {devices.worker_of(home.device) for home in homes} or {invocation.worker}
        worker = self._membership.workers.get(names.pop())
        return worker if worker is not None and not names and (homes or worker.is_staying) else None

    def _home(
        self, invocation: Invocation, key: ResourceKey, resource: Resource | None, use: ResourceUse
    ) -> Home:
        if resource is not None and not resource.info.lost:
            return Home(resource.info.device, resource.info.size)
        if isinstance(use.key, KeptResult) or key.kind is ResourceKind.SNAPSHOT:
            return Home("")
        new = invocation.new_variable
        request = (invocation.home or use.device) if new is None else new.shards[key.shard].device
        return Home(self._membership.topology.matching(request)[0])


def no_workers() -> Error:
    return unavailable("the mesh has no workers; start one with `fnmesh worker --join`")


def _lost(resource: Resource, operation: Operation) -> Error:
    prevention = "and run the mesh with --state to prevent this"
    if isinstance(operation, operations.CallSignature):
        message = (
            f"the model {operation.model.name!r} lost its variable {resource.key.name!r} with a worker; "
            f"load it again with replace=True, {prevention}"
        )
    elif resource.key.kind is ResourceKind.SNAPSHOT:
        return unavailable("a worker died with its part of the snapshot; try again").at(
            worker=resource.worker
        )
    elif resource.key.kind is ResourceKind.REMOTE_TENSOR:
        message = "a remote tensor was lost with its worker; compute it again"
    elif resource.key.kind is ResourceKind.TRANSIENT:
        message = "a tensor, a variable or a table was lost with its task's worker; make it again"
    else:
        message = (
            f"the variable {resource.key.name!r} was lost with its worker; restore it, or "
            f"delete it and create it again, {prevention}"
        )
    return data_loss(message).at(worker=resource.worker)
