"""Reads the catalog back from the journal when a coordinator starts to lead."""

from fnmesh_server.journal import records
from fnmesh_server.state.changes import Change, DropResource, SetModel, SetResource
from fnmesh_storage.journal import Journal


def recover(journal: Journal) -> list[Change]:
    """Tidies the journal, and returns the changes that make the catalog from an empty one."""
    changes = list(records.read_changes(journal))
    models = [change.model for change in changes if isinstance(change, SetModel)]
    resources = [change.resource for change in changes if isinstance(change, SetResource)]
    # A crash may have cut short a load, a restore, or the freeing of what they replaced.
    in_use = {replica.scope for model in models for replica in model.replicas}
    leftovers = [
        DropResource(resource)
        for resource in resources
        if resource.key.scope.is_private and resource.key.scope not in in_use
    ]
    writes = [write for change in leftovers for write in records.encode(change)]
    if writes := [*writes, *records.upgrade(journal, models)]:
        journal.write(writes)
    return [*changes, *leftovers]
