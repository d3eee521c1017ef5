"""Refuses a commit that would take a namespace past its quota of memory."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence

from grpc import StatusCode

from fnmesh_protos.errors import Error
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.changes import Change, DropModel, DropResource, SetModel, SetResource
from fnmesh_server.state.model import Model
from fnmesh_server.state.resources import ResourceKey, Scope
from fnmesh_server.transactions.calls import Call
from fnmesh_server.transactions.operations import FillScope


class QuotaError(Error):
    def __init__(self, problem: str) -> None:
        super().__init__(StatusCode.RESOURCE_EXHAUSTED, f"{problem}; free some, or ask for a larger quota")


class MemoryQuotas:
    def __init__(self, catalog: Catalog, limit_of: Callable[[str], int]) -> None:
        """`limit_of` gives the bytes that a namespace may hold, or 0 for any number."""
        self._catalog = catalog
        self._limit_of = limit_of

    def refusal(
        self,
        call: Call,
        changes: Sequence[Change],
        recording: Collection[tuple[Sequence[Change], object, object]],
    ) -> Error | None:
        """Each entry of `recording` starts with changes that were let through, and are not yet applied."""
        if not any(isinstance(change, SetResource | SetModel) for change in changes):
            return None
        if isinstance(operation := call.request.operation, FillScope):
            return self._staging_refusal(operation, changes)
        for namespace, growth in self._growth(changes).items():
            if growth > 0 and namespace and (limit := self._limit_of(namespace)):
                used = self.used(namespace) + sum(
                    max(0, self._growth(own)[namespace]) for own, *_ in recording
                )
                if used + growth > limit:
                    return QuotaError(
                        f"the namespace {namespace!r} needs {growth:,} more bytes, and holds {used:,} "
                        f"of its quota of {limit:,}"
                    )
        return None

    def used(self, namespace: str) -> int:
        versions = self._catalog.namespace(namespace).models.values()
        models = sum(self._size(model) for own in versions for model in own.values())
        return self._catalog.bytes_in[Scope(namespace)] + models

    def _staging_refusal(self, fill: FillScope, changes: Sequence[Change]) -> Error | None:
        """New values may replace old ones, so until their job commits they need only fit on their own."""
        if fill.namespace and (limit := self._limit_of(fill.namespace)):
            size = self._catalog.bytes_in[fill.scope] + self._growth_by_scope(changes)[fill.scope]
            if size > limit:
                return QuotaError(
                    f"the new values take {size:,} bytes or more, "
                    f"and the namespace {fill.namespace!r} has a quota of {limit:,}"
                )
        return None

    def _growth(self, changes: Sequence[Change]) -> Counter[str]:
        growth: Counter[str] = Counter()
        for scope, size in self._growth_by_scope(changes).items():
            if size:
                growth[self._namespace_of(scope)] += size
        for change in changes:
            if isinstance(change, DropModel):
                growth[change.model.namespace] -= self._size(change.model)
            elif isinstance(change, SetModel):
                new = change.model
                # A repair changes only the replicas. It is never refused, as it would be tried for ever.
                if self._catalog.current(new.namespace, new.name, new.version, new.id) is None:
                    growth[new.namespace] += self._size(new)
        return growth

    def _growth_by_scope(self, changes: Sequence[Change]) -> Counter[Scope]:
        sizes: dict[ResourceKey, int] = {}
        for change in changes:
            if isinstance(change, SetResource | DropResource):
                sizes[change.resource.key] = change.resource.footprint * isinstance(change, SetResource)
        growth: Counter[Scope] = Counter()
        for key, size in sizes.items():
            old = self._catalog.get(key)
            growth[key.scope] += size - (0 if old is None else old.footprint)
        return growth

    def _namespace_of(self, scope: Scope) -> str:
        """Returns the empty name for a private scope that belongs to no model."""
        if not scope.is_private:
            return scope.name
        owners = (model for model in self._catalog.models() for own, _ in model.replicas if own == scope)
        return next((model.namespace for model in owners), "")

    def _size(self, model: Model) -> int:
        return sum(self._catalog.bytes_in[replica.scope] for replica in model.replicas)
