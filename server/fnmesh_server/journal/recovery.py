"""Rebuilds the catalog from the journal when the coordinator starts."""

from fnmesh_server.journal import records
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.changes import DropResource
from fnmesh_storage.journal import Journal


def recover(journal: Journal, catalog: Catalog) -> None:
    for change in records.read_changes(journal):
        catalog.apply(change)
    # A crash may have cut short a load, a restore, or the freeing of what they replaced.
    in_use = {replica.scope for model in catalog.models() for replica in model.replicas}
    leftovers = [
        DropResource(resource)
        for resource in catalog.resources()
        if resource.key.scope.is_private and resource.key.scope not in in_use
    ]
    writes = [write for change in leftovers for write in records.encode(change)]
    if writes := [*writes, *records.upgrade(journal, catalog.models())]:
        journal.write(writes)
    for change in leftovers:
        catalog.apply(change)
