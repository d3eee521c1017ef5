"""Every key comes back from the journal as it was stored."""

import random

from fnmesh_protos.v1.mesh_pb2 import VariableInfo
from fnmesh_server.journal import records
from fnmesh_server.state.changes import SetResource
from fnmesh_server.state.resources import Resource, ResourceKey, Scope
from tests.transactions.fakes import FakeJournal

# A released coordinator let functions store the last two, which look like the names of shards.
NAMES = ["", "v", "v/1", "é", "a\2b", "w\x021"]


def test_keys_survive_the_journal():
    for seed in range(100):
        rng, changes, journal = random.Random(seed), [], FakeJournal()
        for scope in (Scope("default"), Scope("default", is_private=True)):
            for name in rng.sample(NAMES, 3):
                count = rng.choice([0, 0, 2, 12])
                for shard in range(count or 1):
                    info = VariableInfo(name=name, shards=[{"rows": 1}] * count * (not shard))
                    resource = Resource(
                        ResourceKey(scope, name, shard), len(changes) + 1, info, rng.randrange(99)
                    )
                    changes.append(SetResource(resource))
        journal.write([write for change in changes for write in records.encode(change)])
        assert list(records.read_changes(journal)) == changes
