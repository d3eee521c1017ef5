"""Decides which workers hold copies of a variable, and how a call keeps those copies equal.

A data-parallel step gives each of its workers a copy of every whole variable that it uses, and they all
compute the same new value. Any other call uses one copy, and sends what it writes to the others. Copies come
and go in the transactions of these calls, so every copy that the catalog lists has the committed value.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from fnmesh_graph.devices import worker_of
from fnmesh_protos.v1.link_pb2 import Copying
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.changes import Change, DropResource, SetResource
from fnmesh_server.state.membership import Membership
from fnmesh_server.state.resources import Resource, ResourceKey, ResourceKind

# A plan numbers its own channels from 0.
_FIRST_CHANNEL = 1 << 40


class CopyPlan(NamedTuple):
    """What one call does with the copies of one resource, each of which is named by its device."""

    key: ResourceKey
    number: int
    holders: tuple[str, ...]  # afterwards; the first reports the write
    source: str  # one that has the value now
    filled: tuple[str, ...] = ()  # those that get the value before the call runs
    updated: tuple[str, ...] = ()  # those that get the new value afterwards
    dropped: tuple[str, ...] = ()
    changes_holders: bool = False
    is_written: bool = True


def may_replicate(resource: Resource | None) -> bool:
    return resource is not None and resource.key.kind is ResourceKind.VARIABLE and not resource.info.shards


def choose_replicas(count: int, resources: Iterable[Resource], membership: Membership) -> tuple[str, ...]:
    """Returns a device on each of up to `count` workers, preferring those that hold most of the resources."""
    held: Counter[str] = Counter()
    for resource in resources:
        for device in (resource.info.device, *resource.copies):
            held[worker_of(device)] += resource.info.size + 1
    workers = [worker for worker in membership.workers.values() if worker.is_up and not worker.draining]
    chosen = sorted(workers, key=lambda worker: -held[worker.name])[:count]
    return tuple(
        next((device for device in worker.devices if ":GPU:" in device), worker.devices[0])
        for worker in workers
        if worker in chosen
    )


def for_replicas(
    resource: Resource, is_written: bool, replicas: Sequence[str], membership: Membership
) -> CopyPlan:
    live = _live_holders(resource, membership)
    has_copy, runs = set(map(worker_of, live)), set(map(worker_of, replicas))
    filled = tuple(device for device in replicas if worker_of(device) not in has_copy)
    if not is_written:
        # Other readers may be using any copy, so none is dropped. The first holder may be down.
        holders = (resource.info.device, *resource.copies, *filled)
        return _plan(resource, holders, live[0])._replace(filled=filled, is_written=False)
    holders = tuple(sorted(replicas, key=lambda device: worker_of(device) != worker_of(live[0])))
    dropped = tuple(device for device in live if worker_of(device) not in runs)
    return _plan(resource, holders, live[0])._replace(filled=filled, dropped=dropped)


def for_one_copy(resource: Resource, is_written: bool, membership: Membership) -> CopyPlan:
    """Plans for a call that uses only the copy on `source`."""
    source, *others = _live_holders(resource, membership)
    if not is_written:
        return CopyPlan(resource.key, resource.number, (source,), source)
    dropped = tuple(device for device in others if membership.workers[worker_of(device)].draining)
    updated = tuple(device for device in others if device not in dropped)
    return _plan(resource, (source, *updated), source)._replace(updated=updated, dropped=dropped)


def workers_of(plans: Iterable[CopyPlan]) -> Iterator[str]:
    """Yields the workers that must take part for the sake of the copies."""
    for plan in plans:
        yield from map(worker_of, (plan.source, *plan.filled, *plan.updated, *plan.dropped))


def instructions(plans: Iterable[CopyPlan]) -> Mapping[str, Copying]:
    """Returns what each worker has to do, for those that have anything."""
    by_worker: dict[str, Copying] = {}
    channel = _FIRST_CHANNEL

    def of(device: str) -> Copying:
        return by_worker.setdefault(worker_of(device), Copying())

    for plan in plans:
        for moment, destinations in (("before", plan.filled), ("after", plan.updated)):
            for destination in destinations:
                channel += 1
                for end in (plan.source, destination):
                    getattr(of(end), moment).add(
                        resource=plan.number, source=plan.source, destination=destination, channel=channel
                    )
        for device in plan.dropped:
            of(device).dropped.append(plan.number)
        for device in (*plan.holders[1:], *plan.dropped):
            of(device).unreported.append(plan.number)
    return by_worker


def with_new_holders(changes: Sequence[Change], plans: Iterable[CopyPlan], catalog: Catalog) -> list[Change]:
    """Adds to the changes of a call's writes those of where the copies are."""
    moved = {plan.key: plan for plan in plans if plan.changes_holders}
    latest = {key: catalog.get(key) for key in moved}
    for change in changes:
        if isinstance(change, SetResource | DropResource) and change.resource.key in moved:
            latest[change.resource.key] = change.resource if isinstance(change, SetResource) else None
    return [*changes, *(SetResource(_after(moved[key], new)) for key, new in latest.items() if new)]


def after_loss(worker: str, catalog: Catalog, is_durable: bool) -> Iterator[Change]:
    """Yields the changes that follow from the loss of all that a worker held."""
    for resource in list(catalog.resources()):
        copies = tuple(device for device in resource.copies if worker_of(device) != worker)
        is_reloaded = is_durable and resource.key.kind is ResourceKind.VARIABLE
        if resource.worker == worker and not is_reloaded and not resource.info.lost:
            yield SetResource(resource.held_on(copies) if copies else resource.with_info(lost=True))
        elif copies != resource.copies:
            yield SetResource(resource._replace(copies=copies))


def _after(plan: CopyPlan, resource: Resource) -> Resource:
    if plan.is_written:
        return resource.held_on(plan.holders)
    # While it only read, others may have made copies, and a holder that took no part may have died.
    holders = (resource.info.device, *resource.copies)
    taken = set(map(worker_of, holders))
    return resource.held_on([*holders, *(new for new in plan.filled if worker_of(new) not in taken)])


def _live_holders(resource: Resource, membership: Membership) -> list[str]:
    """Returns the holders that are up, or else the home, which the journal will reload."""
    holders = (resource.info.device, *resource.copies)
    return [device for device in holders if membership.are_up([worker_of(device)])] or [holders[0]]


def _plan(resource: Resource, holders: tuple[str, ...], source: str) -> CopyPlan:
    differs = holders != (resource.info.device, *resource.copies)
    return CopyPlan(resource.key, resource.number, holders, source, changes_holders=differs)
