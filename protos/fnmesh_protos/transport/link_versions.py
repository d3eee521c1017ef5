"""Which coordinators and workers can work together, whatever their releases are called.

Raise VERSION with any change to `link.proto`, or to what a plan's nodes mean. Also raise OLDEST_PEER unless
a process without the change still does the right thing beside one that has it.
"""

import itertools

from fnmesh_protos.errors import failed_precondition
from fnmesh_protos.v1.link_pb2 import LinkVersion

VERSION = 6
OLDEST_PEER = 6
OWN = LinkVersion(number=VERSION, oldest_peer=OLDEST_PEER)


def check(*, coordinator: LinkVersion, worker: LinkVersion) -> None:
    """Refuses a pair of which one is too old for the other."""
    sides = {"coordinator": coordinator, "worker": worker}
    for (old, behind), (new, ahead) in itertools.permutations(sides.items()):
        if (number := behind.number or 1) < ahead.oldest_peer:  # version 1 did not state itself
            raise failed_precondition(
                f"the {old} speaks version {number} of the link, and the {new} needs {ahead.oldest_peer} "
                f"or later, so they cannot work together; upgrade fnmesh on the {old}"
            )
